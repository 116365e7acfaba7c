"""The second model of a guide also drafts, and one pass of it serves both ends."""

from collections.abc import Sequence
from dataclasses import dataclass

from headlong.core.batch import Steps
from headlong.core.draft import NO_DRAFT, Draft
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option
from headlong.core.request import Request
from headlong.kvcache.token_tree import Path
from headlong.speculative.draft_models.paths import DraftPaths
from headlong.speculative.drafter import DraftContext, DrafterState, DraftMethod
from headlong.speculative.target import Target


@dataclass(frozen=True)
class Amateur(DraftMethod):
    name = "scd"
    summary = (
        "Speculative contrastive decoding: the second model of a guide drafts a chain, and the "
        "guide uses the same logits. With the verifier rejection, this is the paper's ratio test."
    )
    paper = "Yuan et al. (2024), Speculative Contrastive Decoding"
    gives_distributions = True

    length: int = count_option(3, 1, 32, "The tokens in a draft.")

    def prepare(self, request: Request, target: Target) -> None:
        if not any(isinstance(one, str) and "model" in one for one in request.options.guides):
            raise HeadlongError("scd needs a guide with a second model: contrastive:model=NAME.")

    def start(self, request: Request, target: Target) -> DrafterState:
        return _AmateurState(request, self.length)


class _AmateurState(DrafterState):
    def __init__(self, request: Request, length: int) -> None:
        self._request, self._length = request, length
        self._answer: Path = ()

    def propose(self, context: DraftContext) -> Steps[Draft]:
        models = [scorer for name, scorer in context.aux_scorers.items() if isinstance(name, str)]
        if not models:
            return NO_DRAFT
        amateur, chain = models[0], DraftPaths(self._request, self._answer, context.sampling)
        amateur.keep([self._answer])
        for _ in range(min(self._length, context.depth)):
            yield from amateur.score([path := (*self._answer, *chain.tokens[0])])
            if not chain.extend(*amateur.scores(path)):
                break
        return chain.draft()

    def advance(self, tokens: Sequence[int]) -> None:
        self._answer = (*self._answer, *tokens)
