"""The second model of a guide also drafts, and one pass of it serves both ends."""

from collections.abc import Sequence
from dataclasses import dataclass

from headlong.core.batch import Steps
from headlong.core.draft import NO_DRAFT, Distribution, Draft, DraftSampling, Origin
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option
from headlong.core.request import Request
from headlong.kvcache.token_tree import Path
from headlong.sampling.distributions import Rng, RngStream, distribution_of
from headlong.sampling.selector import TokenSelector
from headlong.speculative.drafter import DraftContext, DrafterState, DraftMethod
from headlong.speculative.merging import merged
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
        self._selector, self._seed, self._length = TokenSelector(request), request.seed, length
        self._answer: Path = ()

    def propose(self, context: DraftContext) -> Steps[Draft]:
        aux_scorer = next(
            (
                aux_scorer
                for name, aux_scorer in context.aux_scorers.items()
                if isinstance(name, str)
            ),
            None,
        )
        if aux_scorer is None:
            return NO_DRAFT
        selector, path, drawn_from = self._selector, self._answer, list[Distribution]()
        rng = Rng(self._seed, RngStream.DRAFTER, len(path))
        samples = context.sampling is not DraftSampling.ANY and selector.sampler is not None
        aux_scorer.keep([path])
        for _ in range(min(self._length, context.depth)):
            yield from aux_scorer.score([path])
            if not samples:
                tokens = [
                    token for token, _ in selector.favourites(*aux_scorer.scores(path), path, 1)
                ]
            elif (
                distribution := distribution_of(selector, *aux_scorer.scores(path), path)
            ) is None:
                break
            else:
                drawn_from.append(distribution)
                tokens = [rng.draw(distribution)]
            path = (*path, *tokens)
            if not tokens or tokens[0] in selector.end_tokens:
                break
        return merged([path[len(self._answer) :]], Origin.MODEL, [drawn_from] if samples else None)

    def advance(self, tokens: Sequence[int]) -> None:
        self._answer = (*self._answer, *tokens)
