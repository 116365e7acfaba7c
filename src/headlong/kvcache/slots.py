"""Allocates the slots of the KV cache, by reference counts."""

import heapq
from collections.abc import Callable, Iterable

from headlong.kvcache.windows import SlidingWindows


class SlotAllocator:
    """The lowest free slots go first, which keeps the cache compact."""

    def __init__(
        self, reserve: Callable[[int], None] | None = None, windows: SlidingWindows | None = None
    ) -> None:
        """`reserve` makes room for so many slots, so that a lack of memory fails their taker."""
        self._reserve, self.windows = reserve, windows
        self._references: list[int] = []
        self._free: list[int] = []

    @property
    def in_use(self) -> int:
        return len(self._references) - len(self._free)

    def take(self, count: int) -> list[int]:
        if self._reserve and count > len(self._free):
            self._reserve(self.in_use + count)
        slots = [heapq.heappop(self._free) for _ in range(min(count, len(self._free)))]
        self.share(slots)
        first_new, new = len(self._references), count - len(slots)
        self._references += [1] * new
        slots += range(first_new, first_new + new)
        return slots

    def share(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._references[slot] += 1

    def release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._references[slot] -= 1
            if not self._references[slot]:
                heapq.heappush(self._free, slot)
