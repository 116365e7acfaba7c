"""Threads for a request's own work, which neither the event loop nor the engine may wait for."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import Any, TypeVar

from headlong.tokenizer.base import Tokenizer

Value = TypeVar("Value")

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)
_running: set[threading.Event] = set()


def check_cancelled() -> None:
    """Ends the work of this thread if its client has gone. In any other thread it does nothing."""
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise CancelledError


def any_running() -> bool:
    return bool(_running)


class Workers:
    def __init__(self, requests: int) -> None:
        """Each request that the server admits can have a thread, so none waits for one."""
        self._pool = ThreadPoolExecutor(requests, "headlong-request")

    async def run(self, work: Callable[..., Value], *arguments: object) -> Value:
        """If cancelled, it still waits for the thread, so that the request counts as running."""
        cancelled = threading.Event()

        def watched() -> Value:
            _cancelled.set(cancelled)
            _running.add(cancelled)
            try:
                check_cancelled()
                return work(*arguments)
            finally:
                _running.remove(cancelled)

        future = asyncio.get_running_loop().run_in_executor(self._pool, Context().run, watched)
        # An error that nobody asks for would be logged, and it may quote a prompt.
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            cancelled.set()
            await asyncio.wait([future])
            raise
        return future.result()


class CancellableTokenizer:
    """Truncating a prompt or tokenising a document takes many calls. Each is a chance to stop.

    `encode_answer` is not, since the grammar's library calls it and cannot take an exception.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Drafters call this for every token, and `__getattr__` is slow.
        self.spell = tokenizer.spell

    def count(self, text: str) -> int:
        """A caller may look this up once, and then call it for each chunk."""
        check_cancelled()
        return self._tokenizer.count(text)

    def __getattr__(self, name: str) -> Any:
        if name != "encode_answer":
            check_cancelled()
        return getattr(self._tokenizer, name)
