"""Random weights in GGML's block formats."""

import numpy as np

from headlong.checkpoint.block_formats import BLOCK_FORMATS

# Where a block has its float16 scales.
_SCALES = {"Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "MXFP4": ()}
# About the size of a weight whose scale is 1.
_SIZES = {"Q8_0": 74, "Q4_K": 300, "Q5_K": 600, "Q6_K": 1400, "IQ4_NL": 70, "IQ4_XS": 1300}


def random_blocks(rng, name, rows, inputs, size=1.0):
    """Every bit is random, but the scales give weights of about that size."""
    blocks = BLOCK_FORMATS[name]
    shape = rows, inputs // blocks.weights
    raw = rng.integers(0, 256, (*shape, blocks.bytes), np.uint8)
    for at in _SCALES.get(name, (0,)):
        scales = rng.normal(0, size / _SIZES.get(name, 8), (*shape, 1))
        raw[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    if name == "MXFP4":
        raw[..., 0] = round(125 + np.log2(size)) + rng.integers(-1, 2, shape)
    return raw.view(blocks.dtype)[..., 0]
