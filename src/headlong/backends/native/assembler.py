"""Turns an architecture's description into plans, packing each weight once."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from headlong.backends.native import _engine
from headlong.backends.native.plan import PackedLayer, PackedOperation, PackedProgram
from headlong.backends.native.smoothing import SAMPLE_ROWS, smoothing_factors
from headlong.checkpoint.tensors import Tensor, widen
from headlong.core.precision import Precision
from headlong.models import operations as op


def narrowest(stored: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Float32 weights as bfloat16, if that loses no bit.

    Models that were trained in bfloat16, such as the original T5, are often saved in float32.
    Half the bytes give the same result in half the time.
    """
    if stored.dtype != np.float32:
        return stored
    halves = stored.view(np.uint16)
    if halves[0, ::2].any() or halves[:, ::2].any():
        return stored
    return np.ascontiguousarray(halves[:, 1::2])


class Assembler:
    def __init__(
        self,
        engine: _engine.Engine,
        precision: Precision,
        shared: Mapping[str, _engine.Matrix] | None = None,
    ) -> None:
        """Tensors that `shared` names are packed already."""
        self._engine = engine
        self._shared = shared or {}
        self._precision = precision
        self._packed: dict[tuple[tuple[Tensor, ...], bool], _engine.Matrix] = {}
        self._tables: dict[Tensor, _engine.Matrix] = {}

    def packed_bytes(self) -> int:
        return sum(matrix.bytes for matrix in {*self._packed.values(), *self._tables.values()})

    def matrix(self, layer: op.Projection, precision: Precision | None = None) -> _engine.Matrix:
        if shared := self._shared.get(layer.weights[0].name):
            return shared
        key = layer.weights, layer.gated
        if key not in self._packed:
            self._packed[key] = self._pack(layer, precision or self._precision)
        return self._packed[key]

    def table(self, tensor: Tensor) -> _engine.Matrix:
        """Rows are looked up only in floats. A tied head's matrix serves if it holds those."""
        if shared := self._shared.get(tensor.name):
            return shared
        if tensor not in self._tables:
            tied = self._packed.get(((tensor,), False))
            if tied is None or not tied.exact:
                tied = self._pack(op.Projection((tensor,)), "full")
            self._tables[tensor] = tied
        return self._tables[tensor]

    def head(self, layer: op.Projection) -> PackedLayer:
        """In four bits, the head alone would add as much error as all the other layers."""
        precision: Precision = "int8" if self._precision == "int4" else self._precision
        return PackedLayer.of(self.matrix(layer, precision), layer)

    def _pack(self, layer: op.Projection, precision: Precision) -> _engine.Matrix:
        parts = [np.ascontiguousarray(tensor.stored) for tensor in layer.weights]
        factors = None
        if precision in ("int8", "int4"):
            samples = [widen(part[:: max(1, len(part) // SAMPLE_ROWS)]) for part in parts]
            factors = smoothing_factors(samples, layer.norm.weight if layer.norm else None)
        elif precision == "full":
            parts = [narrowest(part) for part in parts]
        if len({part.dtype for part in parts}) > 1:
            parts = [widen(part) for part in parts]
        matrix = self._engine.pack(parts, layer.gated, _engine.Precision[precision], factors)
        for tensor in layer.weights:
            tensor.release()
        return matrix

    def plan(self, description: op.Program) -> PackedProgram:
        steps = []
        for operation in description.operations:
            if isinstance(operation, op.Linear):
                steps.append(PackedOperation.linear(operation, self.matrix(operation.projection)))
            elif isinstance(operation, op.Embed | op.AddPositions):
                steps.append(PackedOperation.lookup(operation, self.table(operation.table)))
            else:
                steps.append(PackedOperation(operation))
        return PackedProgram(steps, description.hidden, description.blocks)
