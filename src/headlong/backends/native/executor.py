"""The C++ engine as an `Executor`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any, assert_never

import numpy as np
import numpy.typing as npt

from headlong.backends import machine
from headlong.backends.executor import CompiledProgram, DeviceTraits, Output, Step, TreeGrower
from headlong.core import _native, checks
from headlong.core.batch import Floats, SequenceRows
from headlong.core.errors import unknown_name
from headlong.core.precision import Precision
from headlong.models import operations as op

KERNELS_VARIABLE = "HEADLONG_KERNELS"
_NO_BIAS = np.zeros(0, np.float32)
_segment = attrgetter(
    "tokens", "positions", "slots", "table", "prefixes", "extras", "source", "outputs"
)


class NativeExecutor:
    traits = DeviceTraits()
    usable_memory = staticmethod(machine.usable_memory)
    available_memory = staticmethod(machine.available_memory)

    def __init__(self, threads: int | None) -> None:
        count = machine.usable_cores() if threads is None else threads
        count = checks.integer("threads", count, 1, _native.MAX_THREADS)
        # Listing the sets tries the matrix unit, which whoever names another may want to avoid.
        kernels = os.environ.get(KERNELS_VARIABLE) or _native.kernel_sets()[0]
        try:
            self._engine = _native.Engine(kernels, count)
        except (ValueError, TypeError):
            what = f"{KERNELS_VARIABLE} for this processor:"
            raise unknown_name(what, kernels, _native.kernel_sets()) from None

    def pack(
        self,
        parts: Sequence[npt.NDArray[Any]],
        gated: bool,
        precision: Precision,
        smoothing: Floats | None,
    ) -> _native.Matrix:
        return self._engine.pack(parts, gated, _native.Precision[precision], smoothing)

    def quantize(
        self, matrix: _native.Matrix, precision: Precision, smoothing: Floats
    ) -> _native.Matrix:
        return self._engine.quantize(matrix, _native.Precision[precision], smoothing)

    def kv_cache(
        self,
        layers: Sequence[op.KVShape],
        precision: Precision,
        states: Sequence[op.StateShape] = (),
    ) -> _native.KVCache:
        return _native.KVCache(self._engine, len(layers), *layers[0])

    def compile(self, steps: Sequence[Step], cache: _native.KVCache) -> CompiledProgram:
        return _Compiled(_program(steps, cache))

    def lm_head(
        self, matrix: _native.Matrix, projection: op.Projection, screened: bool = False
    ) -> _native.LMHeadKernel:
        head = _native.LMHeadKernel(self._engine, _projection(matrix, projection))
        if screened and projection.activation == "none" and not projection.gated:
            head.allow_screening(
                _norm(projection.norm) if projection.norm else None, projection.bias
            )
        return head

    def draft_loop(
        self,
        program: "_Compiled",
        head: _native.LMHeadKernel,
        shortlist: Sequence[int],
        original_head: _native.LMHeadKernel,
    ) -> TreeGrower:
        listed = np.asarray(shortlist, np.int32)
        loop = _native.DraftLoop(program.native, head, listed, original_head)

        def grow(batch: Sequence[SequenceRows]) -> None:
            asked = [(rows, rows.growth) for rows in batch if rows.growth]
            fields = [
                (_segment(r), g.slots, g.answer, g.sampler, g.processors, g.tree) for r, g in asked
            ]
            for (_, growth), rows in zip(asked, loop.grow(fields), strict=True):
                growth.rows = rows

        return grow

    def to_host(self, array: Floats) -> Floats:
        return array.copy()


@dataclass(frozen=True)
class _Compiled:
    native: _native.NativeProgram

    def __call__(self, batch: Sequence[SequenceRows], vectors: Floats | None) -> dict[str, Floats]:
        return self.native.run([*map(_segment, batch)], vectors)


def _program(steps: Sequence[Step], kv_cache: _native.KVCache) -> _native.NativeProgram:
    program = _native.NativeProgram(kv_cache)

    @cache
    def number(buffer: op.Buffer) -> int:
        return program.add_buffer(buffer.width)

    # Attention may round its operands only where the linear layers round theirs.
    rounds = any(isinstance(s.operation, op.Linear) and not s.matrix.exact for s in steps)
    for operation, matrix, attention_output in steps:
        match operation:
            case op.Embed(_, scale, out):
                program.add_embed(matrix, scale, number(out))
            case op.Load(out):
                program.add_load(number(out))
            case op.AddPositions(_, offset, out):
                program.add_positions(matrix, offset, number(out))
            case op.Normalise(norm, source, out, add, offset, groups):
                program.add_normalise(_norm(norm), number(source), number(out), offset, groups, add)
            case op.Linear(linear, source, out, add):
                program.add_linear(_projection(matrix, linear), number(source), number(out), add)
            case op.RopeTable(frequencies, out):
                program.add_rope_table(frequencies.tolist(), number(out))
            case op.Rope(buffer, heads, angles):
                program.add_rope(number(buffer), heads, number(angles))
            case op.StoreKV(buffer, offset, kv_layer):
                program.add_store(number(buffer), offset, kv_layer)
            case op.Attend(queries, out, layer, heads, scale, cross, bias, window, radius):
                bias = _NO_BIAS if bias is None else bias
                reach = 2 * radius + 1 if radius is not None else window or _native.MAX_SIZE
                attender = _native.Attender(
                    layer, heads, scale, reach, cross, bias, radius or 0, rounds
                )
                program.add_attend(attender, number(queries), number(out), attention_output)
            case op.KeepOutputs(kept):
                program.add_keep_outputs([number(buffer) for buffer in kept])
            case Output(name, buffer):
                program.add_output(name, number(buffer))
            case _:
                assert_never(operation)
    return program


def _projection(matrix: _native.Matrix, projection: op.Projection) -> _native.NativeProjection:
    norm, activation = projection.norm, _native.Activation[projection.activation]
    return _native.NativeProjection(
        matrix, _norm(norm) if norm else None, projection.bias, activation
    )


def _norm(norm: op.Norm) -> _native.NativeNorm:
    return _native.NativeNorm(
        norm.weight, _NO_BIAS if norm.bias is None else norm.bias, norm.epsilon
    )
