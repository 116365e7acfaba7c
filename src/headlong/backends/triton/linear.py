"""The launches of a linear layer, and of the row-wise work before and after it."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from headlong.backends.triton.device import Device
from headlong.backends.triton.kernels.matmul import matmul
from headlong.backends.triton.kernels.rowwise import finish_rows
from headlong.backends.triton.matrix import DeviceMatrix
from headlong.backends.triton.plans import Launch, divide_up, launch, power_of_two
from headlong.models import operations as op

# A row-wise program takes about this many floats, unless a norm needs more together.
TILE_FLOATS = 1024


class DeviceNorm(NamedTuple):
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    epsilon: float = 0.0

    @classmethod
    def of(cls, device: Device, norm: op.Norm | None) -> Self:
        if norm is None:
            return cls()
        return cls(device.floats(norm.weight), device.floats(norm.bias), float(norm.epsilon))


_NO_NORM = DeviceNorm()


@dataclass(frozen=True)
class DeviceLinear:
    matrix: DeviceMatrix
    norm: DeviceNorm
    bias: torch.Tensor | None
    activation: op.Activation

    @classmethod
    def of(cls, matrix: DeviceMatrix, projection: op.Projection) -> Self:
        bias, device = projection.bias, matrix.device
        if bias is not None and matrix.gated:
            bias = np.reshape(bias, (2, -1)).T.ravel()
        norm = DeviceNorm.of(device, projection.norm)
        return cls(matrix, norm, device.floats(bias), projection.activation)

    @property
    def staged_width(self) -> int:
        return self.matrix.pieces * self.matrix.padded_inputs

    def raw(self) -> Self:
        """Without what must wait until its splits have been summed."""
        matrix = replace(self.matrix, gated=False)
        return replace(self, matrix=matrix, bias=None, activation="none")


class Staging(NamedTuple):
    """A layer's inputs as its kernel reads them. The kernel that makes them can write them too."""

    layer: DeviceLinear
    buffer: torch.Tensor


def staging_arguments(staging: Staging | None) -> dict[str, object]:
    if staging is None:
        return {"staged": None, "input_scales": None, "staged_stride": 0, "staged_pieces": 0}
    matrix = staging.layer.matrix
    return {
        "staged": staging.buffer,
        "input_scales": matrix.input_scales,
        "staged_stride": matrix.padded_inputs,
        "staged_pieces": matrix.pieces,
    }


def multiply(
    indices: torch.Tensor,
    inputs: Staging,
    out: torch.Tensor,
    *,
    add: bool = False,
    staging: Staging | None = None,
    chosen: torch.Tensor | None = None,
) -> Launch:
    """`out` is [rows, outputs] or [rows, splits, outputs]."""
    layer, matrix = inputs.layer, inputs.layer.matrix
    tiling, splits = matrix.tiling, out.shape[1] if out.dim() == 3 else 1
    outputs = matrix.rows if chosen is None else len(chosen)
    return launch(
        matmul,
        # Programs that read the same weights are neighbours, and so find them in the L2 cache.
        divide_up(len(out), tiling.rows),
        divide_up(outputs, tiling.outputs),
        splits,
        indices=indices,
        source=inputs.buffer,
        weights=matrix.weights,
        scales=matrix.scales,
        chosen=chosen,
        bias=layer.bias,
        out=out,
        outputs=outputs,
        out_stride=out.shape[-1],
        inputs=matrix.inputs,
        padded_inputs=matrix.padded_inputs,
        source_pieces=matrix.pieces,
        activation=layer.activation,
        gated=matrix.gated,
        add=add,
        splits=splits,
        tile_rows=tiling.rows,
        tile_outputs=tiling.outputs,
        tile_inputs=tiling.inputs,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **staging_arguments(staging),
    )


def finish(
    indices: torch.Tensor,
    source: torch.Tensor,
    width: int,
    *,
    summed: DeviceLinear | None = None,
    norm: DeviceNorm = _NO_NORM,
    groups: int = 1,
    out: torch.Tensor | None = None,
    add: bool = False,
    staging: Staging | None = None,
) -> Launch:
    """With a `summed` layer, `source` holds its splits."""
    later = staging.layer.norm if staging else _NO_NORM
    block = power_of_two(width)
    if norm.weight is None and later.weight is None:
        block = min(block, TILE_FLOATS)
    tile_rows = max(1, TILE_FLOATS // block)
    return launch(
        finish_rows,
        divide_up(len(source) * groups, tile_rows),
        divide_up(width, block),
        indices=indices,
        source=source,
        bias=summed.bias if summed else None,
        norm_weight=norm.weight,
        norm_bias=norm.bias,
        out=out,
        staged_weight=later.weight,
        staged_bias=later.bias,
        epsilon=norm.epsilon,
        staged_epsilon=later.epsilon,
        source_stride=source.stride(-2),
        out_stride=0 if out is None else out.stride(0),
        width=width,
        groups=groups,
        splits=source.shape[1] if summed else 1,
        activation=summed.activation if summed else "none",
        gated=bool(summed and summed.matrix.gated),
        add=add,
        tile_rows=tile_rows,
        block=block,
        num_warps=min(16, max(4, block // 256)),
        **staging_arguments(staging),
    )
