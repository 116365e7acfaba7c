"""The tensors of a GGUF file. Nothing is fetched, mapped or widened until it is packed."""

import mmap
from collections.abc import Callable
from functools import partial

import numpy as np
import numpy.typing as npt

from headlong.checkpoint.block_formats import BLOCK_FORMATS, dequantize
from headlong.checkpoint.gguf.header import TensorEntry
from headlong.checkpoint.tensors import FLOAT_TYPES, Deferred, Stored, Tensor
from headlong.core.errors import HeadlongError, brief

_Bytes = npt.NDArray[np.uint8]


def tensor_of(entry: TensorEntry) -> Tensor:
    name, part = entry.format.name, entry.part
    if name not in FLOAT_TYPES and name not in BLOCK_FORMATS and not _can_dequantize(name):
        raise HeadlongError(
            f"The tensor {brief(entry.name)} of {part.name} is stored as {name}, which Headlong "
            "cannot read. Choose another quantization."
        )

    def release() -> None:
        page = entry.start - entry.start % mmap.PAGESIZE
        part.mapping.madvise(mmap.MADV_DONTNEED, page, entry.stop - page)

    deferred = Deferred(entry.shape, partial(_stored, entry))
    return Tensor(entry.name, loaded_type(name), deferred, release)


def loaded_type(stored_type: str) -> str:
    """The narrowest of our types that holds all values of the stored one."""
    if stored_type in FLOAT_TYPES or stored_type in BLOCK_FORMATS:
        return stored_type
    return _WIDER_BLOCKS[stored_type][0] if stored_type in _WIDER_BLOCKS else "F32"


def small_tensor(entry: TensorEntry) -> list[float]:
    """Read with the header, for a tensor that stands for a setting."""
    if entry.format.name != "F32" or len(entry.shape) != 1 or entry.shape[0] > 2**12:
        raise entry.part.damaged(f"{entry.name} is not a short vector in float32")
    values: list[float] = np.frombuffer(entry.part.read(entry.start, entry.stop), "<f4").tolist()
    return values


def _stored(entry: TensorEntry) -> Stored:
    name, rows = entry.format.name, entry.shape[:-1]
    raw = np.frombuffer(entry.part.mapping, np.uint8, entry.stop - entry.start, entry.start)
    if name in _WIDER_BLOCKS:
        wider, convert = _WIDER_BLOCKS[name]
        raw = convert(raw.reshape(-1, entry.format.bytes))
        return raw.view(BLOCK_FORMATS[wider].dtype).reshape(*rows, -1)
    stored = raw.view(FLOAT_TYPES.get(name) or entry.format.dtype).reshape(*rows, -1)
    return stored if loaded_type(name) == name else dequantize(stored)


def _can_dequantize(name: str) -> bool:
    import gguf

    kind = gguf.GGMLQuantizationType[name]
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _q4_1_as_q5_1(blocks: _Bytes) -> _Bytes:
    """The same scale, minimum and nibbles, with fifth bits that are zero."""
    return np.hstack([blocks[:, :4], np.zeros((len(blocks), 4), np.uint8), blocks[:, 4:]])


def _q3_k_as_q6_k(blocks: _Bytes) -> _Bytes:
    """Both are d * scale * q for runs of 16 weights. Here q is in [-4, 3], there in [-32, 31]."""
    count = len(blocks)
    high, low, scales, d = np.hsplit(blocks, [32, 96, 108])
    pairs = np.arange(0, 8, 2, dtype=np.uint8)[:, None]
    # [block, half, run of 32, weight]
    third_bits = high[:, None, None] >> np.arange(8, dtype=np.uint8).reshape(2, 4, 1) & 1
    codes = (low.reshape(count, 2, 1, 32) >> pairs & 3 | third_bits << 2) + (32 - 4)
    nibbles = codes[:, :, :2] & 15 | codes[:, :, 2:] << 4
    bit_pairs = np.bitwise_or.reduce(codes >> 4 << pairs, axis=2)
    low_scales = np.hstack([scales[:, :8] & 15, scales[:, :8] >> 4])
    high_scales = (scales[:, None, 8:] >> pairs & 3).reshape(count, 16)
    signed = (low_scales | high_scales << 4) - np.uint8(32)
    return np.hstack([nibbles.reshape(count, -1), bit_pairs.reshape(count, -1), signed, d])


_WIDER_BLOCKS: dict[str, tuple[str, Callable[[_Bytes], _Bytes]]] = {
    "Q4_1": ("Q5_1", _q4_1_as_q5_1),
    "Q3_K": ("Q6_K", _q3_k_as_q6_k),
}
