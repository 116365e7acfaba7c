"""Chains from a draft model whose tokenizer is not the target's."""

from dataclasses import dataclass

import numpy as np

from headlong.core.batch import Steps
from headlong.core.draft import NO_DRAFT, ROOT, Draft, DraftSampling, Origin
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, text_option
from headlong.core.request import Request
from headlong.sampling.distributions import Rng, RngStream
from headlong.speculative.draft_models.assistant_model import AssistantModel
from headlong.speculative.draft_models.assistants import Assistant, Assistants, names_checkpoint
from headlong.speculative.draft_models.base import RoundStart
from headlong.speculative.draft_models.retokenize import continuation, retokenize
from headlong.speculative.draft_models.rounds import ChainState, DraftModelState
from headlong.speculative.drafter import DraftContext, DrafterState, DraftMethod
from headlong.speculative.target import Target
from headlong.speculative.trees import DraftTrie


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
                f"{self.name} needs the target's tokenizer, and there is none beside its files. "
                "Choose another draft."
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


@dataclass(frozen=True)
class StringRejection(StringMatch):
    name = "slrs"
    summary = (
        "A draft model with another tokenizer drafts one target token, whose probability is the "
        "sum over all of its spellings. With the verifier rejection, this is SLRS."
    )
    gives_distributions = True

    length: int = count_option(2, 1, 4, "The most tokens of its own in one spelling.")
    width: int = count_option(4, 1, 8, "It samples among so many of its likeliest tokens.")

    def start(self, request: Request, target: Target) -> DrafterState:
        return _StringRejectionState(request, self.assistant(target), target, self)


class _StringRejectionState(_StringMatchState):
    def __init__(
        self, request: Request, assistant: Assistant, target: Target, method: StringRejection
    ) -> None:
        super().__init__(request, assistant, target, method.length)
        self._request, self._width = request, method.width

    def grow(self, context: DraftContext, start: RoundStart) -> Steps[Draft]:
        firsts = np.zeros(context.vocabulary_size)
        for spelling, probability in (yield from self._spellings(start)):
            recoded = retokenize(self.model.token_ids, spelling, self._ours, self._theirs)
            for token in continuation(recoded, self._theirs)[:1]:
                if token < len(firsts):
                    firsts[token] += probability
        if not firsts.any():
            return NO_DRAFT
        if context.sampling is DraftSampling.ANY or not self._request.options.temperature:
            return Draft.chain([int(firsts.argmax())], Origin.MODEL)
        firsts /= firsts.sum()
        token = Rng(self._request.seed, RngStream.DRAFTER, len(self.answer)).draw(firsts)
        return Draft([token], [ROOT], [Origin.MODEL], distributions=[firsts])

    def _spellings(self, start: RoundStart) -> Steps[list[tuple[list[int], float]]]:
        """All that it could sample, with their probabilities. Each level takes a pass."""
        sequence, uncached = start
        yield from sequence.prefill(uncached[:-1])
        tree, ended = DraftTrie(), list[tuple[list[int], float]]()
        level = [(ROOT, list[int](), 1.0)]
        for _ in range(self._length):
            sequence.roll_back(len(sequence.tokens))
            scores = yield sequence.rows(uncached[-1:], tree.draft())
            parents, level = level, []
            for node, spelling, probability in parents:
                tokens, logits = zip(*scores.top(node + 1, self._width), strict=True)
                scaled = (np.array(logits) - logits[0]) / (self._request.options.temperature or 1)
                shares = probability * np.exp(scaled) / np.exp(scaled).sum()
                for token, share in zip(tokens, shares, strict=True):
                    if token in self._ours.special_tokens:
                        ended.append((spelling, share))
                    else:
                        child = tree.add(node, ~token, Origin.MODEL)
                        level.append((child, [*spelling, token], share))
        return ended + [(spelling, probability) for _, spelling, probability in level]
