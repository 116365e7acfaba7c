"""Guesses that come likeliest first."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from headlong.core.batch import Scores
from headlong.core.draft import NO_DRAFT, Draft, Origin


class DraftNode(NamedTuple):
    token: int
    # The number of an earlier guess, or ROOT.
    parent: int
    origin: Origin
    # That the guess is right if its parent is, and that it is right with all its ancestors.
    probability: float
    chance: float


class Retriever(ABC):
    """One request's source of guesses that needs no pass. See Drafting for the other methods."""

    @abstractmethod
    def guesses(self, depth: int) -> Iterator[DraftNode]:
        """The tree of continuations, at most `depth` deep, likeliest node first."""

    def observe(self, draft: Draft, scores: Scores) -> None:  # noqa: B027
        pass

    @abstractmethod
    def advance(self, token: int) -> None: ...

    @abstractmethod
    def fork(self) -> Self: ...

    @abstractmethod
    def imagine(self) -> Self:
        """A fork for tokens that are only guesses. It learns nothing, and needs no closing."""

    def close(self) -> None:  # noqa: B027
        pass


def as_draft(guesses: Sequence[DraftNode]) -> Draft:
    if not guesses:
        return NO_DRAFT
    tokens, parents, origins, probabilities, _ = zip(*guesses, strict=True)
    return Draft(tokens, parents, origins, probabilities).depth_first()
