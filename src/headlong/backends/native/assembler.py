"""Turns an architecture's description into the engine's programs, packing each weight once."""

from functools import cache
from typing import Any, assert_never

import numpy as np
import numpy.typing as npt

from headlong.backends.native import _engine
from headlong.checkpoint.tensors import Tensor, widen
from headlong.models import operations as op

_NO_BIAS = np.zeros(0, np.float32)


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


def _norm(norm: op.Norm) -> _engine.Norm:
    return _engine.Norm(norm.weight, _NO_BIAS if norm.bias is None else norm.bias, norm.epsilon)


class Assembler:
    def __init__(self, engine: _engine.Engine, key_cache: _engine.Cache) -> None:
        self._engine = engine
        self._key_cache = key_cache
        self._packed: dict[tuple[tuple[Tensor, ...], bool], _engine.Matrix] = {}

    def packed_bytes(self) -> int:
        return sum(matrix.bytes for matrix in self._packed.values())

    def matrix(self, tensors: tuple[Tensor, ...], gated: bool = False) -> _engine.Matrix:
        if (tensors, gated) not in self._packed:
            parts = [narrowest(np.ascontiguousarray(tensor.stored)) for tensor in tensors]
            if len({part.dtype for part in parts}) > 1:
                parts = [widen(part) for part in parts]
            self._packed[tensors, gated] = self._engine.pack(parts, gated)
            for tensor in tensors:
                tensor.release()
        return self._packed[tensors, gated]

    def projection(self, layer: op.Projection) -> _engine.Projection:
        return _engine.Projection(
            self.matrix(layer.weights, layer.gated),
            _norm(layer.norm) if layer.norm else None,
            layer.bias,
            _engine.Activation[layer.activation],
        )

    def program(self, description: op.Program) -> tuple[_engine.Program, int]:
        """The program, and the number of the buffer in which it leaves its hidden states."""
        program = _engine.Program(self._key_cache)

        @cache
        def number(buffer: op.Buffer) -> int:
            return program.add_buffer(buffer.width)

        for operation in description.operations:
            match operation:
                case op.Embed(table, scale, out):
                    program.add_embed(self.matrix((table,)), scale, number(out))
                case op.AddPositions(table, offset, out):
                    program.add_positions(self.matrix((table,)), offset, number(out))
                case op.Normalise(norm, source, out, add, offset, groups):
                    buffers = number(source), number(out)
                    program.add_normalise(_norm(norm), *buffers, offset, groups, add)
                case op.Linear(layer, source, out, add):
                    program.add_linear(self.projection(layer), number(source), number(out), add)
                case op.Angles(frequencies, out):
                    program.add_angles(frequencies.tolist(), number(out))
                case op.Rotate(buffer, heads, angles):
                    program.add_rotate(number(buffer), heads, number(angles))
                case op.Store(buffer, offset, plane):
                    program.add_store(number(buffer), offset, plane)
                case op.Attend(queries, out, plane, heads, scale, cross, bias, window):
                    biases = _NO_BIAS if bias is None else bias
                    reach = window or _engine.LARGEST
                    attender = _engine.Attender(plane, heads, scale, reach, cross, biases)
                    program.add_attend(attender, number(queries), number(out))
                case op.KeepOutputs(kept):
                    program.add_keep_outputs([number(buffer) for buffer in kept])
                case _:
                    assert_never(operation)
        return program, number(description.hidden)
