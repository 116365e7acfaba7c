"""A decoder's program that also gives the hidden states which drafters have asked for."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from headlong.backends.executor import CompiledProgram, DeviceArray, Output, Step, Walks
from headlong.backends.packing import AUX, HIDDEN, PackedProgram
from headlong.backends.runner import PackedDecoder
from headlong.core.batch import Floats, SequenceRows
from headlong.core.memo import Memo
from headlong.kvcache.aux_states import AuxStates

_MAX_PROGRAMS = 8


class AuxProgram:
    """Outputs change no bit, so requests with and without such a drafter share their passes."""

    def __init__(
        self, decoder: PackedDecoder, program: PackedProgram, steps: Sequence[Step]
    ) -> None:
        """`steps` are the program's, with its usual output."""
        self._decoder, self._program = decoder, program
        self._plain = decoder.cache.compile(steps)
        self._programs = Memo[CompiledProgram](_MAX_PROGRAMS)

    def _compile(self, program: PackedProgram) -> CompiledProgram:
        return self._decoder.cache.compile([*program.steps, Step(Output(HIDDEN, program.hidden))])

    def __call__(
        self, batch: Sequence[SequenceRows], vectors: Floats | None, walks: Walks | None = None
    ) -> Mapping[str, DeviceArray]:
        states = [cast("AuxStates | None", rows.states.get(AuxStates)) for rows in batch]
        wanted = [state.layers for state in states if state and state.layers is not None]
        if not wanted:
            return self._plain(batch, vectors, walks)
        layers = tuple(sorted({layer for some in wanted for layer in some}))
        program = self._plain
        if layers:
            program = self._programs.get(
                layers, lambda: self._compile(self._program.with_aux_outputs(layers))
            )
        outputs, to_host = program(batch, vectors, walks), self._decoder.executor.to_host
        inputs = np.split(to_host(outputs[AUX]), len(layers)) if layers else []
        first = scored = 0
        for rows, state in zip(batch, states, strict=True):
            count = len(rows.slots)
            if state and state.layers:
                parts = [inputs[layers.index(at)][first : first + count] for at in state.layers]
                state.pending.update(zip(rows.slots, np.concatenate(parts, 1), strict=True))
            elif state and state.layers is not None and rows.outputs:
                last = to_host(outputs[HIDDEN][scored : scored + rows.outputs])
                state.pending.update(zip(rows.slots[-rows.outputs :], last, strict=True))
            first, scored = first + count, scored + rows.outputs
        return outputs
