"""Texts in a fixed amount of memory, searched by the tokens that an answer ends with."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

# The last tokens of a text. None that is longer than the longest suffix is needed.
Suffix: TypeAlias = tuple[int, ...]

# Stands between texts, and between an input and its answer.
BREAK = -1
# The lengths of the suffixes that are indexed.
SUFFIXES = (2, 3, 5, 8, 16)
# The length of a match that goes back to the start of an equal input.
WHOLE = 2**20
# Between these limits, at most a third of the table is in use.
_MIN_SLOTS, _MAX_SLOTS = 2**18, 2**24


class SuffixMatch(NamedTuple):
    """The answer's last `length` tokens, or more, stand in the index just before `end`."""

    archive: "SuffixIndex"
    end: int
    length: int


def extended(context: Suffix, token: int) -> Suffix:
    return (*context[1 - SUFFIXES[-1] :], token)


class SuffixIndex:
    """A ring of tokens, and a hash table from suffixes to where they last ended.

    New texts overwrite the oldest, and colliding suffixes overwrite each other. Whatever the table
    says is checked against the ring, so that either loses a match and never invents one.
    """

    def __init__(self, capacity: int) -> None:
        self._ring = np.full(capacity + 2, BREAK, np.int32)
        slots = 1 << (3 * len(SUFFIXES) * capacity).bit_length()
        self._ends = np.zeros(min(max(slots, _MIN_SLOTS), _MAX_SLOTS), np.int32)
        self._mask = len(self._ends) - 1
        self._cursor = 1
        # A view reads one number several times faster than its array.
        self.tokens, self._end_of = self._ring.data, self._ends.data

    def add(self, text: Sequence[int], opening: int = 0, lengths: Sequence[int] = SUFFIXES) -> None:
        """Its first `opening` tokens can also be found as a whole, however many they are."""
        text = text[: len(self._ring) - 2]
        if self._cursor + len(text) >= len(self._ring):
            self._cursor = 1
        start, stop = self._cursor, self._cursor + len(text)
        self._ring[start:stop], self._ring[stop] = text, BREAK
        self._cursor = stop + 1
        # A search ends at the first length that it misses, so the short ones must win collisions.
        for length in reversed(lengths):
            # A suffix that nothing follows would only hide an earlier one that is of use.
            ends = np.arange(start + length, stop, dtype=np.int32)
            suffixes = zip(*(text[skip:] for skip in range(length)), strict=False)
            self._ends[np.fromiter(map(hash, suffixes), np.int64, len(ends)) & self._mask] = ends
        if 0 < opening < len(text):
            self._ends[hash(tuple(text[:opening])) & self._mask] = start + opening

    def after_opening(self, opening: Suffix) -> SuffixMatch | None:
        end = self._end(opening)
        return SuffixMatch(self, end, WHOLE) if end else None

    def longer(self, context: Suffix, match: SuffixMatch | None) -> SuffixMatch | None:
        """The latest of the longest matches here, if that beats `match`, or else `match`."""
        for length in SUFFIXES:
            if match is None or length > match.length:
                if length > len(context) or not (end := self._end(context[-length:])):
                    break
                match = SuffixMatch(self, end, length)
        return match

    def _end(self, suffix: Suffix) -> int:
        end = self._end_of[hash(suffix) & self._mask]
        return end if end and tuple(self.tokens[end - len(suffix) : end]) == suffix else 0


def followed(match: SuffixMatch | None, token: int) -> SuffixMatch | None:
    """The match one token on, if it predicted that token."""
    if match is None:
        return None
    archive, end, length = match
    return SuffixMatch(archive, end + 1, length + 1) if archive.tokens[end] == token else None
