"""A user's own drafter."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from headlong.core import checks, custom
from headlong.core.draft import Origin
from headlong.core.request import Request
from headlong.speculative.drafter import (
    MAX_DRAFT_TOKENS,
    DrafterState,
    DraftMethod,
    RetrieverState,
    SearchSources,
)
from headlong.speculative.nodes import DraftNode, Retriever
from headlong.speculative.target import Target

# Only a search asks how likely a guess is.
_BELIEF = 0.9


@dataclass(frozen=True)
class CustomDrafter(DraftMethod):
    name = "own"

    drafter: custom.Drafter
    # Given the answer so far.
    context: Callable[[Sequence[int]], custom.Context]

    def sources(self, request: Request, target: Target) -> SearchSources:
        return SearchSources(lambda: _CustomRetriever(self))

    def start(self, request: Request, target: Target) -> DrafterState:
        return RetrieverState(_CustomRetriever(self), MAX_DRAFT_TOKENS)


class _CustomRetriever(Retriever):
    def __init__(self, own: CustomDrafter) -> None:
        self._own = own
        self._path: tuple[int, ...] = ()

    def guesses(self, depth: int) -> Iterator[DraftNode]:
        context = self._own.context(self._path)
        guess: object = self._own.drafter.guess(context)
        name = f"{type(self._own.drafter).__name__}'s guess"
        if isinstance(guess, str):
            guess = context.encode(checks.text(name, guess))
        elif isinstance(guess, np.ndarray | range):
            guess = np.asarray(guess).tolist()
        for node, token in enumerate(
            checks.token_ids(name, () if guess is None else guess)[:depth]
        ):
            yield DraftNode(token, node - 1, Origin.PREDICTION, _BELIEF, _BELIEF ** (node + 1))

    def advance(self, token: int) -> None:
        self._path = (*self._path, token)

    def fork(self) -> Self:
        return copy.copy(self)
