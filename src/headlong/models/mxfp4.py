"""MXFP4 as safetensors files hold it, rearranged into GGML's blocks with no change of value."""

import numpy as np

from headlong.checkpoint.block_formats import BLOCK_FORMATS
from headlong.checkpoint.tensors import Deferred, Stored, Tensor
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongError
from headlong.models.experts import releasing

_FORMAT = BLOCK_FORMATS["MXFP4"]
_FIELDS = np.dtype([("exponent", np.uint8), ("codes", "V16")])
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


def read_mxfp4(weights: Weights, name: str, shape: tuple[int, int, int], rows: slice) -> Tensor:
    """These rows of each matrix in a stack, as one matrix."""
    experts, outputs, inputs = shape
    blocks, rest = divmod(inputs, _FORMAT.weights)
    if rest:
        raise HeadlongError(f"config.json gives {name} {inputs} inputs, which MXFP4 cannot hold.")
    codes = weights.tensor(f"{name}_blocks", experts, outputs, blocks, 16, dtype="U8")
    exponents = weights.tensor(f"{name}_scales", experts, outputs, blocks, dtype="U8")
    count = len(range(outputs)[rows])

    def rearrange() -> Stored:
        out = np.empty((experts, count, blocks), _FIELDS)
        out["exponent"] = exponents.stored[:, rows]
        for target, source in zip(out, codes.stored, strict=True):
            target["codes"] = _apart(source[rows]).view("V16")
        return out.reshape(-1, blocks).view(_FORMAT.dtype)

    deferred = Deferred((experts * count, inputs), rearrange)
    return Tensor(name, _FORMAT.name, deferred, releasing([codes, exponents]))


def _apart(codes: Stored) -> Stored:
    """From bytes with the weights 2i and 2i + 1 of a block to bytes with i and i + 16."""
    # Half a block at a time: NumPy is slow on runs of eight bytes.
    halves = np.ascontiguousarray(codes).view(np.uint64)
    first, second = halves[..., 0], halves[..., 1]
    even = first & _LOW_NIBBLES | (second & _LOW_NIBBLES) << 4
    odd = first >> 4 & _LOW_NIBBLES | second & ~_LOW_NIBBLES
    return even.view(np.uint8) | odd.view(np.uint8).astype(np.uint16) << 8
