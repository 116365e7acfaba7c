"""The default: the cheap sources, a trained drafter or a cheaper model, whichever is fastest."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Self

from headlong.core.batch import Scores, Steps
from headlong.core.draft import NO_DRAFT, Draft
from headlong.core.method import text_option
from headlong.core.request import Request
from headlong.speculative.auto.tree_builder import TreeBuilder
from headlong.speculative.constrained import ConstrainedState
from headlong.speculative.draft_models.base import DraftModel
from headlong.speculative.draft_models.selection import (
    find_copy,
    names_trained,
    open_model,
    prepare_model,
    sharing_cache,
)
from headlong.speculative.drafter import (
    MAX_DRAFT_TOKENS,
    DraftContext,
    DrafterState,
    DraftMethod,
    SearchSources,
)
from headlong.speculative.nodes import DraftNode, Retriever, as_draft
from headlong.speculative.retrieval.combined import start_retrieval
from headlong.speculative.retrieval.source import known_sources
from headlong.speculative.sizing import worth_their_rows
from headlong.speculative.target import Target
from headlong.speculative.trained.drafter import start_trained
from headlong.speculative.trained.loaded import LoadedDrafter
from headlong.speculative.trained.proposer import TrainedOptions, TrainedProposer
from headlong.speculative.usage import Usage, Usages

_OWN_COPY, _NO_MODEL = "auto", "none"
# Once one more row costs this share of a whole token, no draft repays the time to think of it.
_CROWDED = 0.88


@dataclass(frozen=True)
class Auto(DraftMethod):
    name = "auto"
    summary = (
        "The default. Copies, recalls, and runs a cheaper model, each where it is expected to be "
        "fastest, and sizes each tree from the measured cost of a pass and the acceptance so far."
    )

    model: str = text_option(
        _OWN_COPY,
        "A drafting model; auto is the target's int4 copy where it has one; or none. A trained "
        "drafter joins that copy.",
    )

    def prepare(self, request: Request, target: Target) -> None:
        request.index(known_sources)
        if self.model not in (_OWN_COPY, _NO_MODEL) and self._trained(target) is None:
            prepare_model(self.model, request, target)

    def sources(self, request: Request, target: Target) -> SearchSources:
        cheap = partial(start_retrieval, request, target)
        if self.model in (_OWN_COPY, _NO_MODEL):
            has_copy = self.model == _OWN_COPY and find_copy("int4", target)
            return SearchSources(cheap, "int4" if has_copy else None)
        return SearchSources(cheap, sharing_cache(self.model, target))

    def start(self, request: Request, target: Target) -> DrafterState:
        name, records = self.model, target.tenant_state.of(Usages)
        foresight, foresight_record = None, records.setdefault(name, Usage())
        if trained := self._trained(target):
            name, foresight = _OWN_COPY, start_trained(trained, request, target, TrainedOptions())
        if name == _OWN_COPY:
            name = "int4" if find_copy("int4", target) else _NO_MODEL
        record = records.setdefault(name, Usage())
        builder = None
        if name != _NO_MODEL:
            builder = TreeBuilder(
                request, open_model(name, request, target), record.agreement, record.form
            )
        start_cheap = partial(start_retrieval, request, target)
        alone = bool(foresight and not request.predictions and foresight_record.goes_unchallenged())
        choosing = _AutoState(start_cheap, builder, record, foresight, foresight_record, alone)
        return ConstrainedState(choosing, request.constraint) if request.constraint else choosing

    def _trained(self, target: Target) -> LoadedDrafter | None:
        return None if self.model in (_OWN_COPY, _NO_MODEL) else names_trained(self.model, target)


def _crowded(context: DraftContext) -> bool:
    seconds, requests = context.costs.smooth_seconds, context.requests
    return requests > 1 and seconds(2 * requests) > (1 + _CROWDED) * seconds(requests)


class _AutoState(DrafterState):
    def __init__(
        self,
        start_cheap: Callable[[], Retriever],
        builder: TreeBuilder | None,
        record: Usage,
        foresight: TrainedProposer | None,
        foresight_record: Usage,
        unchallenged: bool,
    ) -> None:
        self._start_cheap = start_cheap
        self._cheap: Retriever | None = None
        # The tokens that the cheap sources have missed, while they rest.
        self._backlog: list[int] | None = []
        self._builder = builder
        self._record = record
        self._foresight, self._foresight_record = foresight, foresight_record
        # Merely following the answer, the cheap sources would take a twentieth of its time.
        self._unchallenged = unchallenged

    def _awake(self) -> Retriever:
        cheap = self._cheap = self._cheap or self._start_cheap()
        for token in self._backlog or ():
            cheap.advance(token)
        self._backlog = None
        return cheap

    def propose(self, context: DraftContext) -> Draft | Steps[Draft]:
        if _crowded(context):
            self._backlog = self._backlog or []
            return NO_DRAFT
        if self._unchallenged and (foresight := self._foresight):
            if foresight.form.pace(context.costs, context.requests) < context.costs.seconds(
                context.requests
            ):
                return foresight.propose(context)
            self._unchallenged = False
        guesses = worth_their_rows(
            islice(self._awake().guesses(context.depth), MAX_DRAFT_TOKENS), context
        )
        if context.prompt_rows or not context.depth:
            return as_draft(guesses)
        tokens = 1 + sum(guess.chance for guess in guesses)
        best_pace = context.costs.seconds(context.requests * (len(guesses) + 1)) / tokens
        if foresight := self._promising_foresight(context, best_pace):
            tokens = foresight.form.tokens
            best_pace = min(best_pace, foresight.form.pace(context.costs, context.requests))
        if (builder := self._builder) and (foresight is None or foresight.form.known):
            pace = builder.expected_pace(context, foresight)
            # That estimate knows nothing of answers that end. Like is compared with like.
            form = self._record.form
            shown = form.pace(context.costs, context.requests) if foresight and form.known else pace
            if self._model_promises(builder.model, shown, best_pace, tokens):
                return self._grown(builder.grow(context, self._awake(), pace, foresight), guesses)
        return foresight.propose(context) if foresight else as_draft(guesses)

    def _promising_foresight(
        self, context: DraftContext, rival_pace: float
    ) -> TrainedProposer | None:
        foresight, record = self._foresight, self._foresight_record
        if foresight is None or not foresight.can_draft(context):
            return None
        hoped = foresight.form.pace(context.costs, context.requests) / record.optimism()
        promising = hoped < rival_pace or not foresight.form.known
        record.count(promising)
        return foresight if promising else None

    def _model_promises(
        self, model: DraftModel, pace: float, rival_pace: float, rival_tokens: float
    ) -> bool:
        hoped = pace / self._record.optimism()
        if hoped < rival_pace and not model.ready:
            # A model that has never run is not paid for on hope alone.
            saving = rival_pace - (hoped if self._record.ever_tried else pace)
            model.note_missed(max(0.0, saving) * rival_tokens)
        promising = hoped < rival_pace and model.ready
        self._record.count(promising)
        return promising

    def _grown(
        self, growing: Steps[list[DraftNode] | None], cheap: list[DraftNode]
    ) -> Steps[Draft]:
        grown = yield from growing
        return as_draft(cheap if grown is None else grown)

    def observe(self, draft: Draft, scores: Scores) -> None:
        if self._backlog is None:
            self._awake().observe(draft, scores)
        if self._builder:
            self._builder.model.observe(draft, scores)
        self.overhear(draft, scores)

    def overhear(self, draft: Draft, scores: Scores) -> None:
        if self._foresight:
            self._foresight.observe(draft, scores)

    def advance(self, tokens: Sequence[int]) -> None:
        if self._cheap is None or self._backlog is not None:
            self._backlog = [*(self._backlog or ()), *tokens]
        else:
            for token in tokens:
                self._cheap.advance(token)
        if self._builder:
            self._builder.advance(tokens)
        if self._foresight:
            self._foresight.advance(tokens)

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._cheap = self._cheap and self._cheap.fork()
        forked._builder = self._builder and self._builder.fork()
        forked._foresight = self._foresight and self._foresight.fork()
        return forked

    def close(self) -> None:
        if self._cheap:
            self._cheap.close()
        if self._builder:
            self._builder.model.close()
        if self._foresight:
            self._foresight.close()
