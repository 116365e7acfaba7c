"""Checks the rows of a pass, and lays them out as `kernels/indices.py` describes."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from headlong.backends.executor import FORK, NONE, ZEROS, Walks
from headlong.backends.triton.cache import Integers
from headlong.backends.triton.kernels import indices
from headlong.backends.triton.kernels.attention import SPLIT_KEYS
from headlong.backends.triton.plans import divide_up
from headlong.core import _native
from headlong.core.batch import GIVEN, SequenceRows

_SPLIT: int = SPLIT_KEYS.value
_HEADER: int = indices.HEADER.value
_RECORD: int = indices.RECORD.value
# A table starts at a multiple of this, so that it seldom moves when the one before it grows.
_TABLE_STEP = 1024


class PassLayout:
    """An index that is out of range raises ValueError here. On a GPU it would end the process."""

    def __init__(self, batch: Sequence[SequenceRows], band: int, crosses: bool) -> None:
        """`band` is how many rows attention takes together."""
        self.rows = sum(len(rows.tokens) for rows in batch)
        self.outputs = self.vectors = self.slots_read = self.slots_written = 0
        self.highest_token = self.highest_position = 0
        self.written = [slot for rows in batch for slot in rows.slots]
        # Each slot table, with the entry at which it starts.
        self.tables: list[tuple[int, Integers]] = []
        # The next three are for attention, and then for cross-attention.
        self.partials = [0, 0]
        self.longest = [1, 1]
        self._work: tuple[list[int], list[int]] = [], []
        self._band, self._records, self._extras = band, list[int](), list[int]()
        self._table_end = 0
        self._walks = Walks(np.empty((0, 4), np.int32), [0], 0)
        for rows in batch:
            if rows.tokens:
                self._add(rows, crosses)

    def walk(self, walks: Walks, snapshots: int, records: int) -> tuple[int, int]:
        """From how many snapshots and records there are, to how many the walks need."""
        steps, starts = np.asarray(walks.steps, np.int32), np.asarray(walks.starts)
        if not (
            steps.shape[1:] == (4,)
            and starts[:1].tolist() == [0]
            and starts[-1] == len(steps)
            and (np.diff(starts) > 0).all()
            and 0 <= walks.forks <= _native.MAX_SIZE
        ):
            raise ValueError("the walks do not fit their steps")
        row, record, load, save = steps.T
        replayed, first_load = record[row == NONE], load[starts[:-1]]
        if not (
            np.array_equal(np.sort(row[row != NONE]), np.arange(self.rows))
            and ((first_load >= 0) | (first_load == ZEROS)).all()
            and ((replayed >= 0) & (replayed < records)).all()
            and ((record >= NONE) & (load < snapshots) & (save != ZEROS)).all()
            and ((steps > FORK - walks.forks) & (steps < _native.MAX_SIZE)).all()
        ):
            raise ValueError("a row, a record, a snapshot or a fork of a walk is out of range")
        self._walks = walks._replace(steps=steps)
        return int(save.max(initial=NONE)) + 1, int(record.max(initial=NONE)) + 1

    def indices(self, table_edits: Integers) -> Integers:
        (own, cross), (steps, starts, forks) = self._work, self._walks
        work = _HEADER + len(self._records) + len(self._extras)
        walks = work + len(own) + len(cross)
        first_step = walks + len(starts)
        header = (
            *(self.rows, len(table_edits), first_step + steps.size),
            *(len(own) // 4, work, len(cross) // 4, work + len(own)),
            *(*self.longest, len(starts) - 1, walks, forks),
        )
        bounds = (first_step + 4 * start for start in starts)
        listed = chain(header, self._records, self._extras, own, cross, bounds)
        parts = np.fromiter(listed, np.int32, first_step), steps.ravel(), table_edits.ravel()
        return np.concatenate(parts)

    def _add(self, rows: SequenceRows, crosses: bool) -> None:
        self._check(rows)
        count, first = len(rows.tokens), len(self._records) // _RECORD
        masks = self._masks(0, first, rows.table, rows.prefixes, rows.extras)
        sources = [(0,) * indices.MASK_FIELDS.value] * count
        if crosses:
            sources = self._masks(1, first, rows.source, [len(rows.source)] * count, [()] * count)
        fields = zip(rows.tokens, rows.positions, rows.slots, masks, sources, strict=True)
        for row, (token, position, slot, mask, source) in enumerate(fields):
            vector = self.vectors if token == GIVEN else -1
            output = self.outputs if row >= count - rows.outputs else -1
            self.vectors, self.outputs = self.vectors + (vector >= 0), self.outputs + (output >= 0)
            self._records += token, position, slot, vector, output, *mask, *source

    def _check(self, rows: SequenceRows) -> None:
        lists = rows.tokens, rows.positions, rows.slots, rows.prefixes, rows.extras
        if len(set(map(len, lists))) > 1 or not 0 <= rows.outputs <= len(rows.tokens):
            raise ValueError("the lists of a sequence's rows do not fit each other")
        self.highest_token = max(self.highest_token, *rows.tokens)
        self.highest_position = max(self.highest_position, *rows.positions)
        self.slots_written = max(self.slots_written, max(rows.slots) + 1)
        highest = max(self.highest_token, self.highest_position, self.slots_written)
        lowest = min(min(rows.tokens) - GIVEN, *rows.positions, *rows.slots)
        if lowest < 0 or highest > _native.MAX_SIZE:
            raise ValueError("a token, a position or a slot is out of range")

    def _masks(
        self,
        cross: int,
        first: int,
        slots: Sequence[int],
        prefixes: Sequence[int],
        extras: Sequence[Sequence[int]],
    ) -> list[tuple[int, ...]]:
        table = slots if isinstance(slots, _native.SlotTable) else _native.SlotTable(slots)
        start, entries = self._table_end, table.to_array()
        self.tables.append((start, entries))
        self._table_end += divide_up(len(entries) + 1, _TABLE_STEP) * _TABLE_STEP
        self.slots_read = max(self.slots_read, table.limit)
        self.longest[cross] = max(self.longest[cross], len(entries))
        work, masks, shared = self._work[cross], list[tuple[int, ...]](), []
        for row, (prefix, more) in enumerate(zip(prefixes, extras, strict=True), first):
            visible = prefix + len(more)
            if not 0 <= prefix <= visible <= len(entries) or not visible:
                raise ValueError("a row sees no key, or more than its table has")
            listed = _HEADER + self.rows * _RECORD + len(self._extras)
            splits = divide_up(visible, _SPLIT)
            masks.append((start, prefix, visible, listed, self.partials[cross]))
            self.partials[cross] += splits
            shared.append(prefix // _SPLIT if more else splits)
            if more:
                if min(more) < prefix or max(more) >= len(entries):
                    raise ValueError("an extra entry is out of range")
                self._extras += map(table.__getitem__, more)
                for split in range(shared[-1], splits):
                    work += row, 1, split, True
        for row in range(0, len(shared), self._band):
            band = shared[row : row + self._band]
            for split in range(max(band)):
                work += first + row, len(band), split, False
        return masks
