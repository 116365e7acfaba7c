"""The default drafter. Before each pass, the proposer that expects to be fastest drafts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from headlong.core.batch import Steps
from headlong.core.costs import CostCurve
from headlong.core.draft import NO_DRAFT, Draft
from headlong.core.method import text_option
from headlong.core.request import Request
from headlong.speculative.constrained import ConstrainedState
from headlong.speculative.draft_models.proposer import draft_model_proposer
from headlong.speculative.draft_models.selection import auto_model, prepare_model, sharing_cache
from headlong.speculative.drafter import DraftContext, DrafterState, DraftMethod, SearchSources
from headlong.speculative.proposer import Proposer, ProposerState
from headlong.speculative.retrieval.proposer import RetrievalProposer, start_retrieval
from headlong.speculative.retrieval.source import known_sources
from headlong.speculative.target import Target
from headlong.speculative.trained.drafter import trained_proposer

# Each is given the option `model`, and returns None if it has no part in the request. A proposer
# can draft for a later one.
PROPOSERS: list[Callable[[Request, Target, str], Proposer | None]] = [
    RetrievalProposer,
    trained_proposer,
    draft_model_proposer,
]

# Once one more row costs this share of a whole token, no draft repays the time to make it.
_COMPUTE_BOUND = 0.88


@dataclass(frozen=True)
class Auto(DraftMethod):
    name = "auto"
    summary = (
        "The default. Before each pass it picks the fastest of retrieval, a draft model and a "
        "trained drafter, and sizes the tree by measured pass times and acceptance rates."
    )

    model: str = text_option(
        "auto",
        "A draft model; auto for the target's int4 copy, if it has one; or none. A trained "
        "drafter is used beside that copy.",
    )

    def prepare(self, request: Request, target: Target) -> None:
        request.index(known_sources)
        if auto_model(self.model, target) == self.model:
            prepare_model(self.model, request, target)

    def sources(self, request: Request, target: Target) -> SearchSources:
        name = auto_model(self.model, target) if self.model in ("auto", "none") else self.model
        model = name and sharing_cache(name, target)
        return SearchSources(partial(start_retrieval, request, target), model)

    def start(self, request: Request, target: Target) -> DrafterState:
        proposers = [one for start in PROPOSERS if (one := start(request, target, self.model))]
        state = _AutoState(proposers, target.curves.get(target.backend.decoder))
        return ConstrainedState(state, request.constraint) if request.constraint else state


class _AutoState(ProposerState):
    def __init__(self, proposers: Sequence[Proposer], costs: CostCurve | None) -> None:
        super().__init__(proposers)
        # The one whose rivals rest: on a small model, merely following the answer takes retrieval
        # a twentieth of the time.
        self._winner: Proposer | None = None
        if costs and not any(one.knows_answer for one in proposers):
            steady = [one for one in proposers if one.stats.goes_unchallenged(costs)]
            self._winner = steady[0] if steady else None

    def propose(self, context: DraftContext) -> Draft | Steps[Draft]:
        costs, requests = context.costs, context.requests
        busy = costs.smooth_seconds
        if requests > 1 and busy(2 * requests) > (1 + _COMPUTE_BOUND) * busy(requests):
            return NO_DRAFT
        if winner := self._winner:
            if (estimate := winner.estimate(context, ())) is None:
                return NO_DRAFT
            if estimate.ready and estimate.tpot < costs.seconds(requests):
                return winner.propose(context)
        leaders = self._leaders(context)
        return leaders[-1].propose(context) if leaders else NO_DRAFT

    def _leaders(self, context: DraftContext) -> list[Proposer]:
        """The proposers that beat all before them. The last is the fastest."""
        leaders: list[Proposer] = []
        best_tpot, tokens = math.inf, 1.0
        for proposer in self.proposers:
            if (estimate := proposer.estimate(context, leaders)) is None:
                continue
            stats = proposer.stats
            hoped = estimate.tpot / stats.optimism()
            if estimate.ready:
                stats.count(hoped < best_tpot)
                stats.note_beaten_by(max(0.0, estimate.tpot - best_tpot) * tokens)
            if hoped < best_tpot and estimate.ready:
                leaders.append(proposer)
                best_tpot, tokens = min(best_tpot, estimate.tpot), estimate.tokens
            elif hoped < best_tpot:
                # One that has never run is not paid for on hope alone.
                saving = best_tpot - (hoped if stats.rounds else estimate.tpot)
                proposer.note_missed(max(0.0, saving) * tokens)
        return leaders
