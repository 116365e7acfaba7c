"""How far it pays to run a beam search ahead with one source, as learned from its rounds."""

from dataclasses import dataclass, field

from headlong.core.costs import CostCurve
from headlong.speculative.usage import Usage

_MAX_DEPTH = 12
# The steps from this one on share their rate.
_GRADES = 3
_PRIOR_TRIALS, _MEMORY = 6.0, 120.0


@dataclass
class LookaheadStats:
    # For each step ahead: the chance that it needs no pass, if those before it needed none.
    rates: list[float]
    record: Usage = field(default_factory=Usage)
    # The rows that a step ahead adds, over the width of the search.
    breadth: float = 1.1
    # What thinking of a step takes, beyond a model's pass.
    seconds: float = 0.0
    _trials: list[float] = field(default_factory=lambda: [_PRIOR_TRIALS] * _GRADES)

    @staticmethod
    def assumed(rate: float) -> "LookaheadStats":
        return LookaheadStats([rate] * _GRADES)

    def plan(
        self, costs: CostCurve, step_seconds: float, rows: int, width: int, requests: int
    ) -> tuple[float, int]:
        """The least seconds for a step of the search, and the depth that gives them."""
        paces, steps, chance = [], 1.0, 1.0
        for depth in range(1, _MAX_DEPTH + 1):
            chance *= self.rates[min(depth, _GRADES) - 1]
            steps += chance
            checking = costs.smooth_seconds(round(requests * (rows + depth * self.breadth * width)))
            paces.append(
                ((depth * (step_seconds + requests * self.seconds) + checking) / steps, depth)
            )
            if depth > 1 and paces[-1] > paces[-2]:
                break
        return min(paces)

    def learn(self, depth: int, free_steps: int) -> None:
        for step in range(min(depth, free_steps + 1)):
            grade = min(step, _GRADES - 1)
            trials = self._trials[grade] = min(self._trials[grade] + 1, _MEMORY)
            self.rates[grade] += ((step < free_steps) - self.rates[grade]) / trials

    def note_work(self, breadth: float, seconds: float) -> None:
        self.breadth += (breadth - self.breadth) / _PRIOR_TRIALS / 2
        self.seconds += (seconds - self.seconds) / _PRIOR_TRIALS / 2


class LookaheadStatsBySource(dict[tuple[str, int], LookaheadStats]):
    """By the source and the width of the search."""

    requests = 0
