"""Speculation for a caller that chooses the tokens itself, one at a time."""

from collections.abc import Sequence
from contextlib import suppress

from headlong.core.batch import Scores, Steps
from headlong.core.draft import NO_DRAFT, ROOT
from headlong.core.errors import NotFiniteError
from headlong.core.request import Request
from headlong.core.result import Stats
from headlong.engine.scheduler import Scheduler
from headlong.engine.speculate import next_draft, prefill
from headlong.speculative.drafter import DraftMethod


class StepwiseDecoder:
    """Has the scores for the next token for as long as the caller's choices follow its draft."""

    def __init__(self, scheduler: Scheduler, request: Request, drafter: DraftMethod) -> None:
        self._scheduler = scheduler
        self._request = request
        self._drafting = drafter.start(request, scheduler.target)
        self._sequence = scheduler.new_sequence()
        self._tokens: list[int] = []
        self._draft = NO_DRAFT
        self._path: list[int] = []

    def fill(self) -> Steps[tuple[Scores, int]]:
        """One pass. Returns its scores and how many rows they have; row 0 is for the next token."""
        scheduler, sequence = self._scheduler, self._sequence
        certain: Sequence[int] = self._tokens[-1:]
        if certain:
            sequence.accept(self._path)
        else:
            certain = yield from prefill(scheduler, self._request, sequence, Stats())
        depth = self._request.max_new_tokens - len(self._tokens) - 1
        self._draft = yield from next_draft(scheduler, self._drafting, depth, sequence, certain)
        self._path = []
        scores = yield sequence.rows(certain, self._draft)
        with suppress(NotFiniteError):
            self._drafting.observe(self._draft, scores)
        return scores, len(self._draft) + 1

    def advance(self, token: int) -> int | None:
        """Returns the row that is for the token after this one, or None if that takes a pass."""
        self._tokens.append(token)
        with suppress(NotFiniteError):
            self._drafting.advance([token])
        node = self._draft.child(self._path[-1] if self._path else ROOT, token)
        if node is None:
            return None
        self._path.append(node)
        return node + 1

    def close(self) -> None:
        self._drafting.close()
        self._sequence.close()
