"""Verifiers decide how much of a draft stands."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

from headlong.core.draft import ROOT, Draft
from headlong.core.rows import Scores
from headlong.parts.method import Guarantee, Method, Role


class GrowingAnswer(Protocol):
    @property
    def finished(self) -> bool: ...

    def choose(self, scores: Scores, row: int) -> int:
        """The token that plain decoding would add next, given that row's scores."""

    def append(self, token: int, scores: Scores, row: int, *, from_draft: bool) -> None: ...


@dataclass(frozen=True)
class Verifier(Method, ABC):
    role = Role.VERIFIER

    @abstractmethod
    def verify(self, draft: Draft, scores: Scores, answer: GrowingAnswer) -> list[int]:
        """Adds the accepted nodes' tokens to the answer, and one more unless it has finished.

        Row 0 of the scores follows the root, and row i + 1 follows node i. Returns the nodes.
        """


@dataclass(frozen=True)
class ExactMatch(Verifier):
    name = "exact"
    guarantee = Guarantee.SAME_TOKENS
    summary = (
        "Keeps a guess only if it is the token that plain decoding would choose, greedy or "
        "sampled with the same seed."
    )

    def verify(self, draft: Draft, scores: Scores, answer: GrowingAnswer) -> list[int]:
        path: list[int] = []
        node = ROOT
        while not answer.finished:
            token = answer.choose(scores, node + 1)
            child = draft.child(node, token)
            answer.append(token, scores, node + 1, from_draft=child is not None)
            if child is None:
                break
            path.append(node := child)
        return path
