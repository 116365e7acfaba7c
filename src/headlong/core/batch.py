"""The one call that a model answers: flat rows in, scores out."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

Floats: TypeAlias = npt.NDArray[np.float32]
Tokens: TypeAlias = npt.NDArray[np.intp]

GIVEN = -1


class Scores(Protocol):
    """What the model makes of one sequence's output rows, numbered from 0."""

    def best(self, row: int) -> int:
        """The token with the highest logit; the lowest id among equals."""

    def top(self, row: int, count: int) -> list[tuple[int, float]]:
        """The best tokens and their logits, best first."""

    def logits(self, row: int) -> Floats:
        """All logits, in an array that the caller may change."""

    def log_sum_exp(self, row: int) -> float:
        """What to subtract from a logit to get a log-probability."""


class ModelRunner(Protocol):
    """An encoder or a decoder."""

    def run(self, batch: Sequence["SequenceRows"]) -> Sequence[Scores]:
        """One pass over the rows of several sequences."""


@dataclass(slots=True)
class SequenceRows:
    """One sequence's share of a pass.

    Row i embeds `tokens[i]` at `positions[i]`, and writes its keys to the cache at `slots[i]`. It
    then sees the slots `table[:prefixes[i]]`, followed by `table[j]` for each j in `extras[i]`, in
    rising order. All keys of a pass are written before any is read, so a row can see itself and
    other new rows. A decoder's rows also see all of `source`, the slots that its encoder filled.
    The last `outputs` rows get scores. `owner` stands for the sequence: a back end that keeps
    state outside the slots keeps it for as long as that object lives.

    On the native engine, a row whose token is GIVEN takes the next of `vectors` as its embedding.
    A trained drafter's stack may instead read a vector beside each token.
    """

    runner: ModelRunner
    tokens: Sequence[int]
    positions: Sequence[int]
    slots: Sequence[int]
    table: Sequence[int]
    prefixes: Sequence[int]
    extras: Sequence[Sequence[int]]
    source: Sequence[int] = ()
    outputs: int = 0
    owner: object = None
    vectors: Floats | None = None
    # An entry of the table that is not new has its own number as its position, except that the
    # last of them may be the earlier nodes of a tree. These are their positions.
    side_positions: Sequence[int] = ()
    # On the native engine: more rows of the same pass, each with a table of its own. Their scores
    # follow.
    siblings: Sequence["SequenceRows"] = ()

    @property
    def parts(self) -> Sequence["SequenceRows"]:
        return (self, *self.siblings)


Value = TypeVar("Value")
# Work that needs a model: it yields rows, is sent their scores, and returns a value.
Steps: TypeAlias = Generator[SequenceRows, Scores, Value]
