"""A closing phrase that is written in advance, so that the end token does not come too soon."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, number_option, text_option
from headlong.diffusion.rules import ScoreRule
from headlong.diffusion.state import DenoisingState, Weigh
from headlong.search.context import RequestContext


@dataclass(frozen=True)
class SuffixAnchor(ScoreRule):
    name = "suffix-anchor"
    summary = (
        "Writes a phrase near the end of the answer, and lowers the confidence of the masks close "
        "to it, less so as the answer fills. The formula is ours: a factor of 1 - strength "
        "exp(-distance / reach) times the share of masks that are left."
    )
    paper = "Suffix-Anchored Confidence Modulation (2026)"

    text: str = text_option(" The answer is", "The phrase.")
    after: int = count_option(8, 0, 2**16, "The masks that follow it.")
    strength: float = number_option(0.9, 0, 1, "The share of confidence that its neighbours lose.")
    reach: float = number_option(4.0, 0.01, 1e6, "The distance over which that fades.")

    def start(self, context: RequestContext) -> Callable[[DenoisingState], Weigh]:
        masking, tokens = context.target.backend.masking, context.services.encode(self.text)
        assert masking is not None
        if masking.block or masking.fills_gaps:
            raise HeadlongError(f"{self.name} needs a model that sees a whole answer, like LLaDA.")
        if not 0 < len(tokens) < context.request.max_new_tokens - self.after:
            raise HeadlongError(
                f"{self.name} needs a text, and masks before it. Raise max_new_tokens."
            )
        if masking.token in tokens or max(tokens) >= context.target.backend.vocabulary_size:
            raise HeadlongError(f"The text of {self.name} has a token that the model cannot write.")

        def prepare(canvas: DenoisingState) -> Weigh:
            end = canvas.end - self.after
            first = end - len(tokens)
            canvas.state = (*canvas.state[:first], *tokens, *canvas.state[end:])
            masks = len(canvas.masks())

            def weigh(position: int, confidence: float, left: int) -> float:
                distance = max(first - 1 - position, position - end)
                loss = self.strength * math.exp(-distance / self.reach) * left / masks
                return confidence * (1 - loss)

            return weigh

        return prepare
