"""What the drafters that run a model need of it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

from headlong.core.batch import ModelRunner, Scores, Steps
from headlong.core.costs import CostCurve
from headlong.core.draft import Draft
from headlong.kvcache.sequence import CachedSequence
from headlong.speculative.drafter import DraftContext


class RoundStart(NamedTuple):
    """Where a round of drafting starts: `sequence.rows(unread)` scores the next token."""

    sequence: CachedSequence
    unread: Sequence[int]


class DraftModel(ABC):
    """One request's view of a cheaper model. Its scores are over the target's vocabulary."""

    @property
    @abstractmethod
    def costs(self) -> CostCurve:
        """Of its own passes."""

    @property
    def ready(self) -> bool:
        """False while a round would first have to pay for something, such as building the model."""
        return True

    def note_missed(self, seconds: float) -> None:  # noqa: B027
        """It would have saved this much time in this round, had it been ready."""

    def observe(self, draft: Draft, scores: Scores) -> None:  # noqa: B027
        """The target's scores: see Drafting."""

    def advance(self, tokens: Sequence[int]) -> None:  # noqa: B027
        """These tokens were added to the answer."""

    @abstractmethod
    def resume(self, context: DraftContext, answer: Sequence[int]) -> Steps[RoundStart | None]:
        """Starts a round after the answer so far, or returns None if it cannot draft now.

        The drafter may add any guesses to the sequence, and must call `pause` when it has done.
        """

    @abstractmethod
    def pause(self) -> None:
        """Ends a round, if one is open."""

    @abstractmethod
    def fork(self) -> Self:
        """Between rounds."""

    def close(self) -> None:
        self.pause()


class SelfDraftModel(DraftModel):
    """A cheaper form of the target. It reads the target's own keys, so it never reads a prompt."""

    _branch: CachedSequence | None = None

    @property
    @abstractmethod
    def runner(self) -> ModelRunner: ...

    def resume(self, context: DraftContext, answer: Sequence[int]) -> Steps[RoundStart | None]:
        yield from ()
        if context.prompt_rows:
            return None
        self._branch = context.sequence.branch(self.runner)
        return RoundStart(self._branch, context.unread)

    def pause(self) -> None:
        if self._branch is not None:
            self._branch.close()
            self._branch = None

    def fork(self) -> Self:
        return copy.copy(self)
