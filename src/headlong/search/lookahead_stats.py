"""How far it pays to run a beam search ahead with one source, as learned from its rounds."""

import math

from headlong.core.costs import CostCurve
from headlong.speculative.acceptance import AcceptanceModel
from headlong.speculative.proposer_stats import ProposerStats

_MAX_DEPTH = 12
# The steps from this one on share their acceptance rate.
_GRADES = 3
# The weight of one round in a running mean.
_RATE = 1 / 12


class LookaheadStats:
    def __init__(self, rate: float) -> None:
        # For each step ahead: the chance that it needs no pass, if those before it needed none.
        priors = dict.fromkeys(range(_GRADES), rate)
        self._acceptance = AcceptanceModel(priors, confidence=6, memory=120)
        self.usage = ProposerStats()
        # The rows that a step ahead adds, over the width of the search.
        self.breadth = 1.1
        # What drafting a step takes, beyond a model's pass.
        self.seconds = 0.0

    def plan(
        self, costs: CostCurve, step_seconds: float, rows: int, width: int, requests: int
    ) -> tuple[float, int]:
        """The least seconds for a step of the search, and the depth that gives them."""
        best, steps, chance = (math.inf, 0), 1.0, 1.0
        for depth in range(1, _MAX_DEPTH + 1):
            chance *= self._acceptance.estimates[min(depth, _GRADES) - 1]
            steps += chance
            verified = round(requests * (rows + depth * self.breadth * width))
            drafting = depth * (step_seconds + requests * self.seconds)
            if (seconds := (drafting + costs.seconds(verified)) / steps) > best[0]:
                break
            best = seconds, depth
        return best

    def learn(self, depth: int, free_steps: int) -> None:
        for step in range(min(depth, free_steps + 1)):
            self._acceptance.record(min(step, _GRADES - 1), step < free_steps)

    def note_work(self, breadth: float, seconds: float) -> None:
        self.breadth += (breadth - self.breadth) * _RATE
        self.seconds += (seconds - self.seconds) * _RATE


class LookaheadStatsBySource(dict[tuple[str, int], LookaheadStats]):
    """By the source and the width of the search."""

    def __init__(self) -> None:
        self.requests = 0
