"""One tree from a drafting model and the cheap sources, grown while it pays.

A trained drafter or the cheap sources draft for the model, which drafts for the target. The model's
best guesses form the trunk, its runners-up are leaves, and the cheap sources go on from the tip.
"""

import copy
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Self

from headlong.core.batch import Scores, Steps
from headlong.core.draft import NO_DRAFT, ROOT, Draft, Origin
from headlong.core.request import Request
from headlong.sampling.selector import TokenSelector
from headlong.speculative.draft_models.agreement import RANKS, Agreement, grade_of
from headlong.speculative.draft_models.base import DraftModel, RoundStart
from headlong.speculative.drafter import DraftContext
from headlong.speculative.nodes import DraftNode, Retriever, as_draft
from headlong.speculative.proposer_stats import ProposerStats, Work
from headlong.speculative.sizing import MIN_CHANCE, worth_their_rows
from headlong.speculative.trained.proposer import TrainedProposer

# The model stops here even if every guess is certain, and the cheap sources add no more than this.
_MAX_GUESSES = 48
# The cheap sources take a tenth of a millisecond a token. A shorter pass does not repay that.
_MIN_STAGED_SECONDS = 0.003


class TreeBuilder:
    def __init__(
        self, request: Request, model: DraftModel, agreement: Agreement, form: ProposerStats
    ) -> None:
        self.model = model
        self._agreement, self._form = agreement, form
        self._work: Work = []
        self._selector = TokenSelector(request)
        self._end_tokens = self._selector.end_tokens
        self._answer: list[int] = []
        # The model's favourites along the last trunk, until the answer shows which were right.
        self._unchecked: deque[list[tuple[int, float]]] = deque()

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked.model = self.model.fork()
        forked._answer, forked._unchecked = self._answer.copy(), self._unchecked.copy()
        return forked

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self._unchecked:
                favourites = self._unchecked.popleft()
                self._agreement.record(favourites, token)
                if token != favourites[0][0]:
                    self._unchecked.clear()
        self._answer += tokens
        self.model.advance(tokens)

    def expected_pace(
        self, context: DraftContext, foresight: TrainedProposer | None = None
    ) -> float:
        """The seconds for a token, if every draft were a chain of the best length."""
        requests, rate = context.requests, self._agreement.rate
        step, _ = self._quickest_step(context, foresight)
        best, tokens, chance = float("inf"), 1.0, 1.0
        for length in range(1, min(context.depth, _MAX_GUESSES) + 1):
            chance *= rate
            tokens += chance
            pace = (length * step + context.costs.smooth_seconds(requests * (length + 1))) / tokens
            if pace >= best:
                break
            best = pace
        return best

    def _quickest_step(
        self, context: DraftContext, foresight: TrainedProposer | None
    ) -> tuple[float, TrainedProposer | None]:
        """The seconds for a token of the model, and the trained drafter if it makes them fewer."""
        alone = self.model.costs.seconds(context.requests)
        staged = foresight.form.pace(self.model.costs, context.requests) if foresight else alone
        return (staged, foresight) if staged < alone else (alone, None)

    def grow(
        self,
        context: DraftContext,
        cheap: Retriever,
        pace: float,
        foresight: TrainedProposer | None = None,
    ) -> Steps[list[DraftNode] | None]:
        """The guesses that save more time at this pace than they cost, unless the model is idle."""
        self._unchecked.clear()
        self._work = []
        try:
            start = yield from self.model.resume(context, self._answer)
            if start is None:
                return None
            nodes = yield from self._nodes(context, start, cheap, pace, foresight)
        finally:
            self.model.pause()
        guesses = _worth_rows(nodes, context, pace)
        self._form.record(self._work, guesses)
        return guesses

    def _nodes(
        self,
        context: DraftContext,
        start: RoundStart,
        cheap: Retriever,
        pace: float,
        foresight: TrainedProposer | None,
    ) -> Steps[list[DraftNode]]:
        sequence, unread = start
        step, foresight = self._quickest_step(context, foresight)
        stage: TrainedProposer | _CheapStage | None = foresight and foresight.fork()
        if stage is None and step >= _MIN_STAGED_SECONDS:
            stage = _CheapStage(cheap.imagine())
        deepest, costs = min(context.depth, _MAX_GUESSES), self.model.costs
        nodes: list[DraftNode] = []
        trunk, tip, chance = self._answer.copy(), ROOT, 1.0
        while True:
            staged = NO_DRAFT
            if stage is not None:
                ahead = deepest - len(self._unchecked) - 1
                place = DraftContext(ahead, costs, sequence, unread[-1:], context.requests)
                staged = (yield from stage.propose(place)).within(ahead, context.vocabulary_size)
            scores = yield sequence.rows(unread, staged)
            self._work.append((costs, len(staged) + 1))
            if stage is not None:
                self._work += stage.work
                stage.observe(staged, scores)
            path: list[int] = []
            node: int | None = ROOT
            while node is not None:
                favourites = self._selector.favourites(scores, node + 1, trunk, RANKS)
                if not favourites:
                    return nodes
                self._unchecked.append(favourites)
                best, first = favourites[0][0], len(nodes)
                nodes += self._children(favourites, tip, chance)
                if best in self._end_tokens or len(self._unchecked) == deepest:
                    return nodes
                tip, chance = first, nodes[first].chance
                trunk.append(best)
                if stage is not None:
                    stage.advance([best])
                if (node := staged.child(node, best)) is not None:
                    path.append(node)
            sequence.accept(path)
            unread = trunk[-1:]
            rows = context.requests * (len(self._unchecked) + 1)
            row = context.costs.smooth_seconds(
                rows + context.requests
            ) - context.costs.smooth_seconds(rows)
            if chance * self._agreement.rate * pace < step + row:
                break
        if isinstance(stage, _CheapStage):
            _graft(nodes, stage.retriever, tip, context.depth - len(self._unchecked))
        return nodes

    def _children(
        self, favourites: list[tuple[int, float]], parent: int, chance: float
    ) -> list[DraftNode]:
        # An end token needs no row: the row before it yields it.
        chances = self._agreement.chances[grade_of(favourites)]
        return [
            DraftNode(token, parent, Origin.MODEL, probability, chance * probability)
            for (token, _), probability in zip(favourites, chances, strict=False)
            if token not in self._end_tokens
        ]


@dataclass(frozen=True)
class _CheapStage:
    retriever: Retriever
    # Its time counts in the passes of the model.
    work: Work = field(default_factory=list)

    def propose(self, context: DraftContext) -> Steps[Draft]:
        yield from ()
        return as_draft(worth_their_rows(self.retriever.guesses(context.depth), context))

    def observe(self, draft: Draft, scores: Scores) -> None:
        """Only the target's scores may teach the cheap sources."""

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self.retriever.advance(token)


def _graft(nodes: list[DraftNode], cheap: Retriever, tip: int, depth: int) -> None:
    first, chance = len(nodes), nodes[tip].chance
    for guess in islice(cheap.guesses(depth), _MAX_GUESSES):
        if chance * guess.chance < MIN_CHANCE:
            break
        parent = tip if guess.parent == ROOT else first + guess.parent
        nodes.append(guess._replace(parent=parent, chance=chance * guess.chance))


def _worth_rows(nodes: list[DraftNode], context: DraftContext, pace: float) -> list[DraftNode]:
    # No node is likelier than its parent, and the sort is stable, so parents stay ahead.
    order = sorted(range(len(nodes)), key=lambda node: -nodes[node].chance)
    best_count, best_gain, saved = 0, -context.costs.seconds(context.requests), 0.0
    for count, node in enumerate(order, 1):
        if nodes[node].chance < MIN_CHANCE:
            break
        saved += nodes[node].chance * pace
        if (gain := saved - context.costs.seconds(context.requests * (count + 1))) > best_gain:
            best_count, best_gain = count, gain
    kept = order[:best_count]
    renumbered = {ROOT: ROOT} | {node: index for index, node in enumerate(kept)}
    return [nodes[node]._replace(parent=renumbered[nodes[node].parent]) for node in kept]
