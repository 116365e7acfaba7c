"""Plain decoding is the empty draft."""

from collections.abc import Sequence
from dataclasses import dataclass

from headlong.core.draft import NO_DRAFT, Draft
from headlong.core.request import Request
from headlong.speculative.drafter import DraftContext, DrafterState, DraftMethod, SearchSources
from headlong.speculative.target import Target


@dataclass(frozen=True)
class Plain(DraftMethod):
    name = "none"
    summary = "Plain decoding: one token a pass."

    def sources(self, request: Request, target: Target) -> SearchSources:
        return SearchSources()

    def start(self, request: Request, target: Target) -> DrafterState:
        return _PlainState()


class _PlainState(DrafterState):
    def propose(self, context: DraftContext) -> Draft:
        return NO_DRAFT

    def advance(self, tokens: Sequence[int]) -> None:
        pass
