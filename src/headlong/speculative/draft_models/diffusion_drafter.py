"""A diffusion model drafts for a causal one."""

from collections.abc import Sequence
from dataclasses import dataclass

from headlong.core.batch import Steps
from headlong.core.draft import NO_DRAFT, Draft
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, model_option
from headlong.core.request import Request
from headlong.kvcache.bidirectional import BidirectionalCache
from headlong.speculative.draft_models.assistants import Assistant, Assistants, names_checkpoint
from headlong.speculative.draft_models.paths import DraftPaths
from headlong.speculative.drafter import DraftContext, DrafterState, DraftMethod
from headlong.speculative.target import Target


@dataclass(frozen=True)
class SpecDiff(DraftMethod):
    name = "specdiff"
    summary = (
        "A diffusion model with the target's tokenizer writes the whole draft in a few passes. Our "
        "choice: each pass fills the next stretch from the left, which keeps the ratio test exact."
    )
    paper = (
        "Christopher et al. (2025), Speculative Diffusion Decoding: Accelerating Language "
        "Generation through Diffusion"
    )
    gives_distributions = True

    model: str = model_option("The diffusion model.")
    length: int = count_option(16, 1, 256, "The tokens in a draft.")
    steps: int = count_option(1, 1, 256, "The passes that write it.")

    def prepare(self, request: Request, target: Target) -> None:
        self._assistant(target)

    def start(self, request: Request, target: Target) -> DrafterState:
        return _SpecDiffState(self, self._assistant(target), request)

    def _assistant(self, target: Target) -> Assistant:
        assistants = target.supplies.of(Assistants)
        found = assistants.find(self.model) if names_checkpoint(self.model) else None
        masking = found.backend.masking if isinstance(found, Assistant) else None
        if not isinstance(found, Assistant) or masking is None or masking.fills_gaps:
            raise HeadlongError("specdiff needs a diffusion model, as in specdiff:model=NAME.")
        if not found.mapped.tokens.same_ids:
            raise HeadlongError("The model of specdiff must have the target's tokenizer.")
        return found


class _SpecDiffState(DrafterState):
    def __init__(self, options: SpecDiff, assistant: Assistant, request: Request) -> None:
        masking = assistant.backend.masking
        assert masking is not None
        self._options, self._assistant, self._request = options, assistant, request
        self._cache = BidirectionalCache(
            assistant.mapped, masking, assistant.slots, len(request.prompt)
        )
        self._answer: list[int] = []

    def propose(self, context: DraftContext) -> Steps[Draft]:
        cache, options, assistant = self._cache, self._options, self._assistant
        known, mask = [*self._request.prompt, *self._answer], cache.masking.token or 0
        end = len(known) + min(options.length, context.depth)
        size = cache.block_around(end - 1).stop
        if size > assistant.longest_text or max(known) >= assistant.backend.vocabulary_size:
            return NO_DRAFT
        chain = DraftPaths(self._request, self._answer, context.sampling)
        stretch, going = -(-options.length // options.steps), True
        while going and (first := len(known) + len(chain.tokens[0])) < end:
            state = (*known, *chain.tokens[0], *[mask] * (size - first))
            span = range(first, min(first + stretch, end))
            view = cache.exact_view(state, span)
            cache.forget_from(len(known))
            scores = yield cache.rows([state], [span], view)
            going = all(chain.extend(scores, row) for row in range(len(span)))
        return chain.draft()

    def advance(self, tokens: Sequence[int]) -> None:
        self._answer += tokens

    def close(self) -> None:
        self._cache.close()
