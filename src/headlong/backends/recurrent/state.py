"""What a sequence keeps of its recurrent layers: snapshots of the state, and records of rows.

Neither ever changes, so branches share them, and an interrupt cannot leave one half updated. The
state after a row is the last snapshot before it, stepped through the records in between. Both are
only a cache: what is missing is computed again from the tokens.
"""

import copy
from collections.abc import Sequence
from enum import Enum, auto
from itertools import count
from typing import Self

from headlong.core.batch import SequenceState

# Of each kind of checkpoint, a sequence keeps only the latest. Each is a whole state.
MAX_CHECKPOINTS = 2
# A deeper rollback is rare enough to be computed again.
_MAX_ROLLBACK = 64


class Checkpoint(Enum):
    """Why a snapshot is kept for later requests."""

    PREFILL = auto()
    # Two requests have parted there, as they do after a system prompt.
    FORK = auto()


class Places:
    """Numbers the snapshots, or the records, of one cache."""

    def __init__(self, slots_each: float) -> None:
        self.slots_each, self.free, self._new = slots_each, list[int](), count()

    def take(self) -> int:
        return self.free.pop() if self.free else next(self._new)


class Place:
    """Holds the snapshot after a row, or the row's record, until nothing refers to it."""

    __slots__ = ("checkpoint", "number", "places", "position")

    def __init__(self, places: Places, position: int, checkpoint: Checkpoint | None = None) -> None:
        self.places, self.position, self.checkpoint = places, position, checkpoint
        self.number = places.take()

    def __del__(self) -> None:
        if hasattr(self, "number"):  # An interrupt can cut __init__ short.
            self.places.free.append(self.number)


class RecurrentState(SequenceState):
    def __init__(self) -> None:
        # By the slot of their row. Those below `length` in position are of committed rows.
        self.snapshots: dict[int, Place] = {}
        self.records: dict[int, Place] = {}
        self.length = 0
        # The snapshots that the last pass read or wrote.
        self.recent: set[int] = set()
        # The length at which a prefill should leave a checkpoint.
        self.fork = 0
        self._rollback = 0

    @property
    def held_slots(self) -> float:
        held = (*self.snapshots.values(), *self.records.values())
        return sum(place.places.slots_each for place in held)

    def commit(self, slots: Sequence[int]) -> None:
        self.length += len(slots)

    def discard(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self.snapshots.pop(slot, None)
            self.records.pop(slot, None)

    def roll_back(self, length: int) -> None:
        """A draft model does this after every round, so it then keeps enough for the next."""
        self._rollback = max(self._rollback, min(2 * (self.length - length), _MAX_ROLLBACK))
        self._cut(length)

    def branch(self, length: int) -> Self:
        branch = copy.copy(self)
        branch._cut(length)
        branch.prune()
        return branch

    def release(self) -> None:
        self._cut(0)

    def reusable(self, length: int) -> int:
        ends = (one.position + 1 for one in self.snapshots.values() if one.position < length)
        reached, recorded = max(ends, default=0), {one.position for one in self.records.values()}
        while reached < length and reached in recorded:
            reached += 1
        return reached

    def expect_fork(self, length: int) -> None:
        self.fork = length

    def prune(self) -> None:
        """Drops what neither the next rows, nor a rollback, nor a later request should need."""
        settled = self.length - self._rollback
        positions = [one.position for one in self.snapshots.values() if one.position < settled]
        floor = max(positions, default=-1)
        latest_first = sorted(self.snapshots.items(), key=lambda item: -item[1].position)
        kept, room = {}, dict.fromkeys(Checkpoint, MAX_CHECKPOINTS)
        for slot, one in latest_first:
            if one.checkpoint and room[one.checkpoint]:
                room[one.checkpoint] -= 1
                kept[slot] = one
            elif floor <= one.position and (one.position < self.length or slot in self.recent):
                kept[slot] = one
        self.snapshots = kept
        self.records = {slot: one for slot, one in self.records.items() if one.position > floor}

    def _cut(self, length: int) -> None:
        self.length, self.recent = length, set()
        self.snapshots = {at: one for at, one in self.snapshots.items() if one.position < length}
        self.records = {at: one for at, one in self.records.items() if one.position < length}
