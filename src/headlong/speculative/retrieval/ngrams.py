"""Counts of the tokens that followed each run of tokens."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from headlong.speculative.retrieval.suffix_index import BREAK, Suffix

_MAX_CONTEXTS = 2**16
_MAX_FOLLOWERS = 16
# Three ids of this many bits fit into one integer. No vocabulary comes near.
_ID_BITS = 21
_ID_MASK = 2**_ID_BITS - 1


class NGrams:
    """When it is full, the stalest context makes way, and within a context the rarest follower."""

    def __init__(self) -> None:
        self._counts: OrderedDict[Suffix, dict[int, int]] = OrderedDict()

    def after(self, context: Suffix) -> Mapping[int, int]:
        """The followers and their counts, with the latest last."""
        return self._counts.get(context, {})

    def count(self, context: Suffix, token: int, times: int = 1) -> None:
        # A row is replaced and never changed, so that forks can share it.
        followers = dict(self._counts.pop(context, ()))
        times += followers.pop(token, 0)
        if len(followers) == _MAX_FOLLOWERS:
            del followers[min(followers, key=followers.__getitem__)]
        followers[token] = times
        self._counts[context] = followers
        if len(self._counts) > _MAX_CONTEXTS:
            self._counts.popitem(last=False)

    def absorb(self, other: "NGrams") -> None:
        for context, followers in other._counts.items():
            for token, times in followers.items():
                self.count(context, token, times)

    def fork(self) -> Self:
        forked = type(self)()
        forked._counts = self._counts.copy()
        return forked


class Trigrams:
    """Those of a text that never changes, in sorted arrays."""

    def __init__(self, text: Sequence[int]) -> None:
        ids = np.array(text, np.int64)
        first, second, third = ids[:-2], ids[1:-1], ids[2:]
        whole = (first != BREAK) & (second != BREAK) & (third != BREAK)
        packed = (first << 2 * _ID_BITS | second << _ID_BITS | third)[whole]
        trigrams, counts = np.unique(packed, return_counts=True)
        trigram_pairs = trigrams >> _ID_BITS
        order = np.lexsort((-counts, trigram_pairs))
        self._followers = (trigrams[order] & _ID_MASK).astype(np.int32).data
        self._counts = counts[order].astype(np.int32).data
        self._pairs, starts = np.unique(trigram_pairs, return_index=True)
        self._starts = np.append(starts, len(trigrams)).data
        self._totals = np.add.reduceat(counts, starts).data

    def after(self, context: Suffix, most: int) -> tuple[int, list[tuple[int, float]]]:
        """How often the last two tokens had a follower, and the shares of the commonest."""
        if len(context) < 2:
            return 0, []
        pair = context[-2] << _ID_BITS | context[-1]
        row = int(self._pairs.searchsorted(pair))
        if row == len(self._pairs) or self._pairs[row] != pair:
            return 0, []
        start, total = self._starts[row], self._totals[row]
        entries = range(start, min(start + most, self._starts[row + 1]))
        return total, [(self._followers[at], self._counts[at] / total) for at in entries]
