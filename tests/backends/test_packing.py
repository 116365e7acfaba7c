"""Float32 weights are held in 16 bits only where that loses nothing."""

import numpy as np
import pytest

from headlong.backends.packing import narrowest
from headlong.checkpoint.tensors import widen

HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)
FINITE = HALVES[np.isfinite(HALVES)].reshape(-1, 64)


def test_every_finite_float16_is_found_again():
    (narrow,) = narrowest([FINITE.astype(np.float32)])
    assert narrow.dtype == np.float16
    assert narrow.tobytes() == FINITE.tobytes()


@pytest.mark.parametrize(
    "odd", [1 + 2**-11, 2**-25, 2**-24 * 1.5, 2**-14 - 2**-25, 1e-45, 65520, 2**16, np.inf, np.nan]
)
def test_one_weight_that_does_not_fit_keeps_all_parts_wide(odd):
    parts = [FINITE.astype(np.float32), FINITE.astype(np.float32)]
    parts[1][-1, 3] = odd
    assert narrowest(parts) is parts


def test_bfloat16_comes_first():
    weights = np.array([[1.5, -0.0], [2.0**-24, 3]], np.float32)
    (narrow,) = narrowest([weights])
    assert narrow.dtype == np.uint16
    assert widen(narrow).tobytes() == weights.tobytes()
