"""Loads a checkpoint's tokenizer exactly as transformers builds it, without its start-up cost.

transformers does not take tokenizer.json as it stands: its classes replace parts of it. So it is
asked, once for each tokenizer and in a process of its own, and its answer is cached.
"""

import copy
import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from headlong.checkpoint.config import Config
from headlong.checkpoint.files import Files, GgufFiles, find_config, missing, require_checked
from headlong.checkpoint.opening import ModelCheckpoint
from headlong.core.atomic import replace_file
from headlong.core.errors import HeadlongError, first_line
from headlong.tokenizer import export
from headlong.tokenizer.base import CompiledTokenizer, PythonTokenizer, Tokenizer
from headlong.tokenizer.gguf import GgufTokenizer

CACHE_VARIABLE = "HEADLONG_CACHE"

_SETTINGS = [
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
]
_OLDER_VOCABULARIES = [
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "target.spm",
    "vocab.json",
    "merges.txt",
]
_RARER_VOCABULARIES = [
    "tekken.json",
    "vocab.txt",
    "bpe.codes",
    "emoji.json",
    "spm.model",
    "sentencepiece.model",
    "tiktoken.model",
    "prophetnet.tokenizer",
]


def tokenizer_of(checkpoint: ModelCheckpoint, trusted: bool) -> Tokenizer:
    """An adapter may bring a tokenizer of its own, or only a chat template."""
    files, adapter = checkpoint.tokenizer_files, checkpoint.adapter_files
    tokenizer = load_tokenizer(files, trusted)
    if adapter and adapter is not files and (path := adapter.find("chat_template.jinja")):
        try:
            tokenizer.use_template(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise HeadlongError(f"Cannot read {path}: {first_line(error)}.") from None
    return tokenizer


def load_tokenizer(files: Files, trusted: bool = False) -> Tokenizer:
    if isinstance(files, GgufFiles):
        return GgufTokenizer(files.gguf)
    if trusted and _settings(files, "tokenizer_config.json").has("auto_map"):
        return _load_with_its_code(files)
    settings = _present(files, _SETTINGS)
    try:
        vocabulary = _find_vocabulary(files)
        # A local folder's name says nothing of its model.
        folder, hub_name = str(settings[0].parent), files.name if files.revision else ""
        reopen = partial(export.open_tokenizer, folder, hub_name)
        cached = cache_folder() / f"{_fingerprint(vocabulary + settings, hub_name)}.json"
        with suppress(Exception):  # Whatever is wrong with a cached copy, a new one replaces it.
            return _build(json.loads(cached.read_bytes()), reopen)
        exported = _export(folder, hub_name)
        tokenizer = _build(exported, reopen)
    except HeadlongError:
        raise
    except Exception as error:  # The tokenizers library raises the base class itself.
        raise HeadlongError(
            f"Cannot load the tokenizer of {files.name}: {first_line(error).rstrip('.')}. If its "
            "files are damaged, download them again."
        ) from None
    with suppress(OSError):  # Without a writable cache, loading is only slower.
        cached.parent.mkdir(parents=True, exist_ok=True)
        replace_file(cached, json.dumps(exported).encode())
    return tokenizer


def adopt_tokenizer(tokenizer: Any) -> Tokenizer:
    """From an object of transformers, which is left as it is."""
    from transformers import PreTrainedTokenizerBase

    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise HeadlongError(
            f"tokenizer must be a tokenizer of transformers, not a {type(tokenizer).__name__}."
        )
    # Encoding resets the padding and the truncation that the object's last call left in it.
    tokenizer = copy.deepcopy(tokenizer)
    return _build(export.export(tokenizer), lambda: tokenizer)


def _find_vocabulary(files: Files) -> list[Path]:
    settings = _settings(files, "tokenizer_config.json").values
    versions = [one for one in settings.get("fast_tokenizer_files", []) if Path(one).name == one]
    # Where mistral-common is installed, transformers prefers its file.
    preferred = ["tokenizer.json", *versions, *["tekken.json"] * _has_mistral_common()]
    vocabulary = _present(files, preferred)
    if not files.find("tokenizer.json"):
        vocabulary += _present(files, _OLDER_VOCABULARIES) or _present(files, _RARER_VOCABULARIES)
    if not vocabulary and not _reads_bytes(files):
        raise missing(
            files,
            f"{files.name} has no tokenizer. Save the model's tokenizer beside it, with "
            "transformers' save_pretrained.",
        )
    require_checked(files, ["tokenizer_config.json", "tokenizer.json", *versions])
    if not files.find("tokenizer.json") and "added_tokens_decoder" not in settings:
        require_checked(files, ["special_tokens_map.json", "added_tokens.json"])
    return vocabulary


def _has_mistral_common() -> bool:
    return find_spec("mistral_common") is not None


def _settings(files: Files, filename: str) -> Config:
    return find_config(files, filename) or Config({}, filename)


def _load_with_its_code(files: Files) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            files.name, revision=files.revision, trust_remote_code=True
        )
        # Its code may change any step, so it is called rather than copied.
        return PythonTokenizer(export.export(tokenizer), tokenizer)
    except Exception as error:  # The checkpoint's code may fail in any way.
        raise HeadlongError(
            f"Cannot load the tokenizer of {files.name}: {first_line(error)}"
        ) from error


def _build(exported: dict[str, Any], python_tokenizer: Callable[[], Any]) -> Tokenizer:
    if exported["tokenizer"] is None:
        return PythonTokenizer(exported, python_tokenizer())
    return CompiledTokenizer(exported)


def _reads_bytes(files: Files) -> bool:
    """ByT5 has no vocabulary to store."""
    configs = (_settings(files, name) for name in ("tokenizer_config.json", "config.json"))
    return any(config.values.get("tokenizer_class") == "ByT5Tokenizer" for config in configs)


def _present(files: Files, names: list[str]) -> list[Path]:
    return [path for name in names if (path := files.find(name))]


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get(CACHE_VARIABLE) or Path(caches, "headlong"), "tokenizers")


def _fingerprint(paths: list[Path], hub_name: str) -> str:
    libraries = version("transformers"), version("tokenizers"), _has_mistral_common()
    digest = hashlib.sha256(f"{libraries} {hub_name}".encode())
    for path in [Path(export.__file__), *paths]:
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _export(*source: str) -> dict[str, Any]:
    if "transformers" not in sys.modules and not getattr(sys, "frozen", False):
        command = [sys.executable, "-P", export.__file__, *source]
        with suppress(OSError, ValueError, subprocess.CalledProcessError):
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, check=True
            )
            exported: dict[str, Any] = json.loads(done.stdout)
            return exported
    # If the subprocess failed, this raises the same error with its cause.
    return export.export(export.open_tokenizer(*source))
