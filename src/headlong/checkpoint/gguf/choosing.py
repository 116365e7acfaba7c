"""Which of the GGUF files in a folder or a repository a quantization's name stands for."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from headlong.core.errors import HeadlongError, brief

# In order of preference, where no quantization is named. The first two are llama.cpp's.
DEFAULTS = ("Q4_K_M", "Q8_0", "MXFP4", "Q4_0")
MAX_LISTED = 40

_SPLIT = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_QUANTIZATION = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q[1-8]|B?F16|F32|FP16|FP32|MXFP4|NVFP4)(?:_[A-Z0-9]+)*)(?=[-.])",
    re.IGNORECASE,
)
# Projectors, importance matrices and drafters that are published beside a model.
_SIDECAR = re.compile(r"mmproj|^imatrix|imatrix\.gguf$|^(mtp|dflash|eagle3|dspark)-", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def split_names(name: str) -> list[str]:
    """Those of all parts, if the name is that of a part of a split file."""
    if (split := _SPLIT.fullmatch(name)) is None or not 0 < int(split[2]) <= int(split[3]):
        return [name]
    stem, _, count, suffix = split.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def choose(names: Collection[str], tag: str | None, where: str) -> str:
    """The file that `tag` names by its quantization or by its path, or else the default one."""
    models = _models(names)
    if tag is not None:
        found = [tag] if is_gguf(tag) and tag in names else _matching(models, tag)
    elif len(models) == 1 or len(set(map(_without_quantization, models))) > 1:
        found = models
    else:
        found = next(filter(None, (_matching(models, default) for default in DEFAULTS)), [])
    if len(found) == 1:
        return found[0]
    if not models:
        raise HeadlongError(f"{where} has no GGUF file of a model.")
    if found:
        problem = f"several files for {brief(tag)}" if tag else "several GGUF models"
    else:
        problem = f"no file for {brief(tag)}" if tag else "none of the usual quantizations"
    raise HeadlongError(
        f"{where} has {problem}. Name one as {where}:NAME, from: {listed(found or models)}."
    )


def listed(names: Iterable[str]) -> str:
    """Each model by its quantization, or by its path where that would be ambiguous."""
    models = _models(names)
    uses = Counter(_quantization(name) for name in models)
    labels = [tag if (tag := _quantization(name)) and uses[tag] == 1 else name for name in models]
    shown = [label if label.isprintable() else ascii(label) for label in labels[:MAX_LISTED]]
    return ", ".join(shown) + ", and more" * (len(labels) > MAX_LISTED)


def _models(names: Iterable[str]) -> list[str]:
    """A split file counts once, and a hidden one not at all."""
    paths = (PurePosixPath(name) for name in sorted(names) if is_gguf(name))
    models = (str(p) for p in paths if not _SIDECAR.search(p.name) and not p.name.startswith("."))
    return list(dict.fromkeys(_SPLIT.sub(r"\1-00001-of-\3\4", name) for name in models))


def _quantization(name: str) -> str | None:
    found = _QUANTIZATION.findall(name)
    return found[-1].upper() if found else None


def _without_quantization(name: str) -> str:
    whole = _SPLIT.sub(r"\1\4", PurePosixPath(name).name)
    return re.sub(r"[\W_]", "", _QUANTIZATION.sub("", whole)).lower()


def _matching(models: list[str], tag: str) -> list[str]:
    exact = [name for name in models if _quantization(name) == tag.upper()]
    word = re.compile(rf"(^|[-./]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    return exact or [name for name in models if word.search(name)]
