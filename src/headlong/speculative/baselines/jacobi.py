"""Fixed-point iteration: the target's predictions along one draft are the next draft."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from headlong.core.batch import Scores
from headlong.core.draft import Distribution, Draft, DraftSampling, Origin
from headlong.core.method import count_option
from headlong.core.request import Request
from headlong.sampling.distributions import Rng, RngStream, distribution_of, point_mass
from headlong.sampling.selector import TokenSelector
from headlong.speculative.drafter import MAX_DRAFT_TOKENS, DraftContext, DrafterState, DraftMethod
from headlong.speculative.target import Target

_PARALLEL_DECODING = (
    "Santilli et al. (2023), Accelerating Transformer Inference for Translation via Parallel "
    "Decoding"
)
# Each token of a sampled window holds a number for every token of the vocabulary.
_MAX_WINDOW = 128


@dataclass(frozen=True)
class Jacobi(DraftMethod):
    name = "pj"
    summary = (
        "Parallel Jacobi decoding: drafts the whole answer, up to 1,024 tokens at a time, and "
        "updates every token in each pass. It starts from repeats of the last token, not padding."
    )
    paper = _PARALLEL_DECODING

    def start(self, request: Request, target: Target) -> DrafterState:
        return _JacobiState(request, target, lambda done: _rest_of_block(done, MAX_DRAFT_TOKENS))


@dataclass(frozen=True)
class BlockJacobi(DraftMethod):
    name = "pgj"
    summary = "Parallel Gauss-Seidel Jacobi decoding: as pj, one block at a time."
    paper = _PARALLEL_DECODING

    block: int = count_option(3, 1, MAX_DRAFT_TOKENS, "The tokens in a block.")

    def start(self, request: Request, target: Target) -> DrafterState:
        return _JacobiState(request, target, lambda done: _rest_of_block(done, self.block))


@dataclass(frozen=True)
class HybridJacobi(BlockJacobi):
    name = "hgj"
    summary = "Hybrid Gauss-Seidel Jacobi decoding: as pgj up to a length, then one token a pass."

    until: int = count_option(0, 0, 2**20, "Where the blocks end; 0 is the input's length.")

    def start(self, request: Request, target: Target) -> DrafterState:
        end = self.until or len(request.input) - request.focus
        return _JacobiState(
            request, target, lambda done: min(_rest_of_block(done, self.block), end - done - 1)
        )


@dataclass(frozen=True)
class SpeculativeJacobi(DraftMethod):
    name = "sjd"
    summary = (
        "Speculative Jacobi decoding: samples a sliding window of draft tokens from the last "
        "pass's distributions, for the verifier rejection. With exact it uses the target's random "
        "numbers."
    )
    paper = (
        "Teng et al. (2025), Accelerating Auto-regressive Text-to-Image Generation with "
        "Training-free Speculative Jacobi Decoding"
    )
    gives_distributions = True

    window: int = count_option(8, 1, _MAX_WINDOW, "The tokens in a draft.")

    def start(self, request: Request, target: Target) -> DrafterState:
        return _SpeculativeJacobiState(request, target, lambda done: self.window)


def _rest_of_block(done: int, block: int) -> int:
    """Without its last token, which needs no row: the row before it yields it."""
    return block - done % block - 1


class _JacobiState(DrafterState):
    def __init__(self, request: Request, target: Target, size: Callable[[int], int]) -> None:
        """`size` gives the draft length from the length of the answer."""
        self._request = request
        self._vocabulary_size = target.backend.vocabulary_size
        self._size = size
        self._selector = TokenSelector(request)
        self._answer: list[int] = []
        self._iterate: list[int] = []

    def propose(self, context: DraftContext) -> Draft:
        count = self._count(context)
        iterate = self._iterate[:count]
        iterate += (iterate or [context.uncached[-1]])[-1:] * (count - len(iterate))
        return Draft.chain(iterate, Origin.MODEL)

    def observe(self, draft: Draft, scores: Scores) -> None:
        self._iterate = []
        for row in range(len(draft) + 1):
            before = [*self._answer, *draft.tokens[:row]]
            if not (choices := self._selector.top_choices(scores, row, before, 1)):
                break
            self._iterate.append(choices[0][0])

    def advance(self, tokens: Sequence[int]) -> None:
        self._answer = [*self._answer, *tokens]
        self._iterate = self._iterate[len(tokens) :]

    def _count(self, context: DraftContext) -> int:
        return max(0, min(self._size(len(self._answer)), context.depth))


class _SpeculativeJacobiState(_JacobiState):
    """Keeps distributions between passes, never tokens: one that has been verified is biased."""

    _distributions: Sequence[Distribution] = ()
    _sampling = False

    def propose(self, context: DraftContext) -> Draft:
        self._sampling = (
            context.sampling is not DraftSampling.ANY and self._selector.sampler is not None
        )
        if not self._sampling:
            return super().propose(context)
        count = self._count(context)
        rng = Rng(self._request.seed, RngStream.DRAFTER, len(self._answer))
        distributions = list(self._distributions[:count])
        iterate = [rng.draw(distribution) for distribution in distributions]
        filler, missing = (iterate or context.uncached)[-1], count - len(iterate)
        iterate += [filler] * missing
        distributions += [point_mass(filler, self._vocabulary_size)] * missing
        return replace(Draft.chain(iterate, Origin.MODEL), distributions=distributions)

    def observe(self, draft: Draft, scores: Scores) -> None:
        if not self._sampling:
            super().observe(draft, scores)
            return
        self._distributions = found = list[Distribution]()
        for row in range(len(draft) + 1):
            before = [*self._answer, *draft.tokens[:row]]
            if (distribution := distribution_of(self._selector, scores, row, before)) is None:
                break
            found.append(distribution)

    def advance(self, tokens: Sequence[int]) -> None:
        super().advance(tokens)
        self._distributions = self._distributions[len(tokens) :]
