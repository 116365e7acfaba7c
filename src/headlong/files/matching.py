"""Lines up two long sequences. By itself, difflib takes quadratic time or worse for a book."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from difflib import Match, SequenceMatcher
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)

# The longest stretch that difflib is given.
_SHORT = 128
# For each round of anchors, whether they may occur more than once, as blank lines do.
_ROUNDS = (False, False, True)


class Matcher(SequenceMatcher[Item]):
    """As in patience diff, items that are safe to pair cut both sequences into short stretches."""

    def __init__(self, old: Sequence[Item], new: Sequence[Item]) -> None:
        super().__init__(None, (), ())
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[Match]:
        blocks: list[Match] = []
        for a, b, size in self._matches(range(len(self._old)), range(len(self._new)), _ROUNDS):
            if blocks and a - blocks[-1].a == b - blocks[-1].b == blocks[-1].size:
                blocks[-1] = blocks[-1]._replace(size=blocks[-1].size + size)
            elif size:
                blocks.append(Match(a, b, size))
        return [*blocks, Match(len(self._old), len(self._new), 0)]

    def _matches(self, was: range, now: range, rounds: Sequence[bool]) -> Iterator[Match]:
        old, new = self._old[was.start : was.stop], self._new[now.start : now.stop]
        if old == new:
            yield Match(was.start, now.start, len(old))
        elif max(len(old), len(new)) <= _SHORT:
            for a, b, size in SequenceMatcher(None, old, new).get_matching_blocks():
                yield Match(was.start + a, now.start + b, size)
        elif not rounds:
            a, b = len(was) // 2, len(now) // 2
            yield from self._matches(was[:a], now[:b], rounds)
            yield from self._matches(was[a:], now[b:], rounds)
        else:
            start = begin = 0
            for a, b in _longest_rising(_anchors(old, new, rounds[0])):
                yield from self._matches(was[start:a], now[begin:b], rounds[1:])
                yield Match(was[a], now[b], 1)
                start, begin = a + 1, b + 1
            yield from self._matches(was[start:], now[begin:], rounds[1:])


def _anchors(old: Sequence[Item], new: Sequence[Item], repeats: bool) -> list[tuple[int, int]]:
    """The places of the items that both have equally often, each paired in its turn."""
    counts, new_counts = Counter(old), Counter(new)
    places = defaultdict[Item, list[int]](list)
    for at in reversed(range(len(new))):
        if counts[item := new[at]] == new_counts[item] and (repeats or counts[item] == 1):
            places[item].append(at)
    return [(at, places[item].pop()) for at, item in enumerate(old) if item in places]


def _longest_rising(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The most pairs whose second places rise, as their first ones do."""
    # For each length, the pair that ends the lowest run of that length.
    ends: list[int] = []
    before = []
    for index, (_, place) in enumerate(pairs):
        length = bisect_left(ends, place, key=lambda end: pairs[end][1])
        before.append(ends[length - 1] if length else -1)
        ends[length : length + 1] = [index]
    run, index = [], ends[-1] if ends else -1
    while index >= 0:
        run.append(pairs[index])
        index = before[index]
    return run[::-1]
