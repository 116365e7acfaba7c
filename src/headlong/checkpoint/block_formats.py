"""GGML's formats of quantized weights, in which a run of a row's weights shares its scales.

An array of blocks has one element for each block, and its dtype names the format. So its rows can
be sliced, reordered and stacked like those of any other array.
"""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from headlong.core.batch import Floats


class BlockFormat(NamedTuple):
    name: str
    weights: int
    bytes: int

    @property
    def dtype(self) -> np.dtype[np.void]:
        return np.dtype([(self.name, f"V{self.bytes}")])


# Those that the back ends multiply as they are.
BLOCK_FORMATS = {
    one.name: one
    for one in (
        BlockFormat("Q8_0", 32, 34),
        BlockFormat("Q4_0", 32, 18),
        BlockFormat("Q5_0", 32, 22),
        BlockFormat("Q5_1", 32, 24),
        BlockFormat("Q4_K", 256, 144),
        BlockFormat("Q5_K", 256, 176),
        BlockFormat("Q6_K", 256, 210),
        BlockFormat("IQ4_NL", 32, 18),
        BlockFormat("IQ4_XS", 256, 136),
        BlockFormat("MXFP4", 32, 17),
    )
}


def block_format(of: npt.NDArray[Any] | str) -> BlockFormat | None:
    """Of an array, or of a tensor's type."""
    return BLOCK_FORMATS.get(of if isinstance(of, str) else (of.dtype.names or ("",))[0])


def shape_of(stored: npt.NDArray[Any]) -> tuple[int, ...]:
    if (blocks := block_format(stored)) is None:
        return stored.shape
    return (*stored.shape[:-1], stored.shape[-1] * blocks.weights)


def dequantize(blocks: npt.NDArray[np.void]) -> Floats:
    import gguf

    assert blocks.dtype.names
    kind = gguf.GGMLQuantizationType[blocks.dtype.names[0]]
    return np.asarray(gguf.dequantize(np.ascontiguousarray(blocks).view(np.uint8), kind))
