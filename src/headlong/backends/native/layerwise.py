"""A pass that shows the hidden state after every layer.

A program returns only one buffer, so each layer is a program that loads what the last returned.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from headlong.backends.native import _engine
from headlong.backends.native.plan import PackedOperation, PackedProgram
from headlong.backends.native.runner import LMHead, NativeScores, PackedDecoder
from headlong.core.batch import Floats, SequenceRows
from headlong.models import operations as op


class LayerwiseRunner:
    def __init__(self, decoder: PackedDecoder) -> None:
        self._decoder = decoder
        self._head = LMHead(_engine.LMHeadKernel(decoder.engine, decoder.head.projection()))
        steps, bounds = decoder.plan.steps, decoder.plan.layer_bounds()
        self._embedding = steps[: bounds[0]]
        opening = [step for step in self._embedding if isinstance(step.operation, op.RopeTable)]
        opening.append(PackedOperation(op.Load(decoder.plan.hidden)))
        self._layers = [[*opening, *steps[start:end]] for start, end in pairwise(bounds)]

    def run(self, batch: Sequence[SequenceRows]) -> list[NativeScores]:
        """Every row must be an output."""
        return [self._scores(rows) for rows in batch]

    def _scores(self, rows: SequenceRows) -> NativeScores:
        states = [self._run(self._embedding, rows, rows.vectors)]
        for layer in self._layers:
            states.append(self._run(layer, rows, states[-1]))
        hidden = np.concatenate(states[1:])
        return NativeScores(self._head, hidden, range(len(hidden)))

    def _run(
        self, steps: Sequence[PackedOperation], rows: SequenceRows, vectors: Floats | None
    ) -> Floats:
        # A program that was kept would keep its buffers too, as large as the longest prompt.
        program, result = PackedProgram(steps, self._decoder.plan.hidden).program(
            self._decoder.cache
        )
        mask = rows.table, rows.prefixes, rows.extras, rows.source
        segment = rows.tokens, rows.positions, rows.slots, *mask, len(rows.tokens)
        return program.run([segment], result, vectors)
