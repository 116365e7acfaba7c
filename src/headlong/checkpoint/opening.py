"""From the names that a user gives to a checkpoint: a model's files, with an adapter's if any."""

import hashlib
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from headlong.checkpoint import foreign
from headlong.checkpoint.config import Config
from headlong.checkpoint.files import (
    Files,
    Folder,
    GgufFiles,
    HubRepository,
    find_config,
    locate,
    missing,
    model_config,
    require_checked,
)
from headlong.checkpoint.gguf.hub import HubSnapshot
from headlong.checkpoint.gguf.parts import LocalPart
from headlong.checkpoint.lora import AdaptedWeights, Adapter
from headlong.checkpoint.lora_config import ADAPTER_CONFIG, LoraConfig
from headlong.checkpoint.shapes import WithoutDownloads, read_shapes
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongError, HeadlongWarning

_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WHOLE_MODEL = re.compile(r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?")


@dataclass(frozen=True)
class ModelCheckpoint:
    """Nothing but small files has been downloaded yet."""

    files: Files
    adapter_files: Files | None = None

    @cached_property
    def adapter(self) -> Adapter | None:
        """Its weights are small, and they tell the size of the vocabulary."""
        return _read_adapter(self.adapter_files, self.files) if self.adapter_files else None

    @cached_property
    def config(self) -> Config:
        """The base model's own."""
        return model_config(self.files)

    @property
    def generation(self) -> Config | None:
        own = self.adapter_files and find_config(self.adapter_files, "generation_config.json")
        return own or find_config(self.files, "generation_config.json")

    @property
    def tokenizer_files(self) -> Files:
        if (own := self.adapter_files) is None:
            return self.files
        found = own.find("tokenizer_config.json") or own.find("tokenizer.json")
        require_checked(own, ["tokenizer_config.json"])
        return own if found else self.files

    @property
    def is_on_hub(self) -> bool:
        """Whether none of its weights have been downloaded yet."""
        if isinstance(self.files, GgufFiles):
            return not any(isinstance(part, LocalPart) for part in self.files.gguf.parts)
        snapshot = Path(self.config.where).parent
        is_hub = isinstance(self.files, HubRepository)
        return is_hub and not any(
            one.suffix in (".safetensors", ".bin") for one in snapshot.iterdir()
        )

    def weights(self) -> Weights:
        adapter = self.adapter
        weights = Weights.read(self.files)
        return AdaptedWeights(weights, adapter) if adapter else weights

    def shapes(self) -> tuple[Weights, int]:
        """As `weights`, but it downloads none. Also returns the bytes that `weights` would."""
        weights, download = read_shapes(self.files)
        if self.adapter_files is None:
            return weights, download
        headers = WithoutDownloads(self.adapter_files)
        adapter = _read_adapter(headers, self.files)
        return AdaptedWeights(weights, adapter), download + sum(headers.remote.values())

    def anchored(self) -> "ModelCheckpoint":
        """The same, wherever the process goes."""

        def absolute(files: Files) -> Files:
            return Folder(Path(files.name).absolute()) if isinstance(files, Folder) else files

        return ModelCheckpoint(
            absolute(self.files), self.adapter_files and absolute(self.adapter_files)
        )

    @contextmanager
    def naming_failures(self) -> Iterator[None]:
        """Where the files are in another format, that is the error."""
        try:
            yield
        except HeadlongError as error:
            for files in filter(None, [self.adapter_files, self.files]):
                for pointer in _lfs_pointers(files, str(error)):
                    raise foreign.LFS_POINTER.error(pointer) from None
            names = _listing(self.files)
            whole = "config.json" in names and any(map(_WHOLE_MODEL.fullmatch, names))
            if not whole and (kind := foreign.of_listing(names)):
                raise kind.error(self.files.name) from None
            raise


def open_checkpoint(
    model: object, revision: str | None, lora: str | os.PathLike[str] | None = None
) -> ModelCheckpoint:
    """The revision is of `model`, whether that is a whole model or an adapter."""
    return checkpoint_of(locate(model, revision), lora)


def checkpoint_of(files: Files, lora: str | os.PathLike[str] | None = None) -> ModelCheckpoint:
    if not _is_adapter(files):
        checkpoint = ModelCheckpoint(
            files, None if lora is None else _locate_adapter(os.fspath(lora))
        )
    elif lora is None:
        checkpoint = ModelCheckpoint(_base_of(files), files)
    else:
        raise HeadlongError(
            f"{files.name} is an adapter itself. Name the base model, and give one adapter as lora."
        )
    with checkpoint.naming_failures():
        _refuse_foreign(checkpoint.files, checkpoint.config)
    return checkpoint


def adapter_digest(files: Files) -> str | None:
    """Training often writes a new adapter under the old name. None if there is no adapter."""
    if not files.find(ADAPTER_CONFIG):
        return None
    digest = hashlib.sha256()
    for path in filter(None, map(files.find, [ADAPTER_CONFIG, *_ADAPTER_WEIGHTS])):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _is_adapter(files: Files) -> bool:
    """Some trainers save the base model's config beside the adapter."""
    if not files.find(ADAPTER_CONFIG):
        return False
    return not files.find("config.json") or not any(map(_WHOLE_MODEL.fullmatch, _listing(files)))


def _settings_of(files: Files) -> LoraConfig:
    if (config := find_config(files, ADAPTER_CONFIG)) is None:
        raise missing(files, f"{files.name} has no {ADAPTER_CONFIG}, so it is no adapter of PEFT.")
    settings = LoraConfig(config)
    settings.check()
    return settings


def _locate_adapter(name: str) -> Files:
    if os.path.isfile(name):  # noqa: PTH113 (it never raises)
        raise HeadlongError(f"lora names the file {name}. Name the folder that PEFT saved.")
    _settings_of(files := locate(name, None))
    return files


def _base_of(adapter: Files) -> Files:
    config = _settings_of(adapter).config
    way_out = f"Name the base model yourself, and give {adapter.name} as lora."
    if not (name := config.text("base_model_name_or_path", "")):
        raise HeadlongError(f"{config.where} names no base model. {way_out}")
    try:
        # Old versions of Unsloth wrote their own name as the revision.
        revision = config.text("revision", "unsloth")
        local = os.path.isdir(name)  # noqa: PTH112 (it never raises)
        base = locate(name, None if local or revision == "unsloth" else revision)
        _refuse_foreign(base, model_config(base))
    except HeadlongError as error:
        raise HeadlongError(f"{adapter.name} is an adapter for {name}. {error} {way_out}") from None
    return base


def _read_adapter(files: Files, base: Files) -> Adapter:
    if (path := next(filter(None, map(files.find, _ADAPTER_WEIGHTS)), None)) is None:
        raise missing(files, f"{files.name} has neither {' nor '.join(_ADAPTER_WEIGHTS)}.")
    reader = files if isinstance(files, WithoutDownloads) else WithoutDownloads(files)
    if path in reader.remote and path.suffix == ".bin":
        return _read_adapter(reader.files, base)  # A pickle has no header.
    return Adapter(files.name, _settings_of(files), reader.read(path), model_config(base))


def _refuse_foreign(files: Files, config: Config) -> None:
    if kind := foreign.of_config(files.name, config):
        raise kind.error(files.name)
    if not config.has("model_type"):
        return  # Nor has a trained drafter one.
    classes = str(config.values.get("architectures"))
    if not re.search("ForCausalLM|ForConditionalGeneration|ForMaskedLM|LMHeadModel", classes) and (
        kind := foreign.of_embeddings(config, files.find("modules.json") is not None)
    ):
        if config.values.get("tie_word_embeddings") is False:
            raise kind.error(files.name)
        message = f"{files.name} is {kind.what}, so the text that it writes will make little sense."
        warnings.warn(message, HeadlongWarning, stacklevel=2)


def _listing(files: Files) -> list[str]:
    """Empty if it cannot be had."""
    with suppress(HeadlongError, OSError):
        if isinstance(files, HubRepository):
            return HubSnapshot.listed(files.name, files.revision).names
        if isinstance(files, Folder):
            folder = Path(files.name)
            paths = [*folder.glob("*"), *folder.glob("onnx/*")]
            return [path.relative_to(folder).as_posix() for path in paths]
    return []


def _lfs_pointers(files: Files, failure: str) -> Iterator[Path]:
    """Those that the failure is about. A clone may lack other files and still work."""
    for name in _listing(files) if isinstance(files, Folder) else ():
        of_tokenizer = "tokenizer" in failure and re.search(r"tokenizer|\.(model|spm)$", name)
        if (name in failure or of_tokenizer) and foreign.is_lfs_pointer(Path(files.name, name)):
            yield Path(files.name, name)
