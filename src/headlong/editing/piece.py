"""A part of a document that one answer replaces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headlong.core.result import Stats
from headlong.editing.blocks import ProseBlock

EMPTY = "The answer is empty."
MARKUP = "The answer would change the markup."


class UnusableError(Exception):
    """An answer must not reach the file. The message says why."""


class PieceAnswer(NamedTuple):
    """The text has U+FFFD where the model wrote its token for an unknown character."""

    text: str
    cut_off: bool = False
    # The mean over its tokens, if that was asked for.
    logprob: float | None = None
    # None if it was known from an earlier run.
    stats: Stats | None = None


class Objection(NamedTuple):
    """A part of the document that stays as it is, although the answer differs."""

    start: int
    end: int
    answer: str
    reason: str


@dataclass(frozen=True)
class Revision:
    """The text that replaces a piece."""

    text: str
    # Changes that are no corrections.
    dropped: tuple[Objection, ...] = ()
    # Sentences of which the answer says nothing that can be used.
    unanswered: tuple[Objection, ...] = ()
    # If the answer only altered facts: the same piece with stand-ins for them, to ask again.
    second_try: "Piece | None" = None

    @property
    def unanswered_length(self) -> int:
        return sum(part.end - part.start for part in self.unanswered)


@dataclass(frozen=True)
class Piece:
    start: int
    end: int
    # The text as the model gets it, which is also the prediction.
    shown: str
    prompt: object
    # Takes the model's answer, and may raise UnusableError.
    rewrite: Callable[[str], Revision]
    # Its sentences as pieces, if it has several.
    split: Callable[[], list["Piece"]] = list
    block: ProseBlock | None = None
    # The anchors within it.
    anchors: Sequence[tuple[int, int]] = ()
