"""A checkpoint's weights, by name."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from headlong.checkpoint.block_formats import BLOCK_FORMATS
from headlong.checkpoint.config import Config
from headlong.checkpoint.files import Files, GgufFiles, find_config, missing, model_config
from headlong.checkpoint.gguf.model import NO_FALLBACK
from headlong.checkpoint.tensors import FLOAT_TYPES, Tensor, read_pickled, read_safetensors, widen
from headlong.core.batch import Floats
from headlong.core.errors import HeadlongError, brief

# In order of preference.
_READERS = {"model.safetensors": read_safetensors, "pytorch_model.bin": read_pickled}
# A checkpoint that was saved without its LM head lacks these prefixes.
_BODY_PREFIXES = ("model.", "transformer.")


class Weights:
    def __init__(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        self._name = name
        self._tensors = tensors

    @staticmethod
    def read(files: Files) -> "Weights":
        if isinstance(files, GgufFiles):
            return Weights(files.name, files.gguf.fetch())
        read, paths = fetch_weights(files)
        return Weights(files.name, {tensor.name: tensor for path in paths for tensor in read(path)})

    def renamed(self, rename: Callable[[str], str]) -> "Weights":
        return Weights(self._name, {rename(name): one for name, one in self._tensors.items()})

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def first_of(self, *names: str) -> str:
        return next(filter(self.has, names), names[0])

    def tied(self, name: str, group: Sequence[str], *shape: int) -> Tensor:
        """A weight that is tied to those of `group`. If it is absent, the first of them serves.

        As in transformers, a stored weight wins over the tie. Equal copies are one tensor, and so
        take memory once.
        """
        own = self.tensor(self.first_of(name, *group), *shape)
        for other in filter(None, map(self._find, group)):
            if other is own or _equal(other, own):
                return other
        return own

    def tensor(self, name: str, *shape: int, dtype: str | None = None) -> Tensor:
        """Of floats or blocks, unless `dtype` names another type."""
        tensor = self._find(name)
        if tensor is None:
            raise HeadlongError(
                f"The checkpoint {self._name} lacks the weight {name}. It is incomplete, or not a "
                "model for generating text."
            )
        if dtype and tensor.dtype != dtype:
            raise HeadlongError(
                f"The weight {name} of {self._name} is stored as {tensor.dtype}, not {dtype}."
            )
        if not dtype and tensor.dtype not in FLOAT_TYPES and tensor.dtype not in BLOCK_FORMATS:
            raise HeadlongError(
                f"The weight {name} of {self._name} is stored as {tensor.dtype}. Use a checkpoint "
                "in float32, bfloat16 or float16."
            )
        if tensor.shape != shape:
            raise HeadlongError(
                f"The weight {name} of {self._name} has the shape {tensor.shape}, but its config "
                f"calls for {shape}. The two are not of the same model."
            )
        return tensor

    def floats(self, name: str, *shape: int) -> Floats:
        tensor = self.tensor(name, *shape)
        values = widen(tensor.stored)
        tensor.release()
        return values

    def _find(self, name: str) -> Tensor | None:
        names = (name, *(name.removeprefix(prefix) for prefix in _BODY_PREFIXES))
        return next((self._tensors[name] for name in names if name in self._tensors), None)


def _equal(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    # In blocks of rows, so that the comparison needs little memory of its own.
    blocks = (np.array_split(tensor.stored, 64) for tensor in (first, second))
    equal = all(map(np.array_equal, *blocks))
    first.release()
    second.release()
    return equal


def fetch_weights(files: Files) -> tuple[Callable[[Path], list[Tensor]], list[Path]]:
    """The reader for the checkpoint's format, and the files to give it."""
    if files.find("adapter_config.json"):
        raise HeadlongError(
            f"{files.name} has an adapter_config.json where a whole model is expected. If its "
            "weights have the adapter merged in, remove that file. If not, move the adapter to a "
            "folder of its own, and give that as lora."
        )
    return _find_weights(files)


def fetch_folder(files: Files) -> Path:
    """Where transformers finds the config and the weights, which may lie in a subfolder."""
    if isinstance(files, GgufFiles):
        raise HeadlongError(f"{files.name} is in GGUF. {NO_FALLBACK}")
    config = model_config(files)
    fetch_weights(files)
    return Path(config.where).parent


def _find_weights(files: Files) -> tuple[Callable[[Path], list[Tensor]], list[Path]]:
    if (config := find_config(files, "config.json")) and config.has("transformers_weights"):
        return read_safetensors, _named_by(config, files)
    for name, read in _READERS.items():
        if single := files.find(name):
            return read, [single]
        if index := files.find(f"{name}.index.json"):
            return read, _shards(files, index)
    raise missing(files, f"{files.name} has neither {' nor '.join(_READERS)}, whole or in shards.")


def _named_by(config: Config, files: Files) -> list[Path]:
    name = config.text("transformers_weights")
    where = f"transformers_weights in {config.where} names {brief(name)}"
    if not name.endswith((".safetensors", ".safetensors.index.json")):
        raise HeadlongError(f"{where}, which is neither a safetensors file nor an index of them.")
    if (path := _find_inside(files, name)) is None:
        raise HeadlongError(f"{where}, which is not among the checkpoint's files.")
    return _shards(files, path) if name.endswith(".json") else [path]


def _shards(files: Files, index: Path) -> list[Path]:
    shard_of = Config.read(index).section("weight_map")
    paths = []
    for shard in sorted({shard_of.text(name) for name in shard_of.values}):
        if (path := _find_inside(files, shard)) is None:
            raise missing(
                files, f"{index} lists the shard {brief(shard)}, which the checkpoint lacks."
            )
        paths.append(path)
    return paths


def _find_inside(files: Files, name: str) -> Path | None:
    """For a path that one of the checkpoint's files gives, from the folder of config.json."""
    path = PurePosixPath(name)
    return None if path.is_absolute() or ".." in path.parts else files.find(str(path))
