"""Evens out a matrix's inputs before it is quantized. It needs no calibration data.

A group of weights shares a scale, so an input whose weights are all large coarsens its neighbours'.
And quantization costs most on the inputs that a norm makes large. Multiplying an input's weights by
a factor, and the input by its reciprocal, shifts the error to where it does less harm.
"""

from collections.abc import Sequence

import numpy as np

from headlong.core.batch import Floats

# Enough rows to tell the size of an input's weights within a tenth.
SAMPLE_ROWS = 64
# No input counts as smaller than this share of the mean, which bounds the factors.
_FLOOR = 0.1


def smoothing_factors(samples: Sequence[Floats], norm_weight: Floats | None) -> Floats:
    """A factor for each input, given some rows of each of the fused matrices."""
    with np.errstate(all="ignore"):
        squares = [np.einsum("oi,oi->i", rows, rows) for rows in samples]
        sizes = np.sqrt(sum(_relative(square, 0.0) for square in squares))
        factors = 1 / np.sqrt(_relative(np.asarray(sizes), _FLOOR))
        if norm_weight is not None:
            factors *= np.sqrt(np.sqrt(_relative(np.abs(norm_weight), _FLOOR)))
    return factors.astype(np.float32)


def _relative(sizes: Floats, floor: float) -> Floats:
    mean = sizes.mean()
    if not 0 < mean < np.inf:
        return np.ones_like(sizes)
    relative: Floats = np.maximum(sizes / mean, floor)
    return relative
