"""A few things that are costly to make, kept for their next use."""

import os
import threading
from collections.abc import Callable, Hashable
from itertools import count
from typing import Generic, TypeVar
from weakref import WeakSet

Kept = TypeVar("Kept")


class Shelf(Generic[Kept]):
    """Drops what was used least recently. Finding one thing never waits for another to be made."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._kept: dict[Hashable, tuple[Kept, list[int]]] = {}
        self._clock = count()
        self._making = threading.Lock()
        _SHELVES.add(self)

    def get(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        if (entry := self._kept.get(key)) is None:
            with self._making:
                if (entry := self._kept.get(key)) is None:
                    entry = self._kept[key] = make(), [next(self._clock)]
                    if len(self._kept) > self._most:
                        del self._kept[min(self._kept, key=lambda key: self._kept[key][1])]
        kept, last_use = entry
        last_use[0] = next(self._clock)
        return kept

    def contents(self) -> list[Kept]:
        # The copy is made in one step, since another thread may be adding to the shelf.
        return [kept for kept, _ in self._kept.copy().values()]


_SHELVES: WeakSet[Shelf] = WeakSet()  # type: ignore[type-arg]


def _unlock_all() -> None:
    """A child lacks the thread that was making something."""
    for shelf in _SHELVES:
        shelf._making = threading.Lock()


os.register_at_fork(after_in_child=_unlock_all)
