"""The tokens that a draft head scores: those that the target has lately found plausible."""

from array import array
from collections import deque
from collections.abc import Sequence

import numpy as np

from headlong.core.batch import Scores

# The list is the whole vocabulary, or one of these shares of it.
_SHARES = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)
# It is drawn up anew after this many tokens, then twice as many, and so on up to the last figure.
_FIRST_INTERVAL, _MAX_INTERVAL = 24, 1024
# It learns from every pass as long as the interval is no longer than this.
_FULL_INTERVAL = 192
# The share of the old evidence that outlasts a new list.
_KEPT = 0.7
_REMEMBERED_TOKENS = 1024
# Each share is held to have missed this many tokens more than it did, over that share.
_CAUTION = 0.1


class Shortlist:
    """Ranks tokens by their mean logit, which tells a text's language after one sentence."""

    def __init__(self, vocabulary_size: int) -> None:
        self._totals = np.zeros(vocabulary_size, np.float32)
        self._written = np.zeros(vocabulary_size, np.bool_)
        # The eighth of the ranking in which each token stood when the list was last drawn up, and
        # those of the tokens since written. Finer ranks would spell out the text.
        self._eighths: bytes | None = None
        self._written_eighths: deque[int] = deque(maxlen=_REMEMBERED_TOKENS)
        self._interval = self._until_due = _FIRST_INTERVAL
        self._skipped = 0
        self._listed = np.zeros(vocabulary_size, np.bool_)
        # Empty while the whole head is the better choice. It is replaced, never changed.
        self.tokens = array("i")

    def learn(self, scores: Scores) -> None:
        """From the first row. The longer it has learned, the fewer passes it looks at."""
        self._skipped += 1
        if self._skipped * _FULL_INTERVAL >= self._interval:
            self._totals += scores.rough_logits(0)
            self._skipped = 0

    def note_written(self, tokens: Sequence[int], given: set[int]) -> None:
        """`given` tokens stand in the request, and are listed whatever their rank."""
        self._until_due -= len(tokens)
        self._written[list(tokens)] = True
        if eighths := self._eighths:
            self._written_eighths += [0 if token in given else eighths[token] for token in tokens]

    def refresh(self, miss_cost: float) -> None:
        """`miss_cost` is what a missing token costs, in passes over the whole head."""
        if self._until_due > 0:
            return
        size = len(self._totals)
        order = np.argsort(np.where(self._written, -np.inf, -self._totals))
        eighths = np.empty(size, np.uint8)
        eighths[order] = np.arange(size) * 8 // size
        self._eighths = eighths.tobytes()
        self._totals *= _KEPT
        if self._interval == _MAX_INTERVAL:
            self._written[:] = False
        self._interval = self._until_due = min(2 * self._interval, _MAX_INTERVAL)

        written = np.array(self._written_eighths)
        costs = {0.0: 1.0}
        for share in _SHARES if len(written) else ():
            misses = np.count_nonzero(written >= 8 * share) + _CAUTION / share
            costs[share] = share + miss_cost * misses / len(written)
        self._listed = eighths < 8 * min(costs, key=costs.__getitem__)
        self.tokens = array("i", np.flatnonzero(self._listed).astype(np.intc).tobytes())

    def include(self, given: set[int]) -> None:
        if self.tokens and (missing := [token for token in given if not self._listed[token]]):
            self._listed[missing] = True
            self.tokens = self.tokens + array("i", missing)


def within_vocabulary(texts: Sequence[Sequence[int]], size: int) -> set[int]:
    return {token for text in texts for token in text if token < size}
