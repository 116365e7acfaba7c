"""A stack's operations with their weights packed. It holds on to nothing of the checkpoint."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import assert_never

import numpy as np

from headlong.backends.native import _engine
from headlong.checkpoint.tensors import Tensor
from headlong.models import operations as op

_NO_BIAS = np.zeros(0, np.float32)
_NO_TENSOR = Tensor("", "F32", _NO_BIAS)


@dataclass(frozen=True)
class PackedLayer:
    """A projection, whose weights are now in `matrix`."""

    matrix: _engine.Matrix
    described: op.Projection

    @staticmethod
    def of(matrix: _engine.Matrix, projection: op.Projection) -> "PackedLayer":
        return PackedLayer(matrix, replace(projection, weights=()))

    def projection(self) -> _engine.Projection:
        norm, activation = self.described.norm, _engine.Activation[self.described.activation]
        return _engine.Projection(
            self.matrix, _norm(norm) if norm else None, self.described.bias, activation
        )


@dataclass(frozen=True)
class PackedOperation:
    operation: op.Operation
    # Of a linear layer or a table.
    layer: PackedLayer | None = None

    @staticmethod
    def linear(operation: op.Linear, matrix: _engine.Matrix) -> "PackedOperation":
        layer = PackedLayer.of(matrix, operation.projection)
        return PackedOperation(replace(operation, projection=layer.described), layer)

    @staticmethod
    def lookup(operation: op.Embed | op.AddPositions, table: _engine.Matrix) -> "PackedOperation":
        return PackedOperation(
            replace(operation, table=_NO_TENSOR), PackedLayer(table, op.Projection(()))
        )


@dataclass(frozen=True)
class PackedProgram:
    steps: Sequence[PackedOperation]
    hidden: op.Buffer
    blocks: Sequence[op.Block] = ()

    def without(self, blocks: Collection[int]) -> "PackedProgram":
        """A norm that follows a block, as in BART, stays: the next block expects it."""
        gone = {place for block in blocks for place in self.blocks[block].operations}
        return PackedProgram(
            [s for place, s in enumerate(self.steps) if place not in gone], self.hidden
        )

    def layer_bounds(self) -> list[int]:
        return op.layer_bounds(self.blocks, len(self.steps))

    def first_layers(self, count: int) -> "PackedProgram":
        return PackedProgram(self.steps[: self.layer_bounds()[count]], self.hidden)

    def linear_layers(self) -> list[PackedLayer]:
        return [s.layer for s in self.steps if s.layer and isinstance(s.operation, op.Linear)]

    def program(self, key_cache: _engine.KVCache) -> tuple[_engine.Program, int]:
        """The program, and the number of the buffer in which it leaves its hidden states."""
        program = _engine.Program(key_cache)

        @cache
        def number(buffer: op.Buffer) -> int:
            return program.add_buffer(buffer.width)

        for step in self.steps:
            match operation := step.operation:
                case op.Embed(_, scale, out):
                    program.add_embed(_layer_of(step).matrix, scale, number(out))
                case op.Load(out):
                    program.add_load(number(out))
                case op.AddPositions(_, offset, out):
                    program.add_positions(_layer_of(step).matrix, offset, number(out))
                case op.Normalise(norm, source, out, add, offset, groups):
                    buffers = number(source), number(out)
                    program.add_normalise(_norm(norm), *buffers, offset, groups, add)
                case op.Linear(_, source, out, add):
                    buffers = number(source), number(out)
                    program.add_linear(_layer_of(step).projection(), *buffers, add)
                case op.RopeTable(frequencies, out):
                    program.add_rope_table(frequencies.tolist(), number(out))
                case op.Rope(buffer, heads, angles):
                    program.add_rope(number(buffer), heads, number(angles))
                case op.StoreKV(buffer, offset, kv_layer):
                    program.add_store(number(buffer), offset, kv_layer)
                case op.Attend(queries, out, kv_layer, heads, scale, cross, bias, window, radius):
                    biases = _NO_BIAS if bias is None else bias
                    reach = 2 * radius + 1 if radius is not None else window or _engine.MAX_SIZE
                    attender = _engine.Attender(
                        kv_layer, heads, scale, reach, cross, biases, radius or 0
                    )
                    program.add_attend(attender, number(queries), number(out))
                case op.KeepOutputs(kept):
                    program.add_keep_outputs([number(buffer) for buffer in kept])
                case _:
                    assert_never(operation)
        return program, number(self.hidden)


def _layer_of(step: PackedOperation) -> PackedLayer:
    assert step.layer is not None
    return step.layer


def _norm(norm: op.Norm) -> _engine.Norm:
    return _engine.Norm(norm.weight, _NO_BIAS if norm.bias is None else norm.bias, norm.epsilon)
