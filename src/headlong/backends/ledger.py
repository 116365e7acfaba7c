"""What each slot was last written from, so that a row can be run again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from headlong.core.batch import GIVEN, Floats, SequenceRows
from headlong.kvcache.sequence import PREFILL_ROWS

NO_PARENT = -1


class _Written(NamedTuple):
    token: int
    vector: Floats | None
    position: int
    # The slot of the row before it.
    parent: int


def parent_entries(rows: SequenceRows) -> list[int]:
    """For each row, the last entry of the table that it sees before its own, or NO_PARENT."""
    first, parents = len(rows.table) - len(rows.slots), []
    if list(rows.table[first:]) == list(rows.slots):
        own: Sequence[int] = range(first, len(rows.table))
    else:
        own = [*map(list(rows.table).index, rows.slots)]
    for entry, prefix, extras in zip(own, rows.prefixes, rows.extras, strict=True):
        parents.append(max((one for one in extras if one < entry), default=min(prefix, entry) - 1))
    return parents


class Ledger:
    def __init__(self) -> None:
        self._written: dict[int, _Written] = {}

    def note(self, rows: SequenceRows, parents: Sequence[int]) -> None:
        vectors = iter(() if rows.vectors is None else rows.vectors.copy())
        for slot, token, position, parent in zip(
            rows.slots, rows.tokens, rows.positions, parents, strict=True
        ):
            before = NO_PARENT if parent == NO_PARENT else rows.table[parent]
            vector = next(vectors, None) if token == GIVEN else None
            self._written[slot] = _Written(token, vector, position, before)

    def position(self, slot: int) -> int:
        return self._written[slot].position

    def parent(self, slot: int) -> int:
        return self._written[slot].parent

    def again(self, rows: SequenceRows, slots: Sequence[int]) -> Iterator[SequenceRows]:
        """Passes that run some earlier slots of the rows' table again. Parents must come first."""
        table = list(rows.table)
        entries = {slot: entry for entry, slot in enumerate(table)}
        for first in range(0, len(slots), PREFILL_ROWS):
            chunk = slots[first : first + PREFILL_ROWS]
            written = [self._written[slot] for slot in chunk]
            masks = [self._mask(slot, entries) for slot in chunk]
            vectors = [one.vector for one in written if one.vector is not None]
            yield replace(
                rows,
                tokens=[one.token for one in written],
                positions=[one.position for one in written],
                slots=chunk,
                table=table[: entries[chunk[-1]] + 1],
                prefixes=[prefix for prefix, _ in masks],
                extras=[extras for _, extras in masks],
                outputs=0,
                vectors=np.stack(vectors) if vectors else None,
                side_positions=(),
                siblings=(),
                growth=None,
                sampling=None,
            )

    def _mask(self, slot: int, entries: dict[int, int]) -> tuple[int, list[int]]:
        """An entry whose number is its position sees all that are before it."""
        extras = []
        while slot != NO_PARENT and entries[slot] != self.position(slot):
            extras.append(entries[slot])
            slot = self.parent(slot)
        return entries.get(slot, -1) + 1, extras[::-1]
