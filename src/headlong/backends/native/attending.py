"""A pass that also shows what the last layer attends to.

A program returns only one buffer, so that layer's queries come from a program of their own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headlong.backends.native import _engine
from headlong.backends.native.plan import PackedOperation, PackedProgram
from headlong.backends.native.runner import LMHead, NativeScores, PackedDecoder, segment_of
from headlong.core.batch import Floats, SequenceRows
from headlong.models import operations as op


@dataclass(slots=True)
class AttendingScores(NativeScores):
    # For each output of the first rows, the heads' mean attention to each entry of their table.
    attention: Floats


class AttendingRunner:
    def __init__(self, decoder: PackedDecoder) -> None:
        steps, hidden, cache = decoder.plan.steps, decoder.plan.hidden, decoder.cache
        cut = decoder.plan.layer_bounds()[-2]
        opening = [step for step in steps if isinstance(step.operation, op.RopeTable)]
        self._attend = next(s.operation for s in steps[cut:] if isinstance(s.operation, op.Attend))
        embedded = next(s.operation.out for s in steps if isinstance(s.operation, op.Embed))
        last = [*opening, PackedOperation(op.Load(embedded)), *steps[cut:]]
        asking = last[: next(n for n, step in enumerate(last) if step.operation is self._attend)]
        self._lower = PackedProgram(steps[:cut], embedded).program(cache)
        self._queries = PackedProgram(asking, self._attend.queries).program(cache)
        self._last = PackedProgram(last, hidden).program(cache)
        self._head = LMHead(_engine.LMHeadKernel(decoder.engine, decoder.head.projection()))
        self._cache = cache

    def run(self, batch: Sequence[SequenceRows]) -> list[AttendingScores]:
        return [self._scores(rows) for rows in batch]

    def _scores(self, rows: SequenceRows) -> AttendingScores:
        segments = [segment_of(part) for part in rows.parts]
        whole = [(*segment[:-1], len(segment[0])) for segment in segments]
        states = self._lower[0].run(whole, self._lower[1])
        hidden = self._last[0].run(segments, self._last[1], states)
        projected = self._queries[0].run(segments, self._queries[1], states)[: rows.outputs]

        attend = self._attend
        assert isinstance(attend, op.Attend)
        size = attend.out.width // attend.heads
        stored = self._cache.read(attend.kv_layer, rows.table).reshape(len(rows.table), 2, -1, size)
        keys = np.repeat(stored[:, 0], attend.heads // stored.shape[2], axis=1)
        queries = projected[:, : attend.out.width].reshape(-1, attend.heads, size)
        scores = np.einsum("qhd,khd->hqk", queries, keys) * attend.scale
        if attend.radius is not None:
            asked = np.array(rows.positions[len(rows.tokens) - rows.outputs :])
            scores[:, abs(asked[:, None] - np.arange(len(keys))) > attend.radius] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        attention = (weights / weights.sum(axis=-1, keepdims=True)).mean(axis=0)
        return AttendingScores(self._head, hidden, range(len(hidden)), attention)
