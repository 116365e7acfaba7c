"""What a proposer has lately cost and gained, and how often it was chosen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from headlong.core.costs import CostCurve

# A round's drafting passes: for each, its model's cost curve and one request's rows.
Work: TypeAlias = Sequence[tuple[CostCurve, int]]

# The weight of one round in a running mean.
_RATE = 0.03
# A model's first passes are slow, with page faults and cold caches.
_WARM_UP_ROUNDS = 6
# The width of the upper confidence bound, and the share of its counts that outlasts a round.
_OPTIMISM, _DECAY = 0.12, 0.998


@dataclass
class ProposerStats:
    # Running means: of the rows that verify one of its drafts, and of the tokens that they give.
    rows: float = 4.0
    tokens: float = 2.5
    rounds: int = 0
    # Drafting is priced only when it is asked about, so that it follows the machine and the batch.
    _passes_and_rows: dict[CostCurve, tuple[float, float]] = field(default_factory=dict)
    _offered: float = 1.0
    _chosen: float = 1.0

    @property
    def measured(self) -> bool:
        return self.rounds >= _WARM_UP_ROUNDS

    def tpot(self, costs: CostCurve, requests: int) -> float:
        """The time per output token, if a model with these costs verifies the drafts."""
        seconds = costs.smooth_seconds(round(requests * self.rows))
        for curve, (passes, rows) in self._passes_and_rows.items():
            seconds += passes * curve.seconds(round(requests * rows / passes))
        return seconds / self.tokens

    def record(self, work: Work, chances: Sequence[float]) -> None:
        """`chances` are those of the rows that it sent."""
        self.rounds += 1
        rate = max(_RATE, 1 / self.rounds)
        self.rows += (1 + len(chances) - self.rows) * rate
        self.tokens += (1 + sum(chances) - self.tokens) * rate
        means = {
            curve: (passes * (1 - rate), rows * (1 - rate))
            for curve, (passes, rows) in self._passes_and_rows.items()
            if passes > _RATE**2
        }
        for curve, new_rows in work:
            passes, rows = means.get(curve, (0.0, 0.0))
            means[curve] = passes + rate, rows + rate * new_rows
        self._passes_and_rows = means

    def optimism(self) -> float:
        """An upper confidence bound on its speed: left unused, it could never show a gain."""
        return 1 + _OPTIMISM * math.sqrt(math.log(self._offered) / self._chosen)

    def count(self, chosen: bool) -> None:
        self._offered = self._offered * _DECAY + 1
        self._chosen = max(1.0, self._chosen * _DECAY + chosen)
