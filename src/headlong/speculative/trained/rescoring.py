"""An n-gram model of the target's answers, to judge paths through guesses made side by side."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import numpy.typing as npt

# Fills the start of a gram that has fewer than three tokens.
_NONE = -1
_MAX_NGRAMS = 200_000
# The next shorter context counts as this many sightings.
_BACKOFF = 4.0


def count_ngrams(texts: Iterable[Sequence[int]]) -> npt.NDArray[np.int32]:
    """A row for each of the commonest grams: three tokens, and a count."""
    counts: Counter[tuple[int, int, int]] = Counter()
    for text in texts:
        counts.update((_NONE, _NONE, token) for token in text)
        counts.update((_NONE, *pair) for pair in pairwise(text))
        counts.update(zip(text, text[1:], text[2:], strict=False))
    rows = [(*gram, count) for gram, count in counts.most_common(_MAX_NGRAMS)]
    return np.array(rows, np.int32).reshape(-1, 4)


class NgramRescorer:
    def __init__(self, table: npt.NDArray[np.int32]) -> None:
        first, second, third, counts = table.T.tolist()
        self._counts = dict(zip(zip(first, second, third, strict=True), counts, strict=True))
        self._total = max(1, int(table[table[:, 1] == _NONE, 3].sum()))

    def rescored(
        self, before: tuple[int, int], options: Sequence[tuple[int, float]], weight: float
    ) -> list[tuple[int, float]]:
        """Shares the options' probability anew, by how much likelier each is after these tokens."""
        count, (first, second) = self._counts.get, before
        after_one = count((_NONE, _NONE, second), 0) + _BACKOFF
        after_two = count((_NONE, first, second), 0) + _BACKOFF
        scores, mass = [], 0.0
        for token, probability in options:
            alone = count((_NONE, _NONE, token), 1) / self._total
            paired = (count((_NONE, second, token), 0) + _BACKOFF * alone) / after_one
            in_place = (count((first, second, token), 0) + _BACKOFF * paired) / after_two
            scores.append(probability * (in_place / alone) ** weight)
            mass += probability
        scale = mass / (sum(scores) or 1.0)
        return [(token, score * scale) for (token, _), score in zip(options, scores, strict=True)]
