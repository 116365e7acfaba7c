"""Drafts what followed the same tokens in an earlier request or in the corpus."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from headlong.core.draft import NO_DRAFT, Draft, Origin
from headlong.core.method import count_option
from headlong.core.request import Request
from headlong.speculative.drafter import MAX_DRAFT_TOKENS, DraftContext, DrafterState, DraftMethod
from headlong.speculative.retrieval.stores import SuffixIndexes
from headlong.speculative.retrieval.suffix_index import BREAK, extended, followed
from headlong.speculative.target import Target


@dataclass(frozen=True)
class LongestSuffix(DraftMethod):
    name = "suffix"
    summary = (
        "Finds the answer's last tokens in earlier requests or the corpus, and drafts what "
        "followed the longest match. A repeated request starts from its earlier answer."
    )

    length: int = count_option(32, 1, MAX_DRAFT_TOKENS, "The longest draft.")
    ratio: int = count_option(2, 1, MAX_DRAFT_TOKENS, "The most draft tokens per matched token.")

    def start(self, request: Request, target: Target) -> DrafterState:
        return _LongestSuffixState(self, SuffixIndexes(request, target))


class _LongestSuffixState(DrafterState):
    def __init__(self, options: LongestSuffix, indexes: SuffixIndexes) -> None:
        self._options = options
        self._indexes = indexes
        self._context, self._match = indexes.start()
        self._answer: list[int] = []

    def propose(self, context: DraftContext) -> Draft:
        if self._match is None:
            return NO_DRAFT
        archive, end, matched = self._match
        length = min(self._options.length, self._options.ratio * matched, context.depth)
        ahead = archive.tokens[end : end + length]
        return Draft.chain(list(takewhile(lambda token: token != BREAK, ahead)), Origin.MEMORY)

    def advance(self, tokens: Sequence[int]) -> None:
        self._answer += tokens
        for token in tokens:
            self._context = extended(self._context, token)
            self._match = self._indexes.longest(self._context, followed(self._match, token))

    def close(self) -> None:
        self._indexes.file(self._answer)
        self._answer = []
