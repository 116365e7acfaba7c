"""A few things that are costly to make, kept for their next use."""

import os
from collections.abc import Callable, Hashable
from functools import cache
from threading import Condition
from typing import Generic, TypeVar

from cachetools import LRUCache, cached

Value = TypeVar("Value")


class Memo(Generic[Value]):
    """An LRU cache. Threads that ask for the same key at once wait for one to make it."""

    def __init__(self, size: int) -> None:
        entries = LRUCache[Hashable, Value](size)

        # A forked child needs its own, or it would wait for a thread that it lacks.
        @cache
        def lookup_in(process: int) -> Callable[[Hashable, Callable[[], Value]], Value]:
            return cached(entries, lambda key, _: key, condition=Condition())(
                lambda _, make: make()
            )

        self._lookup_in = lookup_in

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        return self._lookup_in(os.getpid())(key, make)
