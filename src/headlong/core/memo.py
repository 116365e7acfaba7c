"""A few things that are costly to make, kept for their next use."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable
from threading import Lock
from typing import Generic, TypeVar

from cachetools import LRUCache

Value = TypeVar("Value")


class ProcessLock:
    """A forked child gets a lock of its own, or it could wait for a thread that it lacks."""

    def __init__(self) -> None:
        self._locks = defaultdict[int, Lock](Lock)

    def __call__(self) -> Lock:
        return self._locks[os.getpid()]


class Memo(Generic[Value]):
    """An LRU cache. It makes one thing at a time, but finding one never waits for that."""

    def __init__(self, size: int) -> None:
        self._entries = LRUCache[Hashable, Value](size)
        self._finding, self._making = ProcessLock(), ProcessLock()

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        with self._finding():
            if key in self._entries:
                return self._entries[key]
        with self._making():
            with self._finding():
                if key in self._entries:
                    return self._entries[key]
            value = make()
            with self._finding():
                self._entries[key] = value
            return value
