"""Drafters that exist only to be measured with."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from headlong.core.batch import Scores, Steps
from headlong.core.draft import NO_DRAFT, ROOT, Draft, Origin
from headlong.core.request import Request
from headlong.speculative.drafter import MOST_DRAFT_TOKENS, Drafter, Drafting, Room
from headlong.speculative.target import Target


@dataclass
class Tally:
    drafting_seconds: float = 0.0
    # By depth in the draft: how often a guess there was reached, and how often it was right.
    reached: Counter[int] = field(default_factory=Counter)
    right: Counter[int] = field(default_factory=Counter)


@dataclass(frozen=True)
class Watched(Drafter):
    """Drafts as `inner` does, and keeps a tally."""

    inner: Drafter
    tally: Tally

    @property
    def gives_distributions(self) -> bool:
        return self.inner.gives_distributions

    def prepare(self, request: Request, target: Target) -> None:
        self.inner.prepare(request, target)

    def start(self, request: Request, target: Target) -> Drafting:
        started = time.perf_counter()
        drafting = self.inner.start(request, target)
        self.tally.drafting_seconds += time.perf_counter() - started
        return _Watching(drafting, self.tally)


class _Watching(Drafting):
    def __init__(self, inner: Drafting, tally: Tally) -> None:
        self._inner, self._tally = inner, tally
        self._draft = NO_DRAFT

    def propose(self, room: Room) -> Steps[Draft]:
        started = time.perf_counter()
        proposal = self._inner.propose(room)
        self._draft = proposal if isinstance(proposal, Draft) else (yield from proposal)
        self._tally.drafting_seconds += time.perf_counter() - started
        return self._draft

    def observe(self, draft: Draft, scores: Scores) -> None:
        started = time.perf_counter()
        self._inner.observe(draft, scores)
        self._tally.drafting_seconds += time.perf_counter() - started

    def close(self) -> None:
        self._inner.close()

    def advance(self, tokens: Sequence[int]) -> None:
        node: int | None = ROOT
        for depth, token in enumerate(tokens, 1):
            if node is None or node not in self._draft.parents:
                break
            node = self._draft.child(node, token)
            self._tally.reached[depth] += 1
            self._tally.right[depth] += node is not None
        started = time.perf_counter()
        self._inner.advance(tokens)
        self._tally.drafting_seconds += time.perf_counter() - started


@dataclass(frozen=True)
class Perfect(Drafter):
    """Knows the answer. No drafter can be faster."""

    answer: Sequence[int]

    def start(self, request: Request, target: Target) -> Drafting:
        # The last token needs no row: the row before it yields it.
        return _Knowing(self.answer[:-1])


class _Knowing(Drafting):
    def __init__(self, rest: Sequence[int]) -> None:
        self._rest = rest

    def propose(self, room: Room) -> Draft:
        return Draft.chain(self._rest[:MOST_DRAFT_TOKENS], Origin.PREDICTION)

    def advance(self, tokens: Sequence[int]) -> None:
        self._rest = self._rest[len(tokens) :]
