"""Tensors in files, mapped rather than read so that loading needs no second copy."""

import errno
import json
import math
import mmap
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
from safetensors import SafetensorError, safe_open

from headlong.checkpoint.block_formats import block_format, dequantize, shape_of
from headlong.core.batch import Floats
from headlong.core.errors import HeadlongError, first_line, missing_extra

if TYPE_CHECKING:
    import torch

# numpy has no bfloat16, so its bits are held as uint16.
FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
# An array of one of those, or of blocks: see block_formats.py.
Stored: TypeAlias = npt.NDArray[Any]
# gpt-oss keeps its MXFP4 weights in bytes, and drafters keep lists of tokens.
MAPPED_TYPES = {**FLOAT_TYPES, "U8": np.uint8, "I64": np.int64}


def widen(stored: Stored) -> Floats:
    if block_format(stored):
        return dequantize(stored)
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)


class Deferred(NamedTuple):
    """Weights that are computed from stored ones. Packing needs only a few of them at a time."""

    shape: tuple[int, ...]
    compute: Callable[[], Stored]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: str
    # Empty unless the type is one of MAPPED_TYPES or BLOCK_FORMATS.
    source: Stored | Deferred
    # Takes the file's pages out of this process's memory, once they have been copied.
    release: Callable[[], None] = lambda: None

    @property
    def shape(self) -> tuple[int, ...]:
        """In weights, also where they are stored in blocks."""
        return self.source.shape if isinstance(self.source, Deferred) else shape_of(self.source)

    @property
    def stored(self) -> Stored:
        """Deferred weights are computed anew each time."""
        return self.source.compute() if isinstance(self.source, Deferred) else self.source

    def derived(
        self, shape: tuple[int, ...], change: Callable[[Stored], Stored], dtype: str | None = None
    ) -> "Tensor":
        deferred = Deferred(shape, lambda: change(self.stored))
        return Tensor(self.name, dtype or self.dtype, deferred, self.release)

    def rows(self, index: slice | npt.NDArray[np.intp]) -> "Tensor":
        count = len(range(self.shape[0])[index] if isinstance(index, slice) else index)
        return self.derived((count, *self.shape[1:]), lambda stored: stored[index])

    def transposed(self) -> "Tensor":
        if block_format(self.dtype):
            return self.derived(self.shape[::-1], lambda stored: widen(stored).T, "F32")
        if isinstance(self.source, Deferred):
            return self.derived(self.shape[::-1], np.transpose)
        return Tensor(self.name, self.dtype, self.source.T, self.release)


def read_safetensors(path: Path) -> list[Tensor]:
    try:
        # The library checks the header against the file, but cannot give numpy a bfloat16 view.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        body = 8 + int.from_bytes(mapping[:8], "little")
        header = json.loads(mapping[8:body])
        header.pop("__metadata__", None)
        return [_mapped(name, entry, mapping, body) for name, entry in header.items()]
    except (SafetensorError, OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            raise MemoryError from None
        raise _unreadable(path, first_line(error)) from None


def _mapped(name: str, entry: dict[str, Any], mapping: mmap.mmap, body: int) -> Tensor:
    dtype, shape = entry["dtype"], entry["shape"]
    if dtype not in MAPPED_TYPES:
        return Tensor(name, dtype, np.empty(0))
    start, end = (body + offset for offset in entry["data_offsets"])
    stored = np.frombuffer(mapping, MAPPED_TYPES[dtype], math.prod(shape), start).reshape(shape)
    page = start - start % mmap.PAGESIZE
    return Tensor(
        name, dtype, stored, partial(mapping.madvise, mmap.MADV_DONTNEED, page, end - page)
    )


def read_pickled(path: Path) -> list[Tensor]:
    """PyTorch's own format. Its restricted reader builds tensors, and runs nothing else."""
    try:
        import torch
    except ImportError:
        raise missing_extra("torch", f"Reading {path}") from None
    try:
        # Only the newer, zipped format can be mapped.
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle can fail in any way.
        unsafe = "Weights only load failed" in str(error)
        cause = "it holds other things than tensors, which could run code" if unsafe else None
        raise _unreadable(path, cause or first_line(error)) from None
    if not isinstance(state, dict):
        raise _unreadable(path, "it holds no named tensors")

    return [from_torch(name, value) for name, value in state.items() if torch.is_tensor(value)]


def from_torch(name: str, value: "torch.Tensor") -> Tensor:
    """A view of a PyTorch tensor on the CPU."""
    import torch

    names = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64"}
    if value.dtype not in names or value.layout is not torch.strided:
        return Tensor(name, str(value.dtype), np.empty(0))
    bits = value.detach().view(torch.uint16) if value.dtype is torch.bfloat16 else value.detach()
    return Tensor(name, names[value.dtype], bits.numpy())


def _unreadable(path: Path, cause: str) -> HeadlongError:
    return HeadlongError(
        f"Cannot read the weights in {path}: {cause.rstrip('.')}. If the file is damaged or "
        "incomplete, delete it and download it again."
    )
