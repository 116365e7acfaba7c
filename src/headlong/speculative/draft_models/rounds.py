"""What the drafters that run a draft model share: its rounds, its distributions, and a chain."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from headlong.core.batch import Floats, Scores, Steps
from headlong.core.draft import NO_DRAFT, Draft, Origin
from headlong.core.request import Request
from headlong.sampling.selector import TokenSelector
from headlong.speculative.draft_models.base import DraftModel, RoundStart
from headlong.speculative.drafter import DraftContext, DrafterState

# Whether a chain goes on, given the distribution that its last token came from.
GoesOn = Callable[[Floats], bool]


class DraftSampler:
    """Turns a draft model's scores into tokens, under the request's options."""

    def __init__(self, request: Request) -> None:
        self._selector = TokenSelector(request)
        self.top_choices = self._selector.top_choices
        # These need no row: the row before an end token yields it.
        self.end_tokens = self._selector.end_tokens

    def beliefs(self, scores: Scores, row: int, answer: Sequence[int]) -> Floats:
        """The distribution that would be sampled; for a greedy request, that at temperature 1.

        The row must allow some token.
        """
        logits = self._selector.processed(scores, row, answer)
        if sampler := self._selector.sampler:
            tokens, scaled = sampler.candidates(logits)
            weights = np.zeros_like(logits)
            weights[tokens] = np.exp(scaled)
        else:
            weights = np.exp(logits - logits.max())
        weights /= weights.sum()
        return weights

    def chain(
        self, start: RoundStart, answer: Sequence[int], length: int, goes_on: GoesOn | None = None
    ) -> Steps[Draft]:
        sequence, uncached = start
        trunk = list(answer)
        while len(trunk) < len(answer) + length:
            scores = yield sequence.rows(uncached)
            sequence.accept()
            uncached = [token for token, _ in self.top_choices(scores, 0, trunk, 1)]
            if not uncached or uncached[0] in self.end_tokens:
                break
            stops = goes_on is not None and not goes_on(self.beliefs(scores, 0, trunk))
            trunk += uncached
            if stops:
                break
        return Draft.chain(trunk[len(answer) :], Origin.MODEL)


class DraftModelState(DrafterState):
    """Runs a round of its model for each draft."""

    def __init__(self, request: Request, model: DraftModel) -> None:
        self.sampler = DraftSampler(request)
        self.model = model
        self.answer: list[int] = []

    @abstractmethod
    def grow(self, context: DraftContext, start: RoundStart) -> Steps[Draft]: ...

    def idle(self, context: DraftContext) -> Draft:
        """The draft while the model cannot run."""
        return NO_DRAFT

    def propose(self, context: DraftContext) -> Steps[Draft]:
        try:
            start = (yield from self.model.resume(context, self.answer)) if context.depth else None
            return self.idle(context) if start is None else (yield from self.grow(context, start))
        finally:
            self.model.pause()

    def observe(self, draft: Draft, scores: Scores) -> None:
        self.model.observe(draft, scores)

    def advance(self, tokens: Sequence[int]) -> None:
        self.answer += tokens
        self.model.advance(tokens)

    def close(self) -> None:
        self.model.close()


class ChainState(DraftModelState):
    def __init__(
        self, request: Request, model: DraftModel, length: int, goes_on: GoesOn | None = None
    ) -> None:
        super().__init__(request, model)
        self.length, self.goes_on = length, goes_on

    def grow(self, context: DraftContext, start: RoundStart) -> Steps[Draft]:
        return self.sampler.chain(start, self.answer, min(self.length, context.depth), self.goes_on)
