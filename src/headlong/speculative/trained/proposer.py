"""One request's use of a trained drafter."""

import copy
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Self
from weakref import WeakKeyDictionary

from headlong.core.batch import Floats, Scores, Steps
from headlong.core.draft import NO_DRAFT, ROOT, Draft, Origin
from headlong.core.request import Request
from headlong.sampling.selector import TokenSelector
from headlong.speculative.draft_models.layer_skip import VariantModel, variants_of
from headlong.speculative.drafter import DraftContext, DrafterState
from headlong.speculative.nodes import as_draft
from headlong.speculative.proposer_stats import ProposerStats, Work, seconds_for
from headlong.speculative.sizing import worth_their_rows
from headlong.speculative.target import Target
from headlong.speculative.trained.calibration import Calibration
from headlong.speculative.trained.kinds import READING_STATE, WRITERS
from headlong.speculative.trained.lattice import DraftLattice, LatticePosition, LatticeScoring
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


@dataclass
class _DrafterStats:
    form: ProposerStats = field(default_factory=ProposerStats)
    informed: Calibration = field(default_factory=Calibration)
    blind: Calibration = field(default_factory=Calibration)


class _ByDrafter(WeakKeyDictionary[LoadedDrafter, dict[bool, _DrafterStats]]):
    """For sampled answers, and for greedy ones."""


class TrainedProposer(DrafterState):
    def __init__(
        self, trained: LoadedDrafter, request: Request, target: Target, manner: TrainedOptions
    ) -> None:
        self._trained, self._manner = trained, manner
        self._selector, self._variants = TokenSelector(request), variants_of(target)
        self._networks = {
            name: VariantModel(runner, target) for name, runner in trained.runners.items()
        }
        by_sampling = target.tenant_state.of(_ByDrafter).setdefault(trained, {})
        learned = by_sampling.setdefault(request.options.temperature > 0, _DrafterStats())
        self.form = learned.form
        self._judgement = LatticeScoring(
            trained.ngrams,
            manner.ngram_weight,
            learned.informed,
            learned.blind,
            request.options.eos_token_id,
        )
        # Of its last round.
        self.work: Work = []
        self._answer: list[int] = []
        self._last_two = (-1, request.prompt[-1])
        # The last lattice, and how far into it the answer has come.
        self._checking: tuple[DraftLattice, LatticePosition] | None = None
        # The last pass, the node at which the answer stands, and the one that gave its last token.
        self._pass: tuple[Draft, Scores] | None = None
        self._node: int | None = None
        self._giver: int | None = None

    def can_draft(self, context: DraftContext) -> bool:
        """It reads the target's keys, and there are none for a prompt that is still unread."""
        stateless = self._trained.kind not in READING_STATE
        return (
            bool(context.depth)
            and not context.prompt_rows
            and (stateless or self._giver is not None)
        )

    def propose(self, context: DraftContext) -> Steps[Draft]:
        self._checking, self.work = None, []
        if not self.can_draft(context):
            return NO_DRAFT
        context = replace(context, depth=min(context.depth, self._manner.length))
        parts = self._networks, self._variants, self._selector
        with closing(DraftRound(context, *parts, self._answer, self._state())) as current:
            informed = yield from self._write(current)
        root = LatticePosition(0, self._last_two)
        lattice = DraftLattice(current.columns, informed, root, self._judgement)
        self._checking, self.work = (lattice, root), current.work
        if self._manner.chain:
            return Draft.chain(lattice.chain(context.depth), Origin.MODEL)
        return self._sized(lattice, current)

    def _write(self, current: DraftRound) -> Steps[int]:
        if writer := WRITERS.get(self._trained.kind):
            return (yield from writer(self._trained, current))
        if (rule := self._manner.rule) is None:
            pace = self.form.pace(current.context.costs, current.context.requests)
            yield from while_it_pays(current, self._judgement.informed, pace)
        else:
            yield from rule.write(current, rule.threshold)
        return len(current.columns)

    def _sized(self, lattice: DraftLattice, current: DraftRound) -> Draft:
        context = current.context
        guesses = worth_their_rows(
            lattice.tree(context.depth), context, seconds_for(current.work, context.requests)
        )
        self.form.record(current.work, guesses)
        return as_draft(guesses)

    def _state(self) -> Floats | None:
        if self._pass is None or self._giver is None:
            return None
        return self._variants.hidden_state(self._pass[1], self._giver + 1)

    def observe(self, draft: Draft, scores: Scores) -> None:
        self._pass, self._node = (draft, scores), ROOT

    overhear = observe

    def advance(self, tokens: Sequence[int]) -> None:
        self._answer += tokens
        for token in tokens:
            self._last_two = self._last_two[1], token
            self._giver = self._node
            if self._pass is not None and self._node is not None:
                self._node = self._pass[0].child(self._node, token)
            if self._checking is not None:
                lattice, place = self._checking
                following = lattice.check(place, token)
                self._checking = following and (lattice, following)

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._answer, forked._checking = self._answer.copy(), None
        return forked

    def close(self) -> None:
        for network in self._networks.values():
            network.close()
