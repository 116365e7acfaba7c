"""Whether two computations of the same logits differ by no more than rounding explains."""

import numpy as np
import torch

from headlong.core.batch import Floats


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """About half of the type's digits must survive the layers."""
    types = [dtype, torch.float32]
    if device.type == "cuda":
        types.append(torch.float16)  # The user may have allowed TF32, which has as many digits.
    if torch.is_autocast_enabled(device.type):
        types.append(torch.get_autocast_dtype(device.type))
    return 2 * float(max(torch.finfo(kind).eps for kind in types) ** 0.5)


def agree(found: Floats, expected: Floats, tolerance: float) -> bool:
    """Compares the rows' errors with the spread of their logits."""
    # Some models ban tokens with -inf, or with the lowest number there is.
    usable = np.abs(expected) < 1e4
    found, expected = np.where(usable, found, 0), np.where(usable, expected, 0)
    # An error that all logits share changes no probability. But logits that are all far from zero,
    # as GPT-2's are, have fewer digits left for their differences.
    allowed = tolerance * expected.std(axis=-1) + (tolerance / 2) ** 2 * np.abs(
        expected.mean(axis=-1)
    )
    return bool((found - expected).std(axis=-1).sum() <= allowed.sum())
