"""How often a drafting model's guesses are right, by how far the best one leads the second."""

from bisect import bisect_right
from collections.abc import Sequence

# The guesses at one position that may become nodes.
RANKS = 3

_LEADS = (0.1, 0.25, 0.5, 1.0, 2.0, 4.0)
# For each grade of lead, the chance of each rank.
_PRIORS = (
    (0.48, 0.38, 0.07),
    (0.56, 0.32, 0.06),
    (0.68, 0.23, 0.05),
    (0.82, 0.12, 0.03),
    (0.94, 0.04, 0.01),
    (0.98, 0.01, 0.0),
    (0.99, 0.0, 0.0),
)
_USUAL_RATE = 0.88
# The prior counts as this many trials. Counts fade past _MEMORY, to follow a change of task.
_PRIOR_TRIALS = 8.0
_MEMORY = 300.0


def grade_of(favourites: Sequence[tuple[int, float]]) -> int:
    if len(favourites) < 2:
        return len(_LEADS)
    return bisect_right(_LEADS, favourites[0][1] - favourites[1][1])


class Agreement:
    """Holds counts only, never text."""

    def __init__(self) -> None:
        self.chances = [list(ranks) for ranks in _PRIORS]
        # Of the best guess, whatever its lead.
        self.rate = _USUAL_RATE
        self._trials = [_PRIOR_TRIALS] * len(_PRIORS)
        self._all_trials = _PRIOR_TRIALS

    def record(self, favourites: Sequence[tuple[int, float]], token: int) -> None:
        grade = grade_of(favourites)
        trials = self._trials[grade] = min(self._trials[grade] + 1, _MEMORY)
        chances = self.chances[grade]
        for rank, (guess, _) in enumerate(favourites):
            chances[rank] += ((guess == token) - chances[rank]) / trials
        self._all_trials = min(self._all_trials + 1, _MEMORY)
        self.rate += ((favourites[0][0] == token) - self.rate) / self._all_trials
