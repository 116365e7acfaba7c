"""Tensors in safetensors files, mapped rather than read so that loading needs no second copy."""

import json
import math
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from safetensors import SafetensorError, safe_open

from headlong.checkpoint.config import Config
from headlong.checkpoint.files import Files, missing
from headlong.core.errors import HeadlongError, brief, first_line
from headlong.core.rows import Floats

# numpy has no bfloat16, so its bits stand in uint16.
_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}


def widen(stored: npt.NDArray[Any]) -> Floats:
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    mapping: mmap.mmap
    start: int
    end: int

    def stored(self) -> npt.NDArray[Any]:
        """A view of the file."""
        flat = np.frombuffer(self.mapping, _DTYPES[self.dtype], math.prod(self.shape), self.start)
        return flat.reshape(self.shape)

    def release(self) -> None:
        """Takes the file's pages out of this process's memory, once they have been copied."""
        first_page = self.start - self.start % mmap.PAGESIZE
        self.mapping.madvise(mmap.MADV_DONTNEED, first_page, self.end - first_page)


class Weights:
    def __init__(self, files: Files) -> None:
        self._name = files.name
        self._tensors = {
            tensor.name: tensor for path in _weight_files(files) for tensor in _map_file(path)
        }

    def first_of(self, *names: str) -> str:
        """Tied weights are saved once, under any one of their names."""
        return next((name for name in names if name in self._tensors), names[0])

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise HeadlongError(
                f"The checkpoint {self._name} lacks the weight {name}. It is incomplete, or not a "
                "model for generating text."
            )
        if tensor.dtype not in _DTYPES:
            raise HeadlongError(
                f"The weight {name} of {self._name} is stored as {tensor.dtype}. Use a checkpoint "
                "in float32, bfloat16 or float16."
            )
        if tensor.shape != shape:
            raise HeadlongError(
                f"The weight {name} of {self._name} has the shape {tensor.shape}, but config.json "
                f"calls for {shape}. The two files are not of the same model."
            )
        return tensor

    def floats(self, name: str, *shape: int) -> Floats:
        tensor = self.tensor(name, *shape)
        values = widen(tensor.stored())
        tensor.release()
        return values


def _weight_files(files: Files) -> list[Path]:
    if single := files.find("model.safetensors"):
        return [single]
    index = files.find("model.safetensors.index.json")
    if index is None:
        raise missing(
            files,
            f"{files.name} has neither model.safetensors nor model.safetensors.index.json. If it "
            "has its weights in another format, save it again with transformers' save_pretrained.",
        )
    shard_of = Config.read(index).section("weight_map")
    paths = []
    for shard in sorted({shard_of.text(name) for name in shard_of.values}):
        path = files.find(shard) if Path(shard).name == shard else None
        if path is None:
            raise missing(files, f"{index} lists the shard {brief(shard)}, which is not beside it.")
        paths.append(path)
    return paths


def _map_file(path: Path) -> list[Tensor]:
    try:
        # The library checks the header against the file, but cannot give numpy a bfloat16 view.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        body = 8 + int.from_bytes(mapping[:8], "little")
        header = json.loads(mapping[8:body])
    except (SafetensorError, OSError, ValueError) as error:
        raise HeadlongError(
            f"Cannot read the weights in {path}: {first_line(error)}. If the file is damaged or "
            "incomplete, delete it and download it again."
        ) from None
    header.pop("__metadata__", None)
    return [
        Tensor(
            name,
            entry["dtype"],
            tuple(entry["shape"]),
            mapping,
            body + entry["data_offsets"][0],
            body + entry["data_offsets"][1],
        )
        for name, entry in header.items()
    ]
