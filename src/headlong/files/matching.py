"""Lines up two long sequences. By itself, difflib takes quadratic time or worse for a book."""

from collections.abc import Hashable, Sequence
from difflib import Match, SequenceMatcher
from typing import TypeVar

from rapidfuzz.distance import Indel

Item = TypeVar("Item", bound=Hashable)


class Matcher(SequenceMatcher[Item]):
    """difflib's opcodes and hunks, for a longest common subsequence."""

    def __init__(self, old: Sequence[Item], new: Sequence[Item]) -> None:
        super().__init__(None, (), ())
        # RapidFuzz takes items with equal hashes for equal, so each gets a number of its own.
        numbers: dict[Item, int] = {}
        self._old, self._new = (
            [numbers.setdefault(item, len(numbers)) for item in items] for items in (old, new)
        )

    def get_matching_blocks(self) -> list[Match]:
        blocks = Indel.editops(self._old, self._new).as_matching_blocks()
        return [Match(block.a, block.b, block.size) for block in blocks]
