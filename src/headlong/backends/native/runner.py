"""Passes through the engine, and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headlong.backends.native import _engine
from headlong.backends.native.plan import PackedLayer, PackedProgram
from headlong.core.batch import Floats, Scores, SequenceRows
from headlong.core.errors import NotFiniteError

# Logits are computed when first asked for, this many rows at a time. That bounds their memory,
# and the rows far behind a draft's first mistake never get any.
_BLOCK_ROWS = 84


class LMHead:
    """The language-model head, with the logits of the block of rows that it last projected."""

    def __init__(self, native: _engine.LMHeadKernel) -> None:
        self.native = native
        self.best: list[int] = []
        self._hidden: Floats | None = None
        self._first = 0

    def project(self, hidden: Floats, row: int) -> int:
        """Returns the row's number in the block."""
        if hidden is not self._hidden or not 0 <= row - self._first < len(self.best):
            self._hidden = None
            self.best = self.native.project(hidden[row : row + _BLOCK_ROWS])
            self._hidden, self._first = hidden, row
        if self.best[row - self._first] < 0:
            raise NotFiniteError(
                "The model's logits are not finite numbers. Its weights are probably damaged: "
                "download the checkpoint again."
            )
        return row - self._first


@dataclass(slots=True)
class NativeScores:
    head: LMHead
    hidden: Floats
    rows: range

    def best(self, row: int) -> int:
        place = self._place(row)
        return self.head.best[place]

    def top(self, row: int, count: int) -> list[tuple[int, float]]:
        return self.head.native.top(self._place(row), count)

    def logits(self, row: int) -> Floats:
        return self.head.native.logits(self._place(row))

    def log_sum_exp(self, row: int) -> float:
        return self.head.native.log_sum_exp(self._place(row))

    def state(self, row: int) -> Floats:
        """What the head reads."""
        state: Floats = self.hidden[self.rows[row]]
        return state

    def _place(self, row: int) -> int:
        return self.head.project(self.hidden, self.rows[row])


def segment_of(r: SequenceRows) -> "_engine._Segment":
    return r.tokens, r.positions, r.slots, r.table, r.prefixes, r.extras, r.source, r.outputs


class NativeRunner:
    def __init__(
        self,
        program: _engine.Program,
        hidden_buffer: int,
        head: LMHead,
        matrices: Sequence[_engine.Matrix] = (),
    ) -> None:
        self.program = program
        self.head = head
        # Those that a pass reads, with the head's last.
        self.matrices = matrices
        self.pass_bytes = sum(matrix.bytes for matrix in matrices)
        self.row_products = sum(matrix.rows * matrix.inputs for matrix in matrices)
        self._hidden_buffer = hidden_buffer

    def run(self, batch: Sequence[SequenceRows]) -> Sequence[Scores]:
        return self.score(batch, self.head)

    def score(self, batch: Sequence[SequenceRows], head: LMHead) -> list[NativeScores]:
        segments = [segment_of(part) for rows in batch for part in rows.parts]
        given = [rows.vectors for rows in batch if rows.vectors is not None]
        vectors = np.concatenate(given) if given else None
        hidden = self.program.run(segments, self._hidden_buffer, vectors)
        scores = []
        first = 0
        for rows in batch:
            outputs = sum(part.outputs for part in rows.parts) if rows.siblings else rows.outputs
            scores.append(NativeScores(head, hidden, range(first, first + outputs)))
            first += outputs
        return scores


@dataclass(frozen=True)
class PackedDecoder:
    """All that a variant of the decoder is made from."""

    engine: _engine.Engine
    cache: _engine.KVCache
    plan: PackedProgram
    head: PackedLayer

    def runner(self) -> NativeRunner:
        head = LMHead(_engine.LMHeadKernel(self.engine, self.head.projection()))
        matrices = [layer.matrix for layer in (*self.plan.linear_layers(), self.head)]
        return NativeRunner(*self.plan.program(self.cache), head, matrices)
