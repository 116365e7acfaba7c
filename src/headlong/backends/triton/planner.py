"""Turns a program's steps into kernel launches, for one padded count of rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from headlong.backends.executor import Output
from headlong.backends.triton.attention import attention_launches
from headlong.backends.triton.cache import DeviceCache, KVLayer
from headlong.backends.triton.fusion import FusedStep, PrepareHeads
from headlong.backends.triton.kernels import experts, rowwise
from headlong.backends.triton.kernels import indices as fields
from headlong.backends.triton.linear import (
    DeviceLinear,
    DeviceNorm,
    SortedChoices,
    Staging,
    finish,
    multiply,
    staging_arguments,
)
from headlong.backends.triton.moves import move
from headlong.backends.triton.plans import (
    TILE_FLOATS,
    Launch,
    divide_up,
    launch,
    power_of_two,
    stride_of,
)
from headlong.backends.triton.recurrence import convolution_launch, scan_launch
from headlong.models import operations as op

# A router's program is one warp, which takes so many logits.
_ROUTED_LOGITS = 128


def output_buffer(cache: DeviceCache, name: str, part: int, rows: int, width: int) -> torch.Tensor:
    return cache.workspace.array(("output", name, part), rows, width)


class Planner:
    def __init__(
        self, steps: Sequence[FusedStep], cache: DeviceCache, rows: int, vector_width: int
    ) -> None:
        """`vector_width` is 0 if the rows bring no vectors."""
        self._steps, self._cache, self._workspace, self._rows = steps, cache, cache.workspace, rows
        self._indices = self._workspace.flat("indices", torch.int32)
        self._vectors = self._workspace.array("vectors", rows, vector_width)
        self._buffers: dict[op.Buffer, torch.Tensor] = {}
        self._parts = Counter[str]()
        # The next linear layer's inputs, if the kernel that made them has staged them.
        self._staged: Staging | None = None
        self._stagings = 0
        grid = self._workspace.device.multiprocessors
        self.launches = [
            launch(fields.edit_tables, grid, indices=self._indices, tables=cache.tables, block=256)
        ]
        for at, step in enumerate(steps):
            self.launches += self._launches_of(step, at)

    def _launches_of(self, step: FusedStep, at: int) -> list[Launch]:
        indices, table, arrays = self._indices, step.table, step.arrays
        match step.operation:
            case op.Embed(_, scale, out, takes_vectors) if table is not None:
                to = self._view(out.columns())
                looked_up = table.look_up(indices, fields.TOKEN, to, scale=scale)
                if not takes_vectors or self._vectors.shape[1] != out.width:
                    return [looked_up]
                return [looked_up, move(indices, self._vectors, to, read=fields.VECTOR, add=True)]
            case op.Load(out):
                return [move(indices, self._vectors, self._view(out.columns()))]
            case op.AddPositions(_, offset, out) if table is not None:
                to = self._view(out.columns())
                return [table.look_up(indices, fields.POSITION, to, first=offset, add=True)]
            case Output(name, buffer, every_row):
                to = output_buffer(self._cache, name, self._parts[name], self._rows, buffer.width)
                self._parts[name] += 1
                written = None if every_row else fields.OUTPUT
                return [move(indices, self._buffer(buffer), to, written=written)]
            case op.RopeTable(_, out, scale):
                return [self._rope_table(arrays["frequencies"], self._buffer(out), scale)]
            case op.Multiply():
                return [self._multiply(step.operation, at)]
            case op.ScaleByPosition(columns, slope, period):
                return [self._multiply(op.Multiply(columns, columns), at, slope, period)]
            case op.Route():
                return [self._route(step.operation, arrays.get("scales"))]
            case op.Convolve() as one:
                return [convolution_launch(indices, self._cache, one, arrays, self._view)]
            case op.ConvolveBlock():
                return [self._convolve_block(step.operation, arrays["weights"])]
            case op.Scan() as one:
                return [scan_launch(indices, self._cache, one, arrays, self._view)]
            case op.Normalise() if step.norm:
                return [self._normalise(step.operation, step.norm, at)]
            case op.Linear() if step.linear:
                return self._linear(step.operation, step.linear, at)
            case PrepareHeads():
                return [self._prepare_heads(step.operation, step.norm or DeviceNorm())]
            case op.Attend(queries, out):
                buffers = self._buffer(queries), self._buffer(out)
                staging = self._stage_next(at, out, can_normalise=False)
                return attention_launches(indices, self._cache, step, *buffers, staging)
        raise AssertionError(step.operation)

    def _buffer(self, buffer: op.Buffer) -> torch.Tensor:
        if buffer not in self._buffers:
            name = "buffer", len(self._buffers)
            self._buffers[buffer] = self._workspace.array(name, self._rows, stride_of(buffer.width))
        return self._buffers[buffer]

    def _view(self, columns: op.Columns) -> torch.Tensor:
        return self._buffer(columns.buffer)[:, columns.offset : columns.offset + columns.width]

    def _staging(self, layer: DeviceLinear) -> Staging:
        # A product reads one while it writes the other.
        self._stagings += 1
        name, shape = (
            ("staged", self._stagings % 2),
            (self._rows * layer.groups, layer.staged_width),
        )
        return Staging(layer, self._workspace.array(name, *shape, dtype=torch.bfloat16))

    def _stage_next(
        self, at: int, out: op.Buffer, can_normalise: bool, groups: int = 1
    ) -> Staging | None:
        """Outputs are passed over, so that a program with more of them has the same kernels."""
        later = (one for one in self._steps[at + 1 :] if not isinstance(one.operation, Output))
        match next(later, None):
            case FusedStep(op.Linear(projection, source), linear=DeviceLinear() as layer):
                fits = source is out and layer.groups == groups
                if fits and (can_normalise or projection.norm is None):
                    self._staged = self._staging(layer)
        return self._staged

    def _linear(self, linear: op.Linear, layer: DeviceLinear, at: int) -> list[Launch]:
        indices, out, add = self._indices, self._buffer(linear.out), linear.add_to_out
        inputs, self._staged, launches = self._staged, None, []
        if inputs is None:
            inputs, source = self._staging(layer), self._buffer(linear.source)
            width = layer.matrix.inputs
            launches.append(finish(indices, source, width, groups=layer.groups, staging=inputs))
        if linear.routing:
            return [*launches, *self._mixture(linear, linear.routing, inputs, at)]
        parts = layer.raw_parts()
        splits = max(part.tiling.splits for part in parts)
        at_once = splits == len(parts) == 1
        staging = self._stage_next(at, linear.out, can_normalise=not at_once)
        if at_once:
            return [*launches, multiply(indices, inputs, out, add=add, staging=staging)]
        sums = self._workspace.array("splits", self._rows, splits, stride_of(layer.matrix.rows))
        first, width = 0, linear.out.width
        for part in parts:
            launches.append(multiply(indices, inputs._replace(layer=part), sums[..., first:]))
            first += part.matrix.rows
        return [
            *launches,
            finish(indices, sums, width, summed=layer, out=out, add=add, staging=staging),
        ]

    def _mixture(
        self, linear: op.Linear, routing: op.Routing, inputs: Staging, at: int
    ) -> list[Launch]:
        indices, workspace, active = self._indices, self._workspace, routing.active
        routes, out, add = self._buffer(routing.routes), self._buffer(linear.out), linear.add_to_out
        choices = SortedChoices(
            workspace.array("choices", self._rows * active, dtype=torch.int32),
            workspace.array("runs", routing.experts, 2, dtype=torch.int32),
        )
        before = self._steps[at - 1].operation if at else None
        # A mixture's second product follows its first, which has sorted the same choices.
        is_sorted = isinstance(before, op.Linear) and before.routing == replace(routing, sums=False)
        launches = [] if is_sorted else [choices.launch(indices, routes, routing)]
        width = inputs.layer.matrix.outputs // routing.experts
        if not routing.sums:
            staging = self._stage_next(at, linear.out, can_normalise=False, groups=active)
            to = torch.unflatten(out[:, : active * width], 1, (active, width))
            product = multiply(indices, inputs, to, add=add, staging=staging, choices=choices)
            return [*launches, product]
        staging = self._stage_next(at, linear.out, can_normalise=True)
        results = workspace.array("splits", self._rows, active, stride_of(width))
        factors = routes[:, active:]
        return [
            *launches,
            multiply(indices, inputs, results, choices=choices),
            finish(indices, results, width, factors=factors, out=out, add=add, staging=staging),
        ]

    def _route(self, route: op.Route, scales: torch.Tensor | None) -> Launch:
        logits, out = self._buffer(route.logits), self._buffer(route.out)
        block = power_of_two(route.logits.width)
        tile_rows = max(1, _ROUTED_LOGITS // block)
        return launch(
            experts.route,
            divide_up(self._rows, tile_rows),
            indices=self._indices,
            logits=logits,
            scales=scales,
            out=out,
            stride=logits.stride(0),
            out_stride=out.stride(0),
            experts=route.logits.width,
            active=route.out.width // 2,
            renormalise=bool(route.renormalise),
            tile_rows=tile_rows,
            block=block,
            num_warps=1,
        )

    def _multiply(
        self, product: op.Multiply, at: int, slope: float = 0.0, period: int | None = None
    ) -> Launch:
        source, out, width = self._view(product.source), self._view(product.out), product.out.width
        gates = self._view(product.gate) if product.gate else None
        whole, block = width == product.out.buffer.width, min(power_of_two(width), TILE_FLOATS)
        staging = self._stage_next(at, product.out.buffer, can_normalise=False) if whole else None
        return launch(
            rowwise.multiply_rows,
            divide_up(self._rows, TILE_FLOATS // block),
            divide_up(width, block),
            indices=self._indices,
            source=source,
            gates=gates,
            out=out,
            scale=float(product.scale),
            slope=float(slope),
            source_stride=source.stride(0),
            gate_stride=0 if gates is None else gates.stride(0),
            out_stride=out.stride(0),
            width=width,
            one_gate=gates is not None and gates.shape[1] == 1,
            activation=product.activation,
            period=period,
            add=bool(product.add_to_out),
            tile_rows=TILE_FLOATS // block,
            block=block,
            **staging_arguments(staging),
        )

    def _convolve_block(self, convolve: op.ConvolveBlock, weights: torch.Tensor) -> Launch:
        source, out = self._buffer(convolve.source), self._buffer(convolve.out)
        corrections, (taps, width) = self._view(convolve.corrections), weights.shape
        block = min(power_of_two(width), TILE_FLOATS)
        return launch(
            rowwise.convolve_block,
            divide_up(self._rows, TILE_FLOATS // block),
            divide_up(width, block),
            indices=self._indices,
            source=source,
            weights=weights,
            corrections=corrections,
            out=out,
            stride=out.stride(0),
            correction_stride=corrections.stride(0),
            width=width,
            taps=taps,
            groups=convolve.corrections.width // taps,
            block_rows=convolve.block,
            add=bool(convolve.add_to_out),
            tile_rows=TILE_FLOATS // block,
            block=block,
        )

    def _normalise(self, normalise: op.Normalise, norm: DeviceNorm, at: int) -> Launch:
        size, offset = len(normalise.norm.weight), normalise.offset
        whole = size == normalise.out.width
        return finish(
            self._indices,
            self._buffer(normalise.source)[:, offset:],
            size,
            norm=norm,
            groups=normalise.groups,
            out=self._buffer(normalise.out)[:, offset:],
            add=bool(normalise.add_to_out),
            staging=self._stage_next(at, normalise.out, can_normalise=True) if whole else None,
        )

    def _rope_table(self, frequencies: torch.Tensor, out: torch.Tensor, scale: float) -> Launch:
        block = power_of_two(len(frequencies))
        tile_rows = max(1, 256 // block)
        return launch(
            rowwise.rope_table,
            divide_up(self._rows, tile_rows),
            indices=self._indices,
            frequencies=frequencies,
            out=out,
            scale=float(scale),
            stride=out.stride(0),
            count=len(frequencies),
            tile_rows=tile_rows,
            block=block,
        )

    def _prepare_heads(self, heads: PrepareHeads, norm: DeviceNorm) -> Launch:
        buffer, block = self._buffer(heads.buffer), power_of_two(divide_up(heads.size, 2))
        angles = self._buffer(heads.angles) if heads.angles else None
        tile_heads, layer = TILE_FLOATS // 2 // block, dict.fromkeys(KVLayer._fields)
        if heads.kv_layer is not None:
            layer = self._cache.layer(heads.kv_layer)._asdict()
        return launch(
            rowwise.prepare_heads,
            divide_up(self._rows * (heads.query_heads + heads.key_heads), tile_heads),
            indices=self._indices,
            buffer=buffer[:, heads.offset :],
            norm_weights=norm.weight,
            angles=angles,
            **layer,
            epsilon=norm.epsilon,
            stride=buffer.stride(0),
            angle_stride=0 if angles is None else angles.stride(0),
            query_heads=heads.query_heads,
            key_heads=heads.key_heads,
            size=heads.size,
            head_stride=heads.head_size or heads.size,
            cache_stride=stride_of(heads.size),
            tile_heads=tile_heads,
            block=block,
        )
