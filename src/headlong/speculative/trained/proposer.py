"""One request's use of a trained drafter that attends to the target's KV cache."""

import copy
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Self

from headlong.core.batch import Floats, Steps
from headlong.core.costs import CostCurve
from headlong.core.draft import NO_DRAFT, ROOT, Draft, Origin
from headlong.core.request import Request
from headlong.speculative.draft_models.layer_skip import variants_of
from headlong.speculative.drafter import DraftContext
from headlong.speculative.proposer import Verification
from headlong.speculative.target import Target
from headlong.speculative.trained.base import NetworkProposer, TrainedOptions
from headlong.speculative.trained.kinds import READING_STATE, WRITERS
from headlong.speculative.trained.lattice import (
    DraftLattice,
    LatticePosition,
    LatticeScoring,
    probability_acceptance,
)
from headlong.speculative.trained.loaded import LoadedCacheDrafter
from headlong.speculative.trained.round import DraftRound


class TrainedProposer(NetworkProposer):
    def __init__(
        self, trained: LoadedCacheDrafter, request: Request, target: Target, options: TrainedOptions
    ) -> None:
        super().__init__(trained, request, target, options)
        self._trained, self._variants = trained, variants_of(target)
        acceptance = self._kept.of(probability_acceptance, self._sampled)
        ends = request.options.eos_token_id
        self._scoring = LatticeScoring(trained.ngrams, options.ngram_weight, acceptance, ends)
        grows = trained.stepwise and options.rule is None
        self._trees = self._growing("step", "step") if grows else None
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

    def staged_tpot(self, costs: CostCurve, requests: int) -> float:
        return self.stats.tpot(costs, requests)

    def propose(self, context: DraftContext) -> Steps[Draft]:
        self._unverified, self.work = None, []
        if not self._can_draft(context):
            return NO_DRAFT
        ahead = replace(context, depth=min(context.depth, self._options.length))
        if trees := self._trees:
            with closing(context.sequence.branch()) as branch:
                rows = branch.rows(context.uncached)
                yield from trees.grow(ahead, branch, rows, self._answer, self._tpot(context))
            return self._draft_of(trees, context)
        parts = self._networks, self._variants, self._selector
        with closing(DraftRound(ahead, *parts, self._answer, self._state())) as current:
            informed = yield from self._write(current)
        root = LatticePosition(0, self._last_two)
        lattice = DraftLattice(current.columns, informed, root, self._scoring)
        self._unverified, self.work = (lattice, root), current.work
        if self._options.chain:
            return Draft.chain(lattice.chain(ahead.depth), Origin.MODEL)
        return self._draft_from(lattice, current, context)

    def _write(self, current: DraftRound) -> Steps[int]:
        if writer := WRITERS.get(self._trained.kind):
            return (yield from writer(self._trained, current))
        assert self._options.rule is not None
        yield from self._options.rule.write(current, self._options.rule.threshold)
        return len(current.columns)

    def _draft_from(
        self, lattice: DraftLattice, current: DraftRound, context: DraftContext
    ) -> Draft:
        return self._sized(lattice.tree(current.context.depth), context)

    def _state(self) -> Floats | None:
        if self._pass is None or self._last_node is None:
            return None
        return self._variants.hidden_state(self._pass[1], self._last_node + 1)

    def update(self, tokens: Sequence[int], verification: Verification | None) -> None:
        if verification:
            self._pass, self._node = verification, ROOT
        self._answer += tokens
        if self._trees:
            self._trees.follow(tokens)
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
        forked._rival, forked._trees = None, self._trees and replace(self._trees, _tree=None)
        return forked
