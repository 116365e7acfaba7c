"""What the target thought likely after a token, or after a pair of them, on average."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from operator import itemgetter
from typing import TypeAlias

from headlong.speculative.retrieval.suffix_index import Suffix

# Tokens with their shares of the probability, largest first.
Shares: TypeAlias = Sequence[tuple[int, float]]

WIDTH = 4
_MAX_ROWS = 2**15
# A row is the mean of its sightings up to this many. After that, the older ones fade.
_MEMORY = 12
_MIN_SHARE = 0.04
_share = itemgetter(1)


def shares_of(top: Sequence[tuple[int, float]], temperature: float = 1.0) -> Shares:
    """From the best tokens and their logits, as if there were no others."""
    weights = [math.exp((logit - top[0][1]) / temperature) for _, logit in top]
    total = sum(weights)
    return [(token, weight / total) for (token, _), weight in zip(top, weights, strict=True)]


class Successors:
    """When it is full, the row that has gone longest without news makes way."""

    def __init__(self) -> None:
        # How often each context was seen, and what followed.
        self.rows: OrderedDict[Suffix, tuple[int, Shares]] = OrderedDict()

    def learn(self, context: Suffix, shares: Shares) -> None:
        rows = self.rows
        for key in {context[-1:], context[-2:]}:
            seen, known = rows.pop(key, (0, ()))
            seen = min(seen + 1, _MEMORY)
            kept = 1 - 1 / seen
            mean = {token: share * kept for token, share in known}
            for token, share in shares:
                mean[token] = mean.get(token, 0.0) + share / seen
            best = sorted(mean.items(), key=_share, reverse=True)[:WIDTH]
            while best and best[-1][1] < _MIN_SHARE:
                best.pop()
            rows[key] = seen, best
            if len(rows) > _MAX_ROWS:
                rows.popitem(last=False)
