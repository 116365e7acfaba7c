"""Integer weights with a bfloat16 scale for each group, chosen as on the native engine.

Eight bits are held as int8. Four are held as code + 8, two to a uint8: of each run of inputs, the
first half in the low nibbles and the second in the high ones.
"""

import torch

from headlong.backends.triton.kernels.dequantize import GROUP

NIBBLE_RUN: int = 4 * GROUP.value
# Each grid puts a group's extreme weight at this code. There is one code more below zero.
_GRIDS = (-7.0, -7.5, -8.0, -8.5, -9.0)
# Of a group of zeros, so that nothing is divided by zero.
_MIN_MAGNITUDE = 1e-30


def quantize(weights: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    groups = weights.view(len(weights), -1, GROUP.value)
    if dtype is torch.int8:
        # The margin keeps the codes in range, however the scale is rounded.
        scales = (groups.abs().amax(2).clamp_min(_MIN_MAGNITUDE) * (1.004 / 127)).bfloat16()
        return (groups / scales[..., None]).round().flatten(1).to(dtype), scales
    scales = _fitted_scales(groups).bfloat16()
    codes = ((groups / scales[..., None]).round().clamp(-8, 7) + 8).to(dtype)
    low, high = codes.view(len(codes), -1, 2, NIBBLE_RUN // 2).unbind(2)
    return (low | high << 4).flatten(1), scales


def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The weights that the kernel multiplies, which are rounded to bfloat16."""
    if codes.dtype is torch.uint8:
        runs = codes.view(len(codes), -1, NIBBLE_RUN // 2)
        codes = torch.cat([runs & 15, runs >> 4], 2).flatten(1).to(torch.int8) - 8
    groups = codes.view(len(codes), -1, GROUP.value).float() * scales[..., None]
    return groups.flatten(1).bfloat16().float()


def _fitted_scales(groups: torch.Tensor) -> torch.Tensor:
    """Of the grid with the least squared error. A weight that is not finite makes it a NaN."""
    extreme = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    extreme = torch.where(extreme.abs() < _MIN_MAGNITUDE, _MIN_MAGNITUDE, extreme)
    best_scale, best_fit = torch.ones_like(groups[..., 0]), torch.zeros_like(groups[..., 0])
    for place in _GRIDS:
        codes = (groups * (place / extreme)).clamp(-8, 7).round()
        products = (codes * groups).sum(2)
        scale = products / (codes * codes).sum(2).clamp_min(1)
        best_scale = torch.where(scale * products > best_fit, scale, best_scale)
        best_fit = torch.fmax(best_fit, scale * products)
    return best_scale + 0 * extreme[..., 0]
