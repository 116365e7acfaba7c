"""A drafter that reads only the chunks of a long prompt that bear on its question."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from headlong.core.batch import Steps
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, model_option
from headlong.core.request import Request, shared_length
from headlong.kvcache.sequence import CachedSequence
from headlong.speculative.draft_models.assistant_model import AssistantModel
from headlong.speculative.draft_models.assistants import Assistants
from headlong.speculative.draft_models.base import DraftModel, RoundStart
from headlong.speculative.draft_models.fixed_shape import FixedShapeState
from headlong.speculative.drafter import DraftContext, DrafterState, DraftMethod
from headlong.speculative.target import Target

RAPID = (
    "Chen et al. (2025), RAPID: Long-Context Inference with Retrieval-Augmented Speculative "
    "Decoding"
)
# BM25's usual constants: how soon a word's count saturates, and how much a chunk's length matters.
_K1, _B = 1.2, 0.75


@dataclass(frozen=True)
class RapidDraft(DraftMethod):
    name = "rapid-draft"
    summary = (
        "The target itself, or a second model, drafts from a short prompt: the long one's two "
        "ends, and the chunks between that BM25 ranks highest for its end."
    )
    paper = RAPID
    gives_distributions = True

    model: str = model_option("A second model, in place of the target.")
    chunk: int = count_option(128, 1, 2**16, "The tokens in a chunk.")
    chunks: int = count_option(4, 1, 2**10, "How many chunks the drafter reads.")
    ends: int = count_option(48, 1, 2**16, "The tokens at each end. The last are the question.")
    length: int = count_option(4, 1, 32, "The tokens in a draft.")

    def prepare(self, request: Request, target: Target) -> None:
        if target.backend.encoder:
            raise HeadlongError(f"{self.name} needs a decoder-only model. Choose another draft.")
        if self.model:
            target.supplies.of(Assistants).get(self.model)

    def start(self, request: Request, target: Target) -> DrafterState:
        prompt = retrieved(request.prompt, self.chunk, self.chunks, self.ends)
        model: DraftModel = _ShortTarget(prompt, target)
        if self.model:
            short = replace(request, prompt=prompt, input=prompt)
            model = AssistantModel(target.supplies.of(Assistants).get(self.model), short, target)
        return FixedShapeState(request, model, self.length, 1)


def retrieved(prompt: Sequence[int], size: int, count: int, ends: int) -> list[int]:
    """The chunks stay in their order. Tokens are BM25's words."""
    middle, question = prompt[ends:-ends], set(prompt[-ends:])
    if len(middle) <= size * count:
        return list(prompt)
    chunks = [middle[at : at + size] for at in range(0, len(middle), size)]
    counts = [Counter(token for token in chunk if token in question) for chunk in chunks]
    holders = Counter(token for found in counts for token in found)

    def score(at: int) -> float:
        damping = _K1 * (1 - _B + _B * len(chunks[at]) * len(chunks) / len(middle))
        return sum(
            math.log((len(chunks) + 1) / (holders[token] + 0.5)) * times / (times + damping)
            for token, times in counts[at].items()
        )

    best = sorted(sorted(range(len(chunks)), key=score, reverse=True)[:count])
    return [*prompt[:ends], *(token for at in best for token in chunks[at]), *prompt[-ends:]]


class _ShortTarget(DraftModel):
    """The target's own decoder, on a sequence of its own."""

    def __init__(self, prompt: Sequence[int], target: Target) -> None:
        super().__init__(target, _ShortTarget, 1.0, 1.0)
        self._prompt = prompt
        self._sequence: CachedSequence | None = None

    def resume(self, context: DraftContext, answer: Sequence[int]) -> Steps[RoundStart | None]:
        sequence = self._sequence = self._sequence or context.sequence.sibling()
        tokens = [*self._prompt, *answer]
        sequence.roll_back(shared_length(sequence.tokens, tokens[:-1]))
        uncached = yield from sequence.prefill(tokens[len(sequence.tokens) :], leave_last=True)
        return RoundStart(sequence, uncached)

    def pause(self) -> None:
        """Its next round drops the guesses that were wrong."""

    def close(self) -> None:
        if self._sequence:
            self._sequence.close()
