"""Stepwise decoding, with the states that it will probably reach scored ahead in one pass."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeAlias

from headlong.core.batch import Steps
from headlong.core.method import Guarantee, count_option
from headlong.diffusion.rules import CommitRule, Filling, Proposal, Reading
from headlong.diffusion.state import DenoisingState
from headlong.kvcache.bidirectional import State
from headlong.search.context import RequestContext

_MAX_STATES = 32
# The chances that a step fills the mask that the last pass ranked first, second and third.
_USUAL_CHANCES = (0.7, 0.15, 0.05)
_MEMORY = 200.0
# Passes of one size teach nothing of what another state would cost, so some get one too many.
_PASSES_A_TRIAL = 16

# The chance of reaching a state, and the ranks of the guesses that make it.
_Set: TypeAlias = tuple[float, tuple[int, ...]]


@dataclass
class _Habits:
    chances: list[float] = field(default_factory=lambda: list(_USUAL_CHANCES))
    trials: float = 8.0
    passes: int = 0

    def learn(self, rank: int | None) -> None:
        self.trials = min(self.trials + 1, _MEMORY)
        self.chances = [c + ((at == rank) - c) / self.trials for at, c in enumerate(self.chances)]


@dataclass(frozen=True)
class SelfSpeculation(CommitRule):
    name = "ssd"
    guarantee = Guarantee.SAME_TOKENS
    summary = (
        "The default. Takes the next surest proposals as guesses, scores the states that they "
        "lead to in one pass, and steps through those that stepwise decoding reaches. Our choice: "
        "the states are the likeliest sets of guesses, in whatever order they come."
    )
    paper = "Gao et al. (2025), Self Speculative Decoding for Diffusion Large Language Models"
    has_branches = True

    guesses: int = count_option(0, 0, 256, "The extra states in a pass; 0 is as many as pay.")

    def states(self) -> int:
        return 1 + (self.guesses or _MAX_STATES)

    def start(self, context: RequestContext) -> Filling:
        return self._fill

    def _fill(self, denoising: DenoisingState) -> Steps[None]:
        habits = denoising.context.target.tenant_state.of(_Habits)
        known: dict[State, Callable[[], Reading]] = {}
        # The proposals that the last step left, and those that the states at hand were made of.
        left: list[Proposal] = []
        guessed: list[tuple[int, int]] = []
        while not denoising.done:
            block = denoising.block
            if denoising.state in known:
                denoising.witness.note_guesses(0, 1)
            else:
                states = [denoising.state, *self._ahead(denoising, left, habits)]
                denoising.witness.note_guesses(len(states) - 1, 0)
                known = dict(zip(states, (yield from denoising.glance(states)), strict=True))
                guessed = [one[:2] for one in left]
            reading = known[denoising.state]()
            best, *left = denoising.ranked(reading)
            if len(guessed) > 1:
                habits.learn(guessed.index(best[:2]) if best[:2] in guessed else None)
                guessed = [one for one in guessed if one[0] != best.position]
            denoising.fill([best], reading)
            if denoising.done or denoising.block != block:
                known, left = {}, []

    def _ahead(
        self, denoising: DenoisingState, left: Sequence[Proposal], habits: _Habits
    ) -> list[State]:
        sets = islice(_likeliest_sets(len(left), habits.chances), self.states() - 1)
        chosen = sets if self.guesses else _those_that_pay(sets, denoising, len(left), habits)
        return [denoising.plus(left[rank] for rank in ranks) for _, ranks in chosen]


def _those_that_pay(
    sets: Iterator[_Set], denoising: DenoisingState, masks: int, habits: _Habits
) -> Iterator[_Set]:
    costs, requests = (
        denoising.context.target.curves[denoising.cache.runner],
        denoising.context.services.requests,
    )
    scored, others = masks * requests, max(0, denoising.rows_a_state - masks) * requests
    pace, steps = costs.smooth_seconds(scored, others), 1.0
    habits.passes += 1
    for count, (chance, ranks) in enumerate(sets, 2):
        steps += chance
        before, pace = pace, costs.smooth_seconds(count * scored, count * others) / steps
        if pace < before or habits.passes % _PASSES_A_TRIAL == 0:
            yield chance, ranks
        if pace >= before:
            return


def _likeliest_sets(count: int, chances: Sequence[float]) -> Iterator[_Set]:
    """The set of all needs no pass."""
    reached = {tuple[int, ...](): 1.0}
    queue, taken = [(-1.0, tuple[int, ...]())], set()
    while queue:
        _, ranks = heapq.heappop(queue)
        if ranks in taken:
            continue
        taken.add(ranks)
        if ranks:
            yield reached[ranks], ranks
        rest = [rank for rank in range(count) if rank not in ranks]
        for rank, chance in zip(rest if len(rest) > 1 else (), chances, strict=False):
            more = tuple(sorted([*ranks, rank]))
            reached[more] = reached.get(more, 0.0) + reached[ranks] * chance
            heapq.heappush(queue, (-reached[more], more))
