"""Where the sliding layers of the KV cache hold each slot that has not been forgotten."""

import heapq
from collections.abc import Callable, Sequence

import numpy as np
import torch

from headlong.backends.triton.plans import Workspace


class SlotPlaces:
    """Place 0 is never written, and stands for none."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._places = np.zeros(0, np.int32)
        self.on_device = torch.zeros(0, dtype=torch.int32, device=workspace.device.where)
        self._free: list[int] = []
        self._made = 1
        # The slots whose places the device has yet to be told.
        self._changed: set[int] = set()

    def reserve(self, slots: int) -> None:
        if slots > len(self.on_device):
            self._workspace.forget_plans()
            self._places = np.pad(self._places, (0, max(0, slots - len(self._places))))
            with self._workspace.device.running():
                self.on_device = self._workspace.device.tensor(self._places.copy())

    def assign(self, slots: Sequence[int], reserve: Callable[[int], None]) -> None:
        """`reserve` makes room for so many places."""
        new = sorted({slot for slot in slots if not self._places[slot]})
        if (missing := len(new) - len(self._free)) > 0:
            reserve(self._made + missing)
            self._made += missing
            self._free += range(self._made - missing, self._made)
        self._changed.update(new)
        self._places[new] = [heapq.heappop(self._free) for _ in new]
        if changed := list(self._changed):
            edits = self._workspace.device.tensor(
                np.array([changed, self._places[changed]], np.int32)
            )
            self.on_device[edits[0]] = edits[1]
            self._changed.clear()

    def forget(self, slots: Sequence[int]) -> None:
        for slot in slots:
            if 0 <= slot < len(self._places) and (place := int(self._places[slot])):
                self._changed.add(slot)
                self._places[slot] = 0
                heapq.heappush(self._free, place)
