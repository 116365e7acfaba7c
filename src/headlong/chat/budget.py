"""Ends a model's reasoning when it has spent its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from headlong.core.request import Constraint, Vocabulary

# The opening may follow so many tokens of white space.
_MAX_LEAD = 2
# The closing may wait for three more bytes of a character, under a grammar, and for a line end.
_MAX_OVERRUN = 4


@dataclass(frozen=True)
class ReasoningBudget:
    """A `Constraint` around that of the answer, if there is one."""

    inner: Constraint | None
    tokens: int
    # Nothing, if the prompt has opened the reasoning.
    opening: list[int]
    closing: int
    # The token to put before it. Without the one that it was trained on, SmolLM3 writes nonsense.
    line_end: int | None
    # All tokens that end the reasoning.
    ends: frozenset[int]
    vocabulary: Vocabulary
    vocabulary_size: int

    def fresh(self) -> "ReasoningBudget":
        return replace(self, inner=self.inner and self.inner.fresh())

    @property
    def failure(self) -> str:
        return self.inner.failure if self.inner else ""

    def allowed(self, answer: Sequence[int]) -> npt.NDArray[np.bool_]:
        if due := self._due(answer):
            only = np.zeros(self.vocabulary_size, bool)
            only[due] = True
            return only
        return self.inner.allowed(answer) if self.inner else np.ones(self.vocabulary_size, bool)

    def permits(self, answer: Sequence[int]) -> bool:
        if answer and self._due(answer[:-1]) not in ([], [answer[-1]]):
            return False
        return self.inner is None or self.inner.permits(answer)

    def forced(self, answer: Sequence[int]) -> list[int]:
        return self._due(answer) or (self.inner.forced(answer) if self.inner else [])

    def _due(self, answer: Sequence[int]) -> list[int]:
        """The token that must come next, if any."""
        size = len(self.opening)
        ends = range(size, size + _MAX_LEAD + 1)
        start = next((end for end in ends if [*answer[end - size : end]] == self.opening), None)
        if start is None or not 0 <= len(answer) - start - self.tokens <= _MAX_OVERRUN:
            return []
        lead = self.vocabulary.decode(answer[: start - size])
        if lead.strip() or not self.ends.isdisjoint(answer[start:]):
            return []
        if self.inner and not self.inner.permits([*answer, self.closing]):
            return []
        if self.line_end is None or self.vocabulary.decode(answer[-1:]).endswith("\n"):
            return [self.closing]
        return [self.line_end]
