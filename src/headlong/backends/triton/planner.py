"""Turns a program's steps into kernel launches, for one padded count of rows."""

from collections import Counter
from collections.abc import Sequence

import torch

from headlong.backends.executor import Output
from headlong.backends.triton.attention import attention_launches
from headlong.backends.triton.cache import DeviceCache
from headlong.backends.triton.fusion import FusedStep, PrepareHeads
from headlong.backends.triton.kernels import indices as fields
from headlong.backends.triton.kernels import rowwise
from headlong.backends.triton.linear import (
    TILE_FLOATS,
    DeviceLinear,
    DeviceNorm,
    Staging,
    finish,
    multiply,
)
from headlong.backends.triton.plans import Launch, divide_up, launch, power_of_two, stride_of
from headlong.models import operations as op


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
        table = step.table
        match step.operation:
            case op.Embed(_, scale, out) if table is not None:
                looked_up = self._move(
                    table, self._buffer(out), out.width, fields.TOKEN, scale=scale
                )
                if self._vectors.shape[1] != out.width:
                    return [looked_up]
                given = self._move(self._vectors, self._buffer(out), out.width, fields.VECTOR)
                return [looked_up, given]
            case op.Load(out):
                return [self._move(self._vectors, self._buffer(out), out.width)]
            case op.AddPositions(_, offset, out) if table is not None:
                to = self._buffer(out)
                return [self._move(table[offset:], to, out.width, fields.POSITION, add=True)]
            case Output(name, buffer):
                to = output_buffer(self._cache, name, self._parts[name], self._rows, buffer.width)
                self._parts[name] += 1
                return [self._move(self._buffer(buffer), to, buffer.width, written=fields.OUTPUT)]
            case op.RopeTable(_, out) if table is not None:
                return [self._rope_table(table, self._buffer(out))]
            case op.Normalise() if step.norm:
                return [self._normalise(step.operation, step.norm, at)]
            case op.Linear() if step.linear:
                return self._linear(step.operation, step.linear, at)
            case PrepareHeads():
                return [self._prepare_heads(step.operation, step.norm or DeviceNorm())]
            case op.Attend(queries, out):
                buffers = self._buffer(queries), self._buffer(out)
                staging = self._stage_next(at, out, can_normalise=False)
                return attention_launches(self._indices, self._cache, step, *buffers, staging)
        raise AssertionError(step.operation)

    def _buffer(self, buffer: op.Buffer) -> torch.Tensor:
        if buffer not in self._buffers:
            name = "buffer", len(self._buffers)
            self._buffers[buffer] = self._workspace.array(name, self._rows, stride_of(buffer.width))
        return self._buffers[buffer]

    def _staging(self, layer: DeviceLinear) -> Staging:
        # A product reads one while it writes the other.
        self._stagings += 1
        name, shape = ("staged", self._stagings % 2), (self._rows, layer.staged_width)
        return Staging(layer, self._workspace.array(name, *shape, dtype=torch.bfloat16))

    def _stage_next(self, at: int, out: op.Buffer, can_normalise: bool) -> Staging | None:
        """Outputs are passed over, so that a program with more of them has the same kernels."""
        later = (one for one in self._steps[at + 1 :] if not isinstance(one.operation, Output))
        match next(later, None):
            case FusedStep(op.Linear(projection, source), linear=DeviceLinear() as layer):
                if source is out and (can_normalise or projection.norm is None):
                    self._staged = self._staging(layer)
        return self._staged

    def _linear(self, linear: op.Linear, layer: DeviceLinear, at: int) -> list[Launch]:
        indices, out, add = self._indices, self._buffer(linear.out), linear.add_to_out
        inputs, self._staged, launches = self._staged, None, []
        if inputs is None:
            inputs, source = self._staging(layer), linear.source
            launches.append(finish(indices, self._buffer(source), source.width, staging=inputs))
        splits = layer.matrix.tiling.splits
        staging = self._stage_next(at, linear.out, can_normalise=splits > 1)
        if splits == 1:
            return [*launches, multiply(indices, inputs, out, add=add, staging=staging)]
        sums = self._workspace.array("splits", self._rows, splits, stride_of(layer.matrix.rows))
        width = linear.out.width
        return [
            *launches,
            multiply(indices, inputs._replace(layer=layer.raw()), sums),
            finish(indices, sums, width, summed=layer, out=out, add=add, staging=staging),
        ]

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

    def _move(
        self,
        source: torch.Tensor,
        out: torch.Tensor,
        width: int,
        read: object = None,
        written: object = None,
        scale: float = 1.0,
        add: bool = False,
    ) -> Launch:
        block = min(power_of_two(width), TILE_FLOATS)
        return launch(
            rowwise.move_rows,
            divide_up(self._rows, TILE_FLOATS // block),
            divide_up(width, block),
            indices=self._indices,
            source=source,
            out=out,
            scale=float(scale),
            source_stride=source.stride(0),
            out_stride=out.stride(0),
            width=width,
            source_field=read,
            out_field=written,
            add=add,
            tile_rows=TILE_FLOATS // block,
            block=block,
        )

    def _rope_table(self, frequencies: torch.Tensor, out: torch.Tensor) -> Launch:
        block = power_of_two(len(frequencies))
        tile_rows = max(1, 256 // block)
        return launch(
            rowwise.rope_table,
            divide_up(self._rows, tile_rows),
            indices=self._indices,
            frequencies=frequencies,
            out=out,
            stride=out.stride(0),
            count=len(frequencies),
            tile_rows=tile_rows,
            block=block,
        )

    def _prepare_heads(self, heads: PrepareHeads, norm: DeviceNorm) -> Launch:
        buffer, block = self._buffer(heads.buffer), power_of_two(divide_up(heads.size, 2))
        angles = self._buffer(heads.angles) if heads.angles else None
        tile_heads = TILE_FLOATS // 2 // block
        return launch(
            rowwise.prepare_heads,
            divide_up(self._rows * (heads.query_heads + heads.key_heads), tile_heads),
            indices=self._indices,
            buffer=buffer[:, heads.offset :],
            norm_weights=norm.weight,
            angles=angles,
            cache=None if heads.kv_layer is None else self._cache.layers[heads.kv_layer],
            epsilon=norm.epsilon,
            stride=buffer.stride(0),
            angle_stride=0 if angles is None else angles.stride(0),
            query_heads=heads.query_heads,
            key_heads=heads.key_heads,
            size=heads.size,
            cache_stride=self._cache.stride,
            tile_heads=tile_heads,
            block=block,
        )
