"""Stepwise decoding, with the states that it will probably reach scored ahead in one pass."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter
from typing import TypeAlias

from headlong.core.batch import Steps
from headlong.core.method import Guarantee, count_option
from headlong.diffusion.rules import CommitRule, Filling
from headlong.diffusion.state import DenoisingState, Proposal, Proposals
from headlong.kvcache.bidirectional import State
from headlong.search.context import RequestContext
from headlong.speculative.payoff import Payoff

_MAX_STATES = 32
# The chances that a step fills the mask that the last pass ranked first, second and third.
_PRIOR_CHANCES = (0.7, 0.15, 0.05)
_MAX_TRIALS = 200.0
# Passes of one size teach nothing of what another state would cost, so some get one too many.
_EXPLORE_EVERY = 16

# The chance of reaching a state, and the ranks of the proposals that make it.
_Set: TypeAlias = tuple[float, tuple[int, ...]]


@dataclass
class _RankStats:
    chances: list[float] = field(default_factory=lambda: list(_PRIOR_CHANCES))
    trials: float = 8.0
    passes: int = 0

    def learn(self, rank: int | None) -> None:
        self.trials = min(self.trials + 1, _MAX_TRIALS)
        self.chances = [c + ((at == rank) - c) / self.trials for at, c in enumerate(self.chances)]


@dataclass(frozen=True)
class SelfSpeculation(CommitRule):
    name = "ssd"
    guarantee = Guarantee.SAME_TOKENS
    summary = (
        "The default. Drafts the states that stepwise decoding is likely to reach next, and "
        "verifies them in one pass. Unlike in the paper, a state is a set of filled masks in any "
        "order."
    )
    paper = "Gao et al. (2025), Self Speculative Decoding for Diffusion Large Language Models"
    has_branches = True

    guesses: int = count_option(0, 0, 256, "The draft states in a pass; 0 chooses by cost.")

    def states(self) -> int:
        return 1 + (self.guesses or _MAX_STATES)

    def start(self, context: RequestContext) -> Filling:
        return self._fill

    def _fill(self, canvas: DenoisingState) -> Steps[None]:
        """Whole blocks are timed, since a step costs less the fewer masks are left."""
        target, services = canvas.context.target, canvas.context.services
        payoff = target.tenant_state.of(Payoff, (self.name, canvas.block_length))
        while not canvas.done:
            alone, probing = services.requests == 1, payoff.probing
            drafts = bool(self.guesses) or not (payoff.resting or (probing and alone))
            started, before = perf_counter(), canvas.steps
            yield from self._fill_block(canvas, drafts)
            seconds, steps = perf_counter() - started, canvas.steps - before
            # Other requests would have taken a part of the time.
            timed = alone and services.requests == 1 and not self.guesses
            if payoff.resting:
                payoff.rest(steps)
            elif timed and probing:
                payoff.time_plain(seconds / steps)
            elif timed:
                masks = (steps + 1) // 2
                others = max(0, canvas.rows_per_state - masks)
                plain = target.curves[canvas.cache.runner].smooth_seconds(masks, others)
                payoff.time_round(seconds, steps, plain)

    def _fill_block(self, canvas: DenoisingState, drafts: bool) -> Steps[None]:
        block, stats = canvas.block, canvas.context.target.tenant_state.of(_RankStats)
        known: dict[State, Callable[[], Proposals]] = {}
        # The proposals that the last step left, and those that the states at hand were made of.
        left: list[Proposal] = []
        drafted: list[tuple[int, int]] = []
        while not canvas.done and canvas.block == block:
            if not drafts:
                (predicted,) = yield from canvas.look(span=block)
                canvas.fill(canvas.ranked(predicted, block)[:1], predicted)
                continue
            if canvas.state in known:
                canvas.output.count_drafts(0, 1)
            else:
                states = [canvas.state, *self._draft_states(canvas, left, stats)]
                canvas.output.count_drafts(len(states) - 1, 0)
                known = dict(zip(states, (yield from canvas.look_lazily(states)), strict=True))
                drafted = [one[:2] for one in left]
            predicted = known[canvas.state]()
            best, *left = canvas.ranked(predicted)
            if len(drafted) > 1:
                stats.learn(drafted.index(best[:2]) if best[:2] in drafted else None)
                drafted = [one for one in drafted if one[0] != best.position]
            canvas.fill([best], predicted)

    def _draft_states(
        self, canvas: DenoisingState, left: Sequence[Proposal], stats: _RankStats
    ) -> list[State]:
        sets = islice(_likeliest_sets(len(left), stats.chances), self.states() - 1)
        chosen = sets if self.guesses else _worth_their_cost(sets, canvas, len(left), stats)
        return [canvas.with_filled(left[rank] for rank in ranks) for _, ranks in chosen]


def _worth_their_cost(
    sets: Iterator[_Set], canvas: DenoisingState, masks: int, stats: _RankStats
) -> Iterator[_Set]:
    costs = canvas.context.target.curves[canvas.cache.runner]
    requests = canvas.context.services.requests
    scored, others = masks * requests, max(0, canvas.rows_per_state - masks) * requests
    per_step, steps = costs.smooth_seconds(scored, others), 1.0
    stats.passes += 1
    for count, (chance, ranks) in enumerate(sets, 2):
        steps += chance
        before, per_step = per_step, costs.smooth_seconds(count * scored, count * others) / steps
        if per_step < before or stats.passes % _EXPLORE_EVERY == 0:
            yield chance, ranks
        if per_step >= before:
            return


def _likeliest_sets(count: int, chances: Sequence[float]) -> Iterator[_Set]:
    """Leaves out the set of all, which fills the block and so needs no pass."""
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
