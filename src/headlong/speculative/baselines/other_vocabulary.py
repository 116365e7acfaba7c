"""Chains from a draft model whose tokenizer is not the target's."""

from dataclasses import dataclass

from headlong.core.batch import Steps
from headlong.core.draft import Draft, Origin
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, text_option
from headlong.core.request import Request
from headlong.speculative.draft_models.assistant_model import AssistantModel
from headlong.speculative.draft_models.assistants import Assistant, Assistants, names_checkpoint
from headlong.speculative.draft_models.base import RoundStart
from headlong.speculative.draft_models.retokenize import continuation, retokenize
from headlong.speculative.draft_models.rounds import ChainState, DraftModelState
from headlong.speculative.drafter import DraftContext, DrafterState, DraftMethod
from headlong.speculative.target import Target


@dataclass(frozen=True)
class _OtherVocabulary(DraftMethod):
    paper = (
        "Timor et al. (2025), Accelerating LLM Inference with Lossless Speculative Decoding "
        "Algorithms for Heterogeneous Vocabularies"
    )

    model: str = text_option("", "The draft model: a folder or a hub name.")
    length: int = count_option(5, 1, 128, "The tokens that it writes for a draft.")

    def prepare(self, request: Request, target: Target) -> None:
        if not names_checkpoint(self.model):
            raise HeadlongError(
                f"{self.name} needs a second model: {self.name}:model=FOLDER, or a hub name with "
                "its owner."
            )
        self.assistant(target)

    def assistant(self, target: Target) -> Assistant:
        return target.supplies.of(Assistants).get(self.model)


@dataclass(frozen=True)
class TokenIntersection(_OtherVocabulary):
    name = "tli"
    summary = (
        "A draft model with another tokenizer writes a chain of the tokens that both vocabularies "
        "have. When sampling, it draws with the target's own random numbers."
    )

    def start(self, request: Request, target: Target) -> DrafterState:
        return ChainState(
            request, AssistantModel(self.assistant(target), request, target), self.length
        )


@dataclass(frozen=True)
class StringMatch(_OtherVocabulary):
    name = "slem"
    summary = (
        "A draft model with another tokenizer writes its likeliest tokens, and their text is "
        "tokenised for the target."
    )

    def prepare(self, request: Request, target: Target) -> None:
        super().prepare(request, target)
        if self.assistant(target).target_tokenizer is None:
            raise HeadlongError(
                "slem needs the target's tokenizer, and there is none beside its files. Choose "
                "another draft."
            )

    def start(self, request: Request, target: Target) -> DrafterState:
        return _StringMatchState(request, self.assistant(target), target, self.length)


class _StringMatchState(DraftModelState):
    model: AssistantModel

    def __init__(self, request: Request, assistant: Assistant, target: Target, length: int) -> None:
        super().__init__(request, AssistantModel(assistant, request, target, own_scores=True))
        assert assistant.target_tokenizer is not None
        self._ours, self._theirs = assistant.tokenizer, assistant.target_tokenizer
        self._length = length

    def grow(self, context: DraftContext, start: RoundStart) -> Steps[Draft]:
        sequence, uncached = start
        written: list[int] = []
        while len(written) < min(self._length, context.depth):
            token = (yield sequence.rows(uncached)).best(0)
            sequence.accept()
            if token in self._ours.special_tokens:
                break
            written.append(token)
            uncached = [~token]
        recoded = retokenize(self.model.token_ids, written, self._ours, self._theirs)
        return Draft.chain(continuation(recoded, self._theirs)[: context.depth], Origin.MODEL)
