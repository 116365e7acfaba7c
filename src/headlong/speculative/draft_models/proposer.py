"""A draft model as a proposer of `auto`: it grows a tree for as long as that pays.

The back end grows the tree in one call where it can, and expands several nodes in a pass where
rows are cheap. Otherwise the model's best tokens form a trunk, and its runners-up are leaves. An
earlier proposer may then draft for the model in turn, and go on from the trunk's tip.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from headlong.core import _native
from headlong.core.batch import Steps, TreeGrowth
from headlong.core.draft import NO_DRAFT, ROOT, Draft, Origin
from headlong.core.request import Request
from headlong.sampling.selector import TokenSelector
from headlong.speculative.acceptance import AcceptanceModel
from headlong.speculative.draft_models.base import DraftModel, RoundStart
from headlong.speculative.draft_models.selection import auto_model, open_model
from headlong.speculative.drafter import DraftContext
from headlong.speculative.nodes import DraftNode
from headlong.speculative.proposer import Estimate, Proposer, Verification
from headlong.speculative.proposer_stats import ProposerStats
from headlong.speculative.sizing import MIN_CHANCE, paying_count
from headlong.speculative.target import Target

# The most nodes that are expanded, and the most behind a trunk's tip.
_MAX_NODES = 48
# The prior of an unbuilt model knows nothing of a round's time in Python, or of the weights that it
# evicts. Those are taken to cost this share of a pass, or for a large model these seconds.
_ROUND_SHARE, _ROUND_SECONDS = 0.5, 1e-3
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
_ANY_BEST, _ANY_BEST_PRIOR = sum(map(len, _PRIORS)), 0.92


def draft_model_proposer(request: Request, target: Target, model: str) -> Proposer | None:
    if (name := auto_model(model, target)) is None:
        return None
    kept = target.tenant_state
    acceptance, stats = kept.of(margin_acceptance, name), kept.of(ProposerStats, name)
    return DraftModelProposer(request, open_model(name, request, target), acceptance, stats)


def margin_acceptance() -> AcceptanceModel[int]:
    """The kinds are numbered as a DraftTree numbers its rates."""
    priors = dict(enumerate([*chain.from_iterable(_PRIORS), _ANY_BEST_PRIOR]))
    return AcceptanceModel(priors, confidence=8, memory=300)


class DraftModelProposer(Proposer):
    def __init__(
        self,
        request: Request,
        model: DraftModel,
        acceptance: AcceptanceModel[int],
        stats: ProposerStats,
    ) -> None:
        self._model, self._acceptance, self.stats = model, acceptance, stats
        self._selector = TokenSelector(request)
        self._answer: list[int] = []
        # The last tree, until the answer shows which of its nodes were right.
        self._unverified: _native.DraftTree | None = None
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
        ready = self._model.ready
        host = 0.0 if ready else min(_ROUND_SHARE * context.costs.seconds(1), _ROUND_SECONDS)
        for length in range(1, min(context.depth, _MAX_NODES) + 1):
            tokens += rate**length
            seconds = length * self._step + context.costs.smooth_seconds(requests * (length + 1))
            if (host + seconds) / tokens >= tpot:
                break
            tpot = (host + seconds) / tokens
        self._tpot = tpot
        # That ignores answers that end, so a measured rival is met with a measurement.
        if rivals and rivals[-1].stats.measured and self.stats.measured:
            tpot = self.stats.tpot(context.costs, requests)
        return Estimate(tpot, tokens, ready)

    def propose(self, context: DraftContext) -> Steps[Draft]:
        self._unverified = None
        # Of the nodes that are not the model's own.
        origins: dict[int, Origin] = {}
        try:
            if (start := (yield from self._model.resume(context, self._answer))) is None:
                return NO_DRAFT
            tree = self._new_tree(context)
            if self._model.grows_trees and self._selector.is_native and not self._stage:
                yield from self._grow_in_back_end(tree, start, context.depth)
            else:
                yield from self._grow_trunk(tree, context, start, origins)
        finally:
            self._model.pause()
        self._unverified, chances = tree, tree.chances()
        count = paying_count(chances, context, tpot=self._tpot)
        self.stats.record(self.work, chances[:count])
        nodes, tokens, parents, probabilities = tree.likeliest(count)
        sources = (
            [origins.get(n, Origin.MODEL) for n in nodes] if origins else [Origin.MODEL] * count
        )
        return Draft(tokens, parents, sources, probabilities) if count else NO_DRAFT

    def _new_tree(self, context: DraftContext) -> _native.DraftTree:
        rates = list(self._acceptance.estimates.values())
        costs, requests = self._model.costs, context.requests
        # The curve is bent through the estimate of one step, which knows of a stage.
        scale = self._step / costs.smooth_seconds(requests)
        return _native.DraftTree(
            _MARGINS,
            rates,
            self._selector.end_tokens,
            min(context.depth, _MAX_NODES),
            self._tpot,
            costs.terms(requests, _MAX_NODES, scale),
            context.costs.terms(requests, _MAX_NODES),
        )

    def _grow_in_back_end(
        self, tree: _native.DraftTree, start: RoundStart, depth: int
    ) -> Steps[None]:
        sequence, selector = start.sequence, self._selector
        rows = sequence.rows(start.uncached)
        # No more than the rest of the answer would take, which the scheduler has set aside.
        slots = sequence.take_pending(min(depth, _MAX_NODES - 1))
        rows.growth = TreeGrowth(
            tree, slots, self._answer, selector.native_sampler, selector.processors
        )
        yield rows
        costs = self._model.costs
        self.work = [(costs, count) for count in rows.growth.rows]

    def _grow_trunk(
        self,
        tree: _native.DraftTree,
        context: DraftContext,
        start: RoundStart,
        origins: dict[int, Origin],
    ) -> Steps[None]:
        sequence, uncached = start
        stage, costs = self._stage and self._stage.stage(), self._model.costs
        trunk, tip, length, self.work = self._answer.copy(), ROOT, 0, []
        while True:
            staged = NO_DRAFT
            if stage:
                ahead = min(context.depth, _MAX_NODES) - length - 1
                inner = DraftContext(ahead, costs, sequence, uncached[-1:], context.requests)
                staged = (yield from stage.propose(inner)).within(ahead, context.vocabulary_size)
            scores = yield sequence.rows(uncached, staged)
            self.work += [(costs, len(staged) + 1), *(stage.work if stage else ())]
            accepted: list[int] = []
            node: int | None = ROOT
            while node is not None:
                top = self._selector.top_choices(scores, node + 1, trunk, len(_PRIORS[0]))
                if (tip := tree.expand(tip, top)) < 0:
                    return
                trunk.append(top[0][0])
                if (node := staged.child(node, trunk[-1])) is not None:
                    accepted.append(node)
            if stage:
                stage.update(trunk[-len(accepted) - 1 :], (staged, scores))
            sequence.accept(accepted)
            uncached, length = trunk[-1:], len(trunk) - len(self._answer)
            if not tree.pays_to_expand(tip):
                if stage:
                    origins |= _attach(tree, tip, stage.free_nodes(context.depth - length))
                return

    def update(self, tokens: Sequence[int], verification: Verification | None) -> None:
        for kind, accepted, _ in self._unverified.follow(tokens) if self._unverified else ():
            self._acceptance.record(kind, accepted)
        self._answer += tokens
        if verification:
            self._model.observe(*verification)
        self._model.advance(tokens)

    def note_missed(self, seconds: float) -> None:
        self._model.note_missed(seconds)

    def close(self) -> None:
        self._model.close()


def _attach(tree: _native.DraftTree, tip: int, subtree: Iterable[DraftNode]) -> dict[int, Origin]:
    first, chance, origins = len(tree), tree.chance(tip), {}
    for node in islice(subtree, _MAX_NODES):
        if chance * node.chance < MIN_CHANCE:
            break
        parent = tip if node.parent == ROOT else first + node.parent
        origins[tree.add(node.token, parent, node.probability)] = node.origin
    return origins
