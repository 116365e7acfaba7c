"""Frees the keys that sliding-window layers can no longer see.

A slot keeps its keys in those layers while any sequence, or cached prefix, still holds it here.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import numpy.typing as npt

from headlong.core.batch import SequenceState

_Slots = npt.NDArray[np.intp]

_DROPPED = -1
# So many of the last rows can be run again, as some methods do. A later prompt may also part from
# a sequence so far before its end, or before its prompt's end, and still find its window.
_MARGIN = 512
# It may part anywhere in so many first tokens too, as after a system prompt.
_HEAD = 2048
_MAX_FORKS = 2
# Keys are freed in runs of this many, so that most passes need not look.
_STEP = 64


class SlidingWindows:
    """Counts the holders of each slot."""

    def __init__(self, window: int, forget: Callable[[Sequence[int]], None]) -> None:
        """`window` is the widest of any layer that forgets."""
        self.window, self._forget = window, forget
        self._holders = np.zeros(0, np.int32)

    def hold(self, slots: _Slots) -> None:
        if (needed := slots.max(initial=0) + 1) > len(self._holders):
            self._holders = np.pad(self._holders, (0, needed))
        self._holders[slots] += 1

    def drop(self, slots: _Slots) -> None:
        self._holders[slots] -= 1
        if len(unheld := slots[self._holders[slots] == 0]):
            self._forget(unheld.tolist())


class WindowState(SequenceState):
    """It lets go of a slot before it says so, so an interrupt cannot make it say so twice."""

    def __init__(self, windows: SlidingWindows) -> None:
        self._windows = windows
        # By position.
        self._slots: _Slots = np.zeros(0, np.intp)
        self._forks: tuple[int, ...] = ()
        self._slid = 0

    def slide(self, prompt_length: int | None) -> None:
        """Drops what no recent row can see. With a `prompt_length`, not what later prompts may."""
        length = len(self._slots)
        if length < self._slid + _STEP:
            return
        self._slid, reach = length, self._windows.window + _MARGIN
        unneeded, ends = self._slots != _DROPPED, [length]
        if prompt_length is not None:
            unneeded[:_HEAD] = False
            ends += prompt_length, *self._forks
        for end in ends:
            unneeded[max(0, end - reach) : end] = False
        dropped, self._slots = self._slots[unneeded], np.where(unneeded, _DROPPED, self._slots)
        self._windows.drop(dropped)

    def commit(self, slots: Sequence[int]) -> None:
        self._windows.hold(new := np.array(slots, np.intp))
        self._slots = np.concatenate([self._slots, new])

    def roll_back(self, length: int) -> None:
        if self.reusable(length) < length:
            raise ValueError("the sliding layers have freed keys that this rollback needs")
        dropped, self._slots, self._slid = self._slots[length:], self._slots[:length], 0
        self._windows.drop(_held(dropped))

    def branch(self, length: int) -> Self:
        branch = copy.copy(self)
        branch._slots, branch._slid = self._slots[:length], 0
        branch._forks = tuple(fork for fork in self._forks if fork <= length)
        self._windows.hold(_held(branch._slots))
        return branch

    def release(self) -> None:
        self.roll_back(0)

    def reusable(self, length: int) -> int:
        dropped = np.flatnonzero(self._slots[:length] == _DROPPED)
        # Each run of held keys, by the position before it and its end. The first needs no window.
        before, ends = np.append(-self._windows.window - 1, dropped), np.append(dropped, length)
        return int(ends[ends - before > self._windows.window][-1])

    def expect_fork(self, length: int) -> None:
        self._forks = (*self._forks, length)[-_MAX_FORKS:]


def _held(slots: _Slots) -> _Slots:
    return np.compress(slots != _DROPPED, slots)
