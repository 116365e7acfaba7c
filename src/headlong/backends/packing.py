"""Programs whose weights an executor has packed. They keep nothing of the checkpoint alive."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np
import numpy.typing as npt

from headlong.backends.executor import Executor, Output, PackedMatrix, Step
from headlong.backends.smoothing import SAMPLE_ROWS, smoothing_factors
from headlong.checkpoint.block_formats import block_format
from headlong.checkpoint.tensors import Stored, Tensor, widen
from headlong.core import _native
from headlong.core.precision import Precision
from headlong.models import operations as op

# The names of outputs: the hidden states that the LM head reads, and attention weights.
HIDDEN, ATTENTION = "hidden", "attention"
# And those for drafters: the inputs of some layers, and what a step gives the next.
AUX, FEEDBACK = "aux", "feedback"
_NO_TENSOR = Tensor("", "F32", np.zeros(0, np.float32))
# With the scales of the groups.
BITS_PER_WEIGHT = {"bfloat16": 16.0, "int8": 8.5, "int4": 4.5}


class PackedLayer(NamedTuple):
    matrix: PackedMatrix
    # Without its weights.
    projection: op.Projection


@dataclass(frozen=True)
class PackedProgram:
    steps: Sequence[Step]
    hidden: op.Buffer
    blocks: Sequence[op.Block] = ()

    @property
    def embedding(self) -> tuple[PackedMatrix, op.Embed]:
        return next((s.matrix, s.operation) for s in self.steps if type(s.operation) is op.Embed)

    def linear_layers(self) -> list[PackedLayer]:
        return [
            PackedLayer(matrix, operation.projection)
            for operation, matrix, _ in self.steps
            if isinstance(operation, op.Linear)
        ]

    def with_linear_layers(self, matrices: Sequence[PackedMatrix]) -> Self:
        steps = list(self.steps)
        linear = [at for at, step in enumerate(steps) if isinstance(step.operation, op.Linear)]
        for at, matrix in zip(linear, matrices, strict=True):
            steps[at] = steps[at]._replace(matrix=matrix)
        return replace(self, steps=steps)

    def without(self, blocks: Collection[int]) -> "PackedProgram":
        """A norm that follows a block, as in BART, stays: the next block expects it."""
        gone = {at for block in blocks for at in self.blocks[block].operations}
        return PackedProgram([s for at, s in enumerate(self.steps) if at not in gone], self.hidden)

    def first_layers(self, count: int) -> "PackedProgram":
        return PackedProgram(self.steps[: self._layer_bounds()[count]], self.hidden)

    def with_every_layer_output(self) -> "PackedProgram":
        """The earlier layers' hidden states come before the last one's, in the same output."""
        steps, snapshot = list(self.steps), Step(Output(HIDDEN, self.embedding[1].out))
        for end in reversed(self._layer_bounds()[1:-1]):
            steps.insert(end, snapshot)
        return PackedProgram(steps, self.hidden)

    def with_aux_outputs(self, layers: Sequence[int]) -> "PackedProgram":
        """The inputs of these layers, which must be in order, for every row."""
        bounds, buffer = self._layer_bounds(), self.embedding[1].out
        steps: list[Step] = []
        for at, step in enumerate([*self.steps, None]):
            steps += [Step(Output(AUX, buffer, True)) for one in layers if bounds[one] == at]
            if step and not (at < bounds[layers[-1]] and type(step.operation) is op.KeepOutputs):
                steps.append(step)
        return PackedProgram(steps, self.hidden)

    def with_attention_output(self) -> Self:
        """Of the last layer's self-attention."""
        steps, last_layer = list(self.steps), range(*self._layer_bounds()[-2:])
        at = next(at for at in last_layer if isinstance(steps[at].operation, op.Attend))
        steps[at] = steps[at]._replace(attention_output=ATTENTION)
        return replace(self, steps=steps)

    def _layer_bounds(self) -> list[int]:
        return op.layer_bounds(self.blocks, len(self.steps))


def narrowest(parts: Sequence[npt.NDArray[Any]]) -> Sequence[npt.NDArray[Any]]:
    """Float32 weights in 16 bits, if that loses no bit of any.

    Models that were trained in 16 bits, such as the original T5 and BART, are often saved in 32.
    """
    if any(part.dtype != np.float32 for part in parts):
        return parts
    halves = [np.empty(part.shape, np.uint16) for part in parts]
    for convert, kind in (_native.to_bfloat16, np.uint16), (_native.to_float16, np.float16):
        # The first row alone rules out most.
        pairs = zip(parts, halves, strict=True)
        if all(convert(part[:1], half[:1]) and convert(part, half) for part, half in pairs):
            return [half.view(kind) for half in halves]
    return parts


class Packer:
    """Packs each weight once. The tensors that `shared` names are packed already."""

    def __init__(
        self, executor: Executor, precision: Precision, shared: Mapping[str, PackedMatrix]
    ) -> None:
        self._executor, self._precision, self._shared = executor, precision, shared
        self._packed: dict[tuple[tuple[Tensor, ...], bool], PackedMatrix] = {}
        self._tables: dict[Tensor, PackedMatrix] = {}

    @staticmethod
    def planned_bytes(architecture: op.Architecture, precision: Precision) -> int:
        """About what `packed_bytes` will be for a whole model. No weight is read.

        Float32 weights count in full, although they are held in 16 bits if that loses nothing.
        """
        planner = PlanningPacker(cast("Executor", None), precision, {})
        planner.head(architecture.head)
        for program in filter(None, (architecture.decoder, architecture.encoder)):
            planner.program(program)
        return planner.packed_bytes()

    def packed_bytes(self) -> int:
        return sum(matrix.bytes for matrix in {*self._packed.values(), *self._tables.values()})

    def head(self, projection: op.Projection) -> PackedLayer:
        """In four bits, the head alone would add as much error as all the other layers."""
        return self._layer(projection, "int8" if self._precision == "int4" else self._precision)

    def program(self, program: op.Program) -> PackedProgram:
        return PackedProgram([*map(self._step, program.operations)], program.hidden, program.blocks)

    def _step(self, operation: op.Operation) -> Step:
        if isinstance(operation, op.Linear):
            layer = operation.projection
            layer = _of_one_format(layer) if operation.routing else layer
            matrix, projection = self._layer(layer, self._precision)
            return Step(replace(operation, projection=projection), matrix)
        if isinstance(operation, op.Embed | op.AddPositions):
            return Step(replace(operation, table=_NO_TENSOR), self._table(operation.table))
        return Step(operation)

    def _layer(self, projection: op.Projection, precision: Precision) -> PackedLayer:
        key = projection.weights, projection.gated
        precision = precision if projection.quantizable else "full"
        matrix = self._shared.get(projection.weights[0].name, self._packed.get(key))
        if matrix is None:
            matrix = self._packed[key] = self._pack(projection, precision)
        return PackedLayer(matrix, replace(projection, weights=()))

    def _table(self, tensor: Tensor) -> PackedMatrix:
        """Embeddings are never quantized. A tied head's matrix serves if it is not either."""
        if tensor.name in self._shared:
            return self._shared[tensor.name]
        if tensor not in self._tables:
            tied = self._packed.get(((tensor,), False))
            if tied is None or not tied.exact:
                tied = self._pack(op.Projection((tensor,)), "full")
            self._tables[tensor] = tied
        return self._tables[tensor]

    def _pack(self, layer: op.Projection, precision: Precision) -> PackedMatrix:
        parts = [np.ascontiguousarray(tensor.stored) for tensor in layer.weights]
        factors = None
        # Blocks stay as they are: quantizing them again would add a second error to the first.
        if precision in ("int8", "int4") and not any(map(block_format, parts)):
            samples = [widen(part[:: max(1, len(part) // SAMPLE_ROWS)]) for part in parts]
            factors = smoothing_factors(samples, layer.norm.weight if layer.norm else None)
        elif precision == "full":
            parts = list(narrowest(parts))
        matrix = self._executor.pack(_with_floats_alike(parts), layer.gated, precision, factors)
        for tensor in layer.weights:
            tensor.release()
        return matrix


def _of_one_format(projection: op.Projection) -> op.Projection:
    """Experts whose gates and values differ in format are widened, which keeps their values."""
    if len({tensor.dtype for tensor in projection.weights}) == 1:
        return projection
    widened = [tensor.derived(tensor.shape, widen, "F32") for tensor in projection.weights]
    return replace(projection, weights=tuple(widened))


def _with_floats_alike(parts: Sequence[Stored]) -> Sequence[Stored]:
    if len({part.dtype for part in parts if not block_format(part)}) <= 1:
        return parts
    return [part if block_format(part) else widen(part) for part in parts]


@dataclass(eq=False)
class _PlannedMatrix:
    rows: int
    inputs: int
    bytes: int
    exact: bool
    free_rows: int = 0


class PlanningPacker(Packer):
    """Shares matrices as a `Packer` does, but only counts their bytes."""

    def _pack(self, layer: op.Projection, precision: Precision) -> PackedMatrix:
        types = {tensor.dtype for tensor in layer.weights}
        floats = {dtype for dtype in types if not block_format(dtype)}
        exact = precision == "full" or floats != types
        float_bits = 32 if "F32" in floats or len(floats) > 1 else 16
        bits = 0.0
        for tensor in layer.weights:
            if blocks := block_format(tensor.dtype):
                each = 8 * blocks.bytes / blocks.weights
            else:
                each = float_bits if exact else BITS_PER_WEIGHT[precision]
            bits += each * math.prod(tensor.shape)
        rows, inputs = sum(one.shape[0] for one in layer.weights), layer.weights[0].shape[1]
        exact = exact or (precision == "bfloat16" and self._widens_bfloat16)
        return cast("PackedMatrix", _PlannedMatrix(rows, inputs, math.ceil(bits / 8), exact))

    @cached_property
    def _widens_bfloat16(self) -> bool:
        """Some kernel sets compute it in float32. A planner of bytes alone has no executor."""
        sample = np.ones((64, 64), np.float32)
        return bool(self._executor) and self._executor.pack([sample], False, "bfloat16", None).exact
