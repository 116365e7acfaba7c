"""A draft model as a proposer of `auto`: it grows a tree for as long as that pays.

The model's best tokens form the trunk, and its runners-up are leaves. An earlier proposer may
draft for the model in turn, and go on from the trunk's tip.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TypeAlias

from headlong.core.batch import Steps
from headlong.core.draft import NO_DRAFT, ROOT, Draft, Origin
from headlong.core.request import Request
from headlong.sampling.selector import TokenSelector
from headlong.speculative.acceptance import AcceptanceModel
from headlong.speculative.draft_models.base import DraftModel, RoundStart
from headlong.speculative.draft_models.selection import auto_model, open_model
from headlong.speculative.drafter import DraftContext
from headlong.speculative.nodes import DraftNode, as_draft, by_chance
from headlong.speculative.proposer import Estimate, Proposer, Verification
from headlong.speculative.proposer_stats import ProposerStats
from headlong.speculative.sizing import MIN_CHANCE, row_seconds, size_tree
from headlong.speculative.target import Target

# The model's best tokens at one position, with their logits.
_Top: TypeAlias = Sequence[tuple[int, float]]

# The longest trunk, and the most nodes behind its tip.
_MAX_NODES = 48
# Buckets of the margin between the two best logits, and in each the acceptance rate of each rank.
_MARGINS = (0.1, 0.25, 0.5, 1.0, 2.0, 4.0)
_PRIORS = (
    (0.48, 0.38, 0.07),
    (0.56, 0.32, 0.06),
    (0.68, 0.23, 0.05),
    (0.82, 0.12, 0.03),
    (0.94, 0.04, 0.01),
    (0.98, 0.01, 0.0),
    (0.99, 0.0, 0.0),
)
# The best token, whatever its margin.
_ANY_BEST = (-1, 0)


def draft_model_proposer(request: Request, target: Target, model: str) -> Proposer | None:
    if (name := auto_model(model, target)) is None:
        return None
    kept = target.tenant_state
    acceptance, stats = kept.of(margin_acceptance, name), kept.of(ProposerStats, name)
    return DraftModelProposer(request, open_model(name, request, target), acceptance, stats)


def margin_acceptance() -> AcceptanceModel[tuple[int, int]]:
    priors = {(at, rank): rate for at, row in enumerate(_PRIORS) for rank, rate in enumerate(row)}
    return AcceptanceModel(priors | {_ANY_BEST: 0.88}, confidence=8, memory=300)


def _bucket(top: _Top) -> int:
    return bisect_right(_MARGINS, top[0][1] - top[1][1] if len(top) > 1 else math.inf)


class DraftModelProposer(Proposer):
    def __init__(
        self,
        request: Request,
        model: DraftModel,
        acceptance: AcceptanceModel[tuple[int, int]],
        stats: ProposerStats,
    ) -> None:
        self._model, self._acceptance, self.stats = model, acceptance, stats
        self._selector = TokenSelector(request)
        self._answer: list[int] = []
        # Along the last trunk, until the answer shows which were right.
        self._unverified: deque[_Top] = deque()
        # Of the last estimate: who drafts for the model, and the seconds for one of its tokens
        # and for one of the target's.
        self._stage: Proposer | None = None
        self._step = self._tpot = math.inf

    def estimate(self, context: DraftContext, rivals: Sequence[Proposer]) -> Estimate | None:
        """As if every draft were a chain of the best length."""
        if context.prefill_rows or not context.depth:
            return None
        costs, requests = self._model.costs, context.requests
        self._step, self._stage = costs.seconds(requests), None
        for rival in rivals:
            if (staged := rival.staged_tpot(costs, requests)) <= self._step:
                self._step, self._stage = staged, rival
        rate, tpot, tokens = self._acceptance.estimates[_ANY_BEST], math.inf, 1.0
        for length in range(1, min(context.depth, _MAX_NODES) + 1):
            tokens += rate**length
            seconds = length * self._step + context.costs.smooth_seconds(requests * (length + 1))
            if seconds / tokens >= tpot:
                break
            tpot = seconds / tokens
        self._tpot = tpot
        # That ignores answers that end, so a measured rival is met with a measurement.
        if rivals and rivals[-1].stats.measured and self.stats.measured:
            tpot = self.stats.tpot(context.costs, requests)
        return Estimate(tpot, tokens, self._model.ready)

    def propose(self, context: DraftContext) -> Steps[Draft]:
        self._unverified.clear()
        try:
            if (start := (yield from self._model.resume(context, self._answer))) is None:
                return NO_DRAFT
            nodes = yield from self._grow(context, start)
        finally:
            self._model.pause()
        nodes = size_tree(by_chance(nodes), context, tpot=self._tpot)
        self.stats.record(self.work, nodes)
        return as_draft(nodes)

    def _grow(self, context: DraftContext, start: RoundStart) -> Steps[list[DraftNode]]:
        sequence, uncached = start
        stage, costs = self._stage and self._stage.stage(), self._model.costs
        deepest, rate = min(context.depth, _MAX_NODES), self._acceptance.estimates[_ANY_BEST]
        nodes: list[DraftNode] = []
        trunk, tip, chance, self.work = self._answer.copy(), ROOT, 1.0, []
        while True:
            staged = NO_DRAFT
            if stage:
                ahead = deepest - len(self._unverified) - 1
                inner = DraftContext(ahead, costs, sequence, uncached[-1:], context.requests)
                staged = (yield from stage.propose(inner)).within(ahead, context.vocabulary_size)
            scores = yield sequence.rows(uncached, staged)
            self.work += [(costs, len(staged) + 1), *(stage.work if stage else ())]
            accepted: list[int] = []
            node: int | None = ROOT
            while node is not None:
                if not (
                    top := self._selector.top_choices(scores, node + 1, trunk, len(_PRIORS[0]))
                ):
                    return nodes
                self._unverified.append(top)
                best, first = top[0][0], len(nodes)
                nodes += self._children(top, tip, chance)
                if best in self._selector.end_tokens or len(self._unverified) == deepest:
                    return nodes
                tip, chance = first, nodes[first].chance
                trunk.append(best)
                if (node := staged.child(node, best)) is not None:
                    accepted.append(node)
            if stage:
                stage.update(trunk[-len(accepted) - 1 :], (staged, scores))
            sequence.accept(accepted)
            uncached, length = trunk[-1:], len(self._unverified)
            if chance * rate * self._tpot < self._step + row_seconds(context, length):
                _attach(nodes, tip, stage.free_nodes(context.depth - length) if stage else ())
                return nodes

    def _children(self, top: _Top, parent: int, chance: float) -> Iterable[DraftNode]:
        bucket = _bucket(top)
        for rank, (token, _) in enumerate(top):
            # An end token needs no row: the row before it yields it.
            if token not in self._selector.end_tokens:
                rate = self._acceptance.estimates[bucket, rank]
                yield DraftNode(token, parent, Origin.MODEL, rate, chance * rate)

    def update(self, tokens: Sequence[int], verification: Verification | None) -> None:
        for token in tokens:
            if not self._unverified:
                break
            top = self._unverified.popleft()
            bucket = _bucket(top)
            for rank, (drafted, _) in enumerate(top):
                self._acceptance.record((bucket, rank), drafted == token)
            self._acceptance.record(_ANY_BEST, top[0][0] == token)
            if top[0][0] != token:
                self._unverified.clear()
        self._answer += tokens
        if verification:
            self._model.observe(*verification)
        self._model.advance(tokens)

    def note_missed(self, seconds: float) -> None:
        self._model.note_missed(seconds)

    def close(self) -> None:
        self._model.close()


def _attach(nodes: list[DraftNode], tip: int, subtree: Iterable[DraftNode]) -> None:
    first, chance = len(nodes), nodes[tip].chance
    for node in islice(subtree, _MAX_NODES):
        if chance * node.chance < MIN_CHANCE:
            break
        parent = tip if node.parent == ROOT else first + node.parent
        nodes.append(node._replace(parent=parent, chance=chance * node.chance))
