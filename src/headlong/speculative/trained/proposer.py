"""One request's use of a trained drafter."""

import copy
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Self

from headlong.core.batch import Floats, Steps
from headlong.core.costs import CostCurve
from headlong.core.draft import NO_DRAFT, ROOT, Draft, Origin
from headlong.core.request import Request
from headlong.sampling.selector import TokenSelector
from headlong.speculative.draft_models.layer_skip import VariantModel, variants_of
from headlong.speculative.drafter import DraftContext
from headlong.speculative.nodes import as_draft
from headlong.speculative.proposer import Estimate, Proposer, Verification
from headlong.speculative.proposer_stats import ProposerStats
from headlong.speculative.sizing import size_tree
from headlong.speculative.target import Target
from headlong.speculative.trained.kinds import READING_STATE, WRITERS
from headlong.speculative.trained.lattice import (
    DraftLattice,
    LatticePosition,
    LatticeScoring,
    probability_acceptance,
)
from headlong.speculative.trained.loaded import LoadedDrafter
from headlong.speculative.trained.round import DraftRound
from headlong.speculative.trained.stopping import LengthRule, while_it_pays


@dataclass(frozen=True)
class TrainedOptions:
    """See the options of the drafter `trained`."""

    chain: bool = False
    length: int = 16
    ngram_weight: float = 0.4
    rule: LengthRule | None = None


class TrainedProposer(Proposer):
    def __init__(
        self, trained: LoadedDrafter, request: Request, target: Target, options: TrainedOptions
    ) -> None:
        self._trained, self._options = trained, options
        self._selector, self._variants = TokenSelector(request), variants_of(target)
        self._networks = {name: VariantModel(one, target) for name, one in trained.runners.items()}
        kept, sampled = target.tenant_state.about(trained), request.options.temperature > 0
        self.stats = kept.of(ProposerStats, sampled)
        acceptance, ends = kept.of(probability_acceptance, sampled), request.options.eos_token_id
        self._scoring = LatticeScoring(trained.ngrams, options.ngram_weight, acceptance, ends)
        self._answer: list[int] = []
        self._last_two = (-1, request.prompt[-1])
        # The last lattice, and how far into it the answer has come.
        self._unverified: tuple[DraftLattice, LatticePosition] | None = None
        # The last pass, the node at which the answer stands, and the one that gave its last token.
        self._pass: Verification | None = None
        self._node: int | None = None
        self._last_node: int | None = None

    def _can_draft(self, context: DraftContext) -> bool:
        """It attends to the target's KV cache, so it must wait for the prefill."""
        has_state = self._last_node is not None or self._trained.kind not in READING_STATE
        return has_state and context.depth > 0 and not context.prefill_rows

    def estimate(self, context: DraftContext, rivals: Sequence[Proposer]) -> Estimate | None:
        if not self._can_draft(context):
            return None
        # Only rounds can show its speed, so it gets the first few.
        tpot = self.stats.tpot(context.costs, context.requests) if self.stats.measured else 0.0
        return Estimate(tpot, self.stats.tokens)

    def staged_tpot(self, costs: CostCurve, requests: int) -> float:
        return self.stats.tpot(costs, requests)

    def propose(self, context: DraftContext) -> Steps[Draft]:
        self._unverified, self.work = None, []
        if not self._can_draft(context):
            return NO_DRAFT
        context = replace(context, depth=min(context.depth, self._options.length))
        parts = self._networks, self._variants, self._selector
        with closing(DraftRound(context, *parts, self._answer, self._state())) as current:
            informed = yield from self._write(current)
        root = LatticePosition(0, self._last_two)
        lattice = DraftLattice(current.columns, informed, root, self._scoring)
        self._unverified, self.work = (lattice, root), current.work
        if self._options.chain:
            return Draft.chain(lattice.chain(context.depth), Origin.MODEL)
        return self._sized(lattice, current)

    def _write(self, current: DraftRound) -> Steps[int]:
        if writer := WRITERS.get(self._trained.kind):
            return (yield from writer(self._trained, current))
        if (rule := self._options.rule) is None:
            tpot = self.stats.tpot(current.context.costs, current.context.requests)
            yield from while_it_pays(current, self._scoring, tpot)
        else:
            yield from rule.write(current, rule.threshold)
        return len(current.columns)

    def _sized(self, lattice: DraftLattice, current: DraftRound) -> Draft:
        context = current.context
        spent = sum(curve.seconds(context.requests * rows) for curve, rows in current.work)
        nodes = size_tree(lattice.tree(context.depth), context, spent)
        self.stats.record(current.work, [node.chance for node in nodes])
        return as_draft(nodes)

    def _state(self) -> Floats | None:
        if self._pass is None or self._last_node is None:
            return None
        return self._variants.hidden_state(self._pass[1], self._last_node + 1)

    def update(self, tokens: Sequence[int], verification: Verification | None) -> None:
        if verification:
            self._pass, self._node = verification, ROOT
        self._answer += tokens
        for token in tokens:
            self._last_two = self._last_two[1], token
            self._last_node = self._node
            if self._pass is not None and self._node is not None:
                self._node = self._pass[0].child(self._node, token)
            if self._unverified is not None:
                lattice, position = self._unverified
                following = lattice.check(position, token)
                self._unverified = following and (lattice, following)

    def stage(self) -> Self:
        forked = copy.copy(self)
        forked._answer, forked._unverified = self._answer.copy(), None
        return forked

    def close(self) -> None:
        for network in self._networks.values():
            network.close()
