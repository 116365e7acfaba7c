"""Corrects a drafter's probabilities by how often its guesses have been right."""

from bisect import bisect_right

_EDGES = (0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 0.95)
# Trust in the drafter counts as this many right guesses. Counts fade, to follow a change of task.
_PRIOR, _MEMORY = 3.0, 150.0
_SUREST = 0.99


class Calibration:
    """Holds counts only, never text."""

    def __init__(self) -> None:
        self._right = [_PRIOR] * (len(_EDGES) + 1)
        self._expected = [_PRIOR] * (len(_EDGES) + 1)

    def chance(self, probability: float) -> float:
        grade = bisect_right(_EDGES, probability)
        return min(probability * self._right[grade] / self._expected[grade], _SUREST)

    def record(self, probability: float, right: bool) -> None:
        grade = bisect_right(_EDGES, probability)
        expected = self._expected[grade] + probability
        kept = min(1.0, _MEMORY / expected)
        self._right[grade] = (self._right[grade] + right) * kept
        self._expected[grade] = expected * kept
