"""Draft nodes with their chances of being accepted, and the sources that need no model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from headlong.core.batch import Scores
from headlong.core.draft import NO_DRAFT, ROOT, Draft, Origin


class DraftNode(NamedTuple):
    token: int
    # The number of an earlier node, or ROOT.
    parent: int
    origin: Origin
    # That it is accepted if its parent is, and that its whole path is accepted.
    probability: float
    chance: float


class Retriever(ABC):
    """One request's source of drafts that runs no model. DrafterState explains the methods."""

    @abstractmethod
    def guesses(self, depth: int) -> Iterator[DraftNode]:
        """The tree of continuations, at most `depth` deep, likeliest node first."""

    def observe(self, draft: Draft, scores: Scores) -> None:  # noqa: B027
        pass

    @abstractmethod
    def advance(self, token: int) -> None: ...

    @abstractmethod
    def fork(self) -> Self:
        """A fork to follow unverified tokens. It learns nothing, and needs no closing."""

    def close(self) -> None:  # noqa: B027
        pass


def reordered(nodes: Sequence[DraftNode], order: Sequence[int]) -> list[DraftNode]:
    renumbered = {ROOT: ROOT} | {node: index for index, node in enumerate(order)}
    return [nodes[node]._replace(parent=renumbered[nodes[node].parent]) for node in order]


def as_draft(nodes: Sequence[DraftNode]) -> Draft:
    if not nodes:
        return NO_DRAFT
    tokens, parents, origins, probabilities, _ = zip(*nodes, strict=True)
    return Draft(tokens, parents, origins, probabilities).depth_first()
