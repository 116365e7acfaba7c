"""Drafters for benchmarks: one that instruments another, and one that knows the answer."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from headlong.core.batch import Scores, Steps
from headlong.core.draft import NO_DRAFT, ROOT, Draft, Origin
from headlong.core.request import Request
from headlong.kvcache.sequence import CachedSequence
from headlong.speculative.drafter import MAX_DRAFT_TOKENS, DraftContext, DrafterState, DraftMethod
from headlong.speculative.target import Target


@dataclass
class DraftCounts:
    drafting_seconds: float = 0.0
    # By depth in the draft: how often a draft token there was reached, and accepted.
    reached: Counter[int] = field(default_factory=Counter)
    accepted: Counter[int] = field(default_factory=Counter)


@dataclass(frozen=True)
class Watched(DraftMethod):
    """Drafts as `inner` does, and counts its time and its accepted tokens."""

    inner: DraftMethod
    counts: DraftCounts

    @property
    def gives_distributions(self) -> bool:
        return self.inner.gives_distributions

    def prepare(self, request: Request, target: Target) -> None:
        self.inner.prepare(request, target)

    def start(self, request: Request, target: Target) -> DrafterState:
        started = time.perf_counter()
        state = self.inner.start(request, target)
        self.counts.drafting_seconds += time.perf_counter() - started
        return _WatchedState(state, self.counts)


class _WatchedState(DrafterState):
    def __init__(self, inner: DrafterState, counts: DraftCounts) -> None:
        self._inner, self._counts = inner, counts
        self._draft = NO_DRAFT

    def attach(self, sequence: CachedSequence) -> None:
        self._inner.attach(sequence)

    def propose(self, context: DraftContext) -> Steps[Draft]:
        started = time.perf_counter()
        proposal = self._inner.propose(context)
        self._draft = proposal if isinstance(proposal, Draft) else (yield from proposal)
        self._counts.drafting_seconds += time.perf_counter() - started
        return self._draft

    def observe(self, draft: Draft, scores: Scores) -> None:
        started = time.perf_counter()
        self._inner.observe(draft, scores)
        self._counts.drafting_seconds += time.perf_counter() - started

    def close(self) -> None:
        self._inner.close()

    def advance(self, tokens: Sequence[int]) -> None:
        node: int | None = ROOT
        for depth, token in enumerate(tokens, 1):
            if node is None or node not in self._draft.parents:
                break
            node = self._draft.child(node, token)
            self._counts.reached[depth] += 1
            self._counts.accepted[depth] += node is not None
        started = time.perf_counter()
        self._inner.advance(tokens)
        self._counts.drafting_seconds += time.perf_counter() - started


@dataclass(frozen=True)
class Perfect(DraftMethod):
    """Knows the answer. No drafter can be faster."""

    answer: Sequence[int]

    def start(self, request: Request, target: Target) -> DrafterState:
        # The last token needs no row: the row before it yields it.
        return _PerfectState(self.answer[:-1])


class _PerfectState(DrafterState):
    def __init__(self, rest: Sequence[int]) -> None:
        self._rest = rest

    def propose(self, context: DraftContext) -> Draft:
        return Draft.chain(self._rest[:MAX_DRAFT_TOKENS], Origin.PREDICTION)

    def advance(self, tokens: Sequence[int]) -> None:
        self._rest = self._rest[len(tokens) :]
