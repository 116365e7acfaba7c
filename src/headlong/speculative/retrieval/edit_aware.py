"""Copies from the input, the prediction and the answer so far, across edits."""

from dataclasses import dataclass

from headlong.core.method import count_option
from headlong.core.request import Request
from headlong.speculative.drafter import (
    MAX_DRAFT_TOKENS,
    DrafterState,
    DraftMethod,
    RetrieverState,
    SearchSources,
)
from headlong.speculative.retrieval.aligner import Aligner
from headlong.speculative.retrieval.source import known_sources
from headlong.speculative.target import Target


@dataclass(frozen=True)
class Copy(DraftMethod):
    name = "copy"
    summary = (
        "Copies from the prediction, the input and the answer so far. After an edit it offers "
        "substitution, insertion and deletion as branches of one tree of a fixed size."
    )

    length: int = count_option(11, 1, MAX_DRAFT_TOKENS, "The tokens in a draft.")

    def prepare(self, request: Request, target: Target) -> None:
        request.index(known_sources)

    def sources(self, request: Request, target: Target) -> SearchSources:
        return SearchSources(lambda: Aligner(request, target), depth=self.length)

    def start(self, request: Request, target: Target) -> DrafterState:
        return RetrieverState(Aligner(request, target), self.length)
