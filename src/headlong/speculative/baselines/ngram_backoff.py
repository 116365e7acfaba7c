"""Drafts the most frequent next token after the longest n-gram that the request has seen."""

from collections.abc import Sequence
from dataclasses import dataclass

from headlong.core.draft import Draft, Origin
from headlong.core.method import count_option
from headlong.core.request import Request
from headlong.speculative.drafter import MAX_DRAFT_TOKENS, DraftContext, DrafterState, DraftMethod
from headlong.speculative.retrieval.ngrams import NGrams
from headlong.speculative.retrieval.suffix_index import Suffix
from headlong.speculative.target import Target


@dataclass(frozen=True)
class NgramBackoff(DraftMethod):
    name = "anpd"
    summary = (
        "Adaptive N-gram Parallel Decoding. Drafts a chain with an n-gram model of the input, the "
        "prediction and the answer so far, backing off to bigrams."
    )
    paper = (
        "Ou et al. (2024), Lossless Acceleration of Large Language Model via Adaptive N-gram "
        "Parallel Decoding"
    )

    length: int = count_option(7, 1, MAX_DRAFT_TOKENS, "The longest draft.")
    order: int = count_option(5, 2, 16, "The longest n-gram, with its next token.")

    def prepare(self, request: Request, target: Target) -> None:
        request.index(_given_ngrams, self.order)

    def start(self, request: Request, target: Target) -> DrafterState:
        return _NgramBackoffState(self, request)


def _given_ngrams(request: Request, order: int) -> NGrams:
    ngrams = NGrams()
    for text in (*request.predictions[:1], request.input):
        for end, token in enumerate(text):
            for start in range(max(0, end + 1 - order), end):
                ngrams.count(tuple(text[start:end]), token)
    return ngrams


class _NgramBackoffState(DrafterState):
    def __init__(self, options: NgramBackoff, request: Request) -> None:
        self._options = options
        self._ngrams = request.index(_given_ngrams, options.order).fork()
        self._context: Suffix = tuple(request.prompt[1 - options.order :])

    def propose(self, context: DraftContext) -> Draft:
        ngram = self._context
        chain: list[int] = []
        while len(chain) < min(self._options.length, context.depth):
            known = (self._ngrams.after(ngram[skip:]) for skip in range(len(ngram)))
            if (followers := next(filter(None, known), None)) is None:
                break
            # Among equals, the latest wins.
            chain.append(max(reversed(list(followers)), key=followers.__getitem__))
            ngram = self._after(ngram, chain[-1])
        return Draft.chain(chain, Origin.MEMORY)

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            for skip in range(len(self._context)):
                self._ngrams.count(self._context[skip:], token)
            self._context = self._after(self._context, token)

    def _after(self, ngram: Suffix, token: int) -> Suffix:
        return (*ngram, token)[1 - self._options.order :]
