"""The walk down a draft that all verifiers share. They differ in how they pick each token."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from headlong.core.batch import Scores
from headlong.core.draft import ROOT, Distribution, Draft
from headlong.sampling.distributions import Rng
from headlong.speculative.verifiers.base import GrowingAnswer, Verifier


def walk(
    draft: Draft,
    scores: Scores,
    answer: GrowingAnswer,
    pick: Callable[[int], int | None] = lambda node: None,
) -> list[int]:
    """Adds tokens for as long as the draft has a node for them. See Verifier.verify.

    `pick` gives the token that follows a node, or None for that of plain decoding. That one is an
    unbiased sample of the target whatever was drafted, and no lossless rule accepts more often if
    the draft comes without distributions.
    """
    path: list[int] = []
    node = ROOT
    while not answer.finished:
        if (token := pick(node)) is None:
            token = answer.choose(scores, node + 1)
        child = draft.child(node, token)
        answer.append(token, scores, node + 1, from_draft=child is not None)
        if child is None:
            break
        path.append(node := child)
    return path


@dataclass(frozen=True)
class TokenByToken(Verifier, ABC):
    """Compares the target's distribution with the drafter's, one position at a time."""

    def verify(self, draft: Draft, scores: Scores, answer: GrowingAnswer) -> list[int]:
        if (distributions := draft.distributions) is None:
            return walk(draft, scores, answer)
        rng = answer.rng()

        def pick(node: int) -> int | None:
            children = draft.children(node)
            if not children or (target := answer.distribution(scores, node + 1)) is None:
                return None
            drafted = [draft.tokens[child] for child in children]
            return self.pick(drafted, target, distributions[children[0]], rng)

        return walk(draft, scores, answer, pick)

    @abstractmethod
    def pick(
        self, drafted: Sequence[int], target: Distribution, drafter: Distribution, rng: Rng
    ) -> int | None:
        """One of the draft tokens, a token in their place, or None for that of plain decoding."""
