"""The launches of a linear layer, and of the row-wise work before and after it."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from headlong.backends.triton.device import Device
from headlong.backends.triton.kernels.experts import sort_choices
from headlong.backends.triton.kernels.matmul import matmul
from headlong.backends.triton.kernels.rowwise import finish_rows
from headlong.backends.triton.matrix import AnyMatrix, Tiling
from headlong.backends.triton.plans import TILE_FLOATS, Launch, divide_up, launch, power_of_two
from headlong.models import operations as op

# For each multiprocessor, a mixture's product starts about so many programs.
_EXPERT_PROGRAMS = 4
# Staged pieces start at multiples of a cache line.
_PIECE_STEP = 64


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
    matrix: AnyMatrix
    norm: DeviceNorm
    bias: torch.Tensor | None
    activation: op.Activation
    scale: float
    routing: op.Routing | None

    @classmethod
    def of(
        cls, matrix: AnyMatrix, projection: op.Projection, routing: op.Routing | None = None
    ) -> Self:
        bias, device = projection.bias, matrix.device
        if bias is not None and matrix.interleaved:
            bias = np.reshape(bias, (2, -1)).T.ravel()
        norm = DeviceNorm.of(device, projection.norm)
        scale = float(projection.scale)
        return cls(matrix, norm, device.floats(bias), projection.activation, scale, routing)

    @property
    def tiling(self) -> Tiling:
        (matrix,) = self.matrix.parts
        return matrix.expert_tiling if self.routing else matrix.tiling

    @property
    def groups(self) -> int:
        """How many sets of inputs a row has: one, or one for each of its experts."""
        return self.routing.active if self.routing and self.routing.sums else 1

    @property
    def piece_stride(self) -> int:
        """A row of staged inputs has its pieces one after the other."""
        return divide_up(self.matrix.inputs, _PIECE_STEP) * _PIECE_STEP

    @property
    def staged_width(self) -> int:
        return self.matrix.pieces * self.piece_stride

    def raw_parts(self) -> list[Self]:
        """One for each format, without what must wait until their splits have been summed."""
        plain = replace(self, bias=None, activation="none", scale=1.0)
        return [replace(plain, matrix=replace(part, gated=False)) for part in self.matrix.parts]


class Staging(NamedTuple):
    """A layer's inputs as its kernel reads them. The kernel that makes them can write them too."""

    layer: DeviceLinear
    buffer: torch.Tensor


class SortedChoices(NamedTuple):
    """The rows' choices of experts, in the order of the experts."""

    choices: torch.Tensor
    # For each expert, where its choices start and how many they are.
    runs: torch.Tensor

    def launch(self, indices: torch.Tensor, routes: torch.Tensor, routing: op.Routing) -> Launch:
        return launch(
            sort_choices,
            routing.experts,
            indices=indices,
            routes=routes,
            stride=routes.stride(0),
            active=routing.active,
            block=512,
            **self._asdict(),
        )


def staging_arguments(staging: Staging | None) -> dict[str, object]:
    if staging is None:
        return {"staged": None, "input_scales": None, "staged_stride": 0, "staged_pieces": 0}
    matrix = staging.layer.matrix
    return {
        "staged": staging.buffer,
        "input_scales": matrix.input_scales,
        "staged_stride": staging.layer.piece_stride,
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
    choices: SortedChoices | None = None,
) -> Launch:
    """`out` is [rows, outputs], [rows, splits, outputs] or [rows, active experts, outputs]."""
    layer, (matrix,) = inputs.layer, inputs.layer.matrix.parts
    tiling, parts = layer.tiling, out.shape[1] if out.dim() == 3 else 1
    experts, active, splits = (layer.routing.experts, parts, 1) if layer.routing else (1, 1, parts)
    outputs = matrix.rows // experts if chosen is None else len(chosen)
    row_tiles, output_tiles = divide_up(len(out), tiling.rows), divide_up(outputs, tiling.outputs)
    if layer.routing:
        # Only the device knows how many tiles there are. These programs share them out.
        programs = _EXPERT_PROGRAMS * matrix.device.multiprocessors
        row_tiles = max(active * row_tiles, min(experts, programs // output_tiles))
    return launch(
        matmul,
        # Programs that read the same weights are neighbours, and so find them in the L2 cache.
        row_tiles,
        output_tiles,
        splits,
        indices=indices,
        source=inputs.buffer,
        weights=matrix.weights,
        scales=matrix.scales,
        chosen=chosen,
        choices=choices.choices if choices else None,
        runs=choices.runs if choices else None,
        bias=layer.bias,
        out=out,
        scale=layer.scale,
        outputs=outputs,
        out_stride=out.stride(0),
        part_stride=out.stride(-2),
        inputs=matrix.inputs,
        padded_inputs=matrix.padded_inputs,
        blocks=matrix.blocks.name if matrix.blocks else None,
        weight_stride=matrix.weights.stride(0),
        scale_stride=0 if matrix.scales is None else matrix.scales.stride(0),
        source_stride=layer.piece_stride,
        source_pieces=matrix.pieces,
        activation=layer.activation,
        gated=matrix.gated,
        add=add,
        splits=splits,
        experts=experts,
        active=active,
        source_by_choice=layer.groups > 1,
        tile_experts=power_of_two(experts),
        tile_rows=tiling.rows,
        tile_outputs=tiling.outputs,
        tile_inputs=tiling.inputs,
        stages=tiling.stages,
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
    factors: torch.Tensor | None = None,
    norm: DeviceNorm = _NO_NORM,
    groups: int = 1,
    out: torch.Tensor | None = None,
    add: bool = False,
    staging: Staging | None = None,
) -> Launch:
    """With a `summed` layer, `source` holds its splits; with `factors`, the results of experts."""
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
        factors=factors,
        bias=summed.bias if summed else None,
        norm_weight=norm.weight,
        norm_bias=norm.bias,
        out=out,
        staged_weight=later.weight,
        staged_bias=later.bias,
        scale=summed.scale if summed else 1.0,
        epsilon=norm.epsilon,
        staged_epsilon=later.epsilon,
        source_stride=source.stride(-2),
        factor_stride=0 if factors is None else factors.stride(0),
        out_stride=0 if out is None else out.stride(0),
        width=width,
        groups=groups,
        splits=source.shape[1] if source.dim() == 3 else 1,
        activation=summed.activation if summed else "none",
        gated=bool(summed and summed.matrix.gated),
        interleaved=bool(summed and summed.matrix.interleaved),
        add=add,
        tile_rows=tile_rows,
        block=block,
        num_warps=min(16, max(4, block // 256)),
        **staging_arguments(staging),
    )
