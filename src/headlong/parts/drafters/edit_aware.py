"""Drafters that copy from the input, the prediction and the answer so far, across edits."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self, TypeAlias

from headlong.core.draft import Draft
from headlong.core.request import Request
from headlong.parts.copying.aligner import Aligner
from headlong.parts.copying.odds import Odds
from headlong.parts.drafter import MOST_DRAFT_TOKENS, Drafter, Drafting, Experience, Room
from headlong.parts.guesses import Guess, as_draft, worth_their_rows
from headlong.parts.method import count_option

Sizing: TypeAlias = Callable[[Iterator[Guess], Room], list[Guess]]


@dataclass(frozen=True)
class Copy(Drafter):
    name = "copy"
    summary = (
        "Copies from the prediction, the input and the answer so far. After an edit it offers "
        "substitution, insertion and deletion as branches of one tree of a fixed size."
    )

    length: int = count_option(11, 1, MOST_DRAFT_TOKENS, "The tokens in a draft.")

    def start(self, request: Request, experience: Experience) -> Drafting:
        return _Copying(request, experience, lambda guesses, _: list(islice(guesses, self.length)))


@dataclass(frozen=True)
class Auto(Drafter):
    name = "auto"
    summary = (
        "The default. Guesses as copy does, and sizes each draft from the measured cost of a pass "
        "and the acceptance so far."
    )

    def start(self, request: Request, experience: Experience) -> Drafting:
        return _Copying(request, experience, worth_their_rows)


class _Copying(Drafting):
    def __init__(self, request: Request, experience: Experience, sizing: Sizing) -> None:
        self._aligner = Aligner(request, experience.of(Odds))
        self._sizing = sizing

    def propose(self, room: Room) -> Draft:
        guesses = islice(self._aligner.guesses(room.depth), MOST_DRAFT_TOKENS)
        return as_draft(self._sizing(guesses, room))

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._aligner.advance(token)

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._aligner = self._aligner.fork()
        return forked
