"""What a way of drafting has lately cost, and what it has brought."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from headlong.core.costs import CostCurve
from headlong.speculative.nodes import DraftNode

# A round's passes: for each, the curve of its stack and one request's rows.
Work: TypeAlias = list[tuple[CostCurve, int]]

# The share of a running mean that one round makes up.
_RATE = 0.03
# The first passes of a stack are slow for reasons of their own.
_TRIAL_ROUNDS = 6


def seconds_for(work: Work, requests: int) -> float:
    return sum(curve.seconds(requests * rows) for curve, rows in work)


@dataclass
class ProposerStats:
    """Running means of a round's work, and of the rows and tokens of the pass that follows.

    Work is priced only when it is asked about, so that it follows the machine and the batch.
    """

    rows: float = 4.0
    tokens: float = 2.5
    _rounds: int = 0
    _passes_and_rows: dict[CostCurve, tuple[float, float]] = field(default_factory=dict)

    @property
    def known(self) -> bool:
        return self._rounds >= _TRIAL_ROUNDS

    def pace(self, costs: CostCurve, requests: int) -> float:
        """The seconds for a token, if a model with these costs checks the drafts."""
        seconds = costs.smooth_seconds(round(requests * self.rows))
        for curve, (passes, rows) in self._passes_and_rows.items():
            seconds += passes * curve.seconds(round(requests * rows / passes))
        return seconds / self.tokens

    def record(self, work: Work, guesses: Sequence[DraftNode]) -> None:
        self._rounds += 1
        rate = max(_RATE, 1 / self._rounds)
        self.rows += (1 + len(guesses) - self.rows) * rate
        self.tokens += (1 + sum(guess.chance for guess in guesses) - self.tokens) * rate
        means = {
            curve: (passes * (1 - rate), rows * (1 - rate))
            for curve, (passes, rows) in self._passes_and_rows.items()
            if passes > _RATE**2
        }
        for curve, new_rows in work:
            passes, rows = means.get(curve, (0.0, 0.0))
            means[curve] = passes + rate, rows + rate * new_rows
        self._passes_and_rows = means
