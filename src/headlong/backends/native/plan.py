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
class Layer:
    """A projection, whose weights are now in `matrix`."""

    matrix: _engine.Matrix
    described: op.Projection

    @staticmethod
    def of(matrix: _engine.Matrix, projection: op.Projection) -> "Layer":
        return Layer(matrix, replace(projection, weights=()))

    def projection(self) -> _engine.Projection:
        norm, activation = self.described.norm, _engine.Activation[self.described.activation]
        return _engine.Projection(
            self.matrix, _norm(norm) if norm else None, self.described.bias, activation
        )


@dataclass(frozen=True)
class Step:
    operation: op.Operation
    # Of a linear layer or a table.
    layer: Layer | None = None

    @staticmethod
    def linear(operation: op.Linear, matrix: _engine.Matrix) -> "Step":
        layer = Layer.of(matrix, operation.projection)
        return Step(replace(operation, projection=layer.described), layer)

    @staticmethod
    def lookup(operation: op.Embed | op.AddPositions, table: _engine.Matrix) -> "Step":
        return Step(replace(operation, table=_NO_TENSOR), Layer(table, op.Projection(())))


@dataclass(frozen=True)
class Plan:
    steps: Sequence[Step]
    hidden: op.Buffer
    blocks: Sequence[op.Block] = ()

    def without(self, blocks: Collection[int]) -> "Plan":
        """A norm that follows a block, as in BART, stays: the next block expects it."""
        gone = {place for block in blocks for place in self.blocks[block].operations}
        return Plan([s for place, s in enumerate(self.steps) if place not in gone], self.hidden)

    def layer_bounds(self) -> list[int]:
        return op.layer_bounds(self.blocks, len(self.steps))

    def first_layers(self, count: int) -> "Plan":
        return Plan(self.steps[: self.layer_bounds()[count]], self.hidden)

    def linear_layers(self) -> list[Layer]:
        return [s.layer for s in self.steps if s.layer and isinstance(s.operation, op.Linear)]

    def program(self, key_cache: _engine.Cache) -> tuple[_engine.Program, int]:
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
                case op.Angles(frequencies, out):
                    program.add_angles(frequencies.tolist(), number(out))
                case op.Rotate(buffer, heads, angles):
                    program.add_rotate(number(buffer), heads, number(angles))
                case op.Store(buffer, offset, plane):
                    program.add_store(number(buffer), offset, plane)
                case op.Attend(queries, out, plane, heads, scale, cross, bias, window, radius):
                    biases = _NO_BIAS if bias is None else bias
                    reach = 2 * radius + 1 if radius is not None else window or _engine.LARGEST
                    attender = _engine.Attender(
                        plane, heads, scale, reach, cross, biases, radius or 0
                    )
                    program.add_attend(attender, number(queries), number(out))
                case op.KeepOutputs(kept):
                    program.add_keep_outputs([number(buffer) for buffer in kept])
                case _:
                    assert_never(operation)
        return program, number(self.hidden)


def _layer_of(step: Step) -> Layer:
    assert step.layer is not None
    return step.layer


def _norm(norm: op.Norm) -> _engine.Norm:
    return _engine.Norm(norm.weight, _NO_BIAS if norm.bias is None else norm.bias, norm.epsilon)
