"""The one thread that runs passes, and the tickets by which requests reach it."""

import asyncio
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

from headlong.api.runner import Task
from headlong.core.result import Chunk
from headlong.engine.scheduler import Scheduler

# A task's number in its request, and what one pass has added to it or why it failed.
News: TypeAlias = tuple[int, list[Chunk] | BaseException]


@dataclass(eq=False)
class Ticket:
    """The tasks for one prompt of a request."""

    tasks: Sequence[Task]
    # The number of the first of them.
    first: int
    streams: bool
    news: asyncio.Queue[News]
    loop: asyncio.AbstractEventLoop

    def cancel(self) -> None:
        for task in self.tasks:
            task.job.cancelled = True


@dataclass(eq=False)
class _QueuedTask:
    ticket: Ticket
    number: int
    chunks: deque[Chunk] = field(default_factory=deque)
    heard: bool = False

    @property
    def task(self) -> Task:
        return self.ticket.tasks[self.number - self.ticket.first]

    @property
    def may_start(self) -> bool:
        """Once the first of its siblings has read the prompt, the others find it in the cache."""
        first = self.ticket.tasks[0]
        return first is self.task or bool(first.answer.tokens) or first.job.done


class EngineThread:
    def __init__(self, scheduler: Scheduler, batch_size: int) -> None:
        self._scheduler, self._batch_size = scheduler, batch_size
        self._arrived: deque[_QueuedTask] = deque()
        self._waiting: list[_QueuedTask] = []
        self._running: list[_QueuedTask] = []
        self._wanted = threading.Event()
        threading.Thread(target=self._work, name="headlong-engine", daemon=True).start()

    @property
    def running(self) -> int:
        return min(len(self._running), self._scheduler.requests)

    @property
    def waiting(self) -> int:
        return len(self._arrived) + len(self._waiting) + len(self._running) - self.running

    def submit(self, ticket: Ticket) -> None:
        self._arrived.extend(
            [_QueuedTask(ticket, ticket.first + at) for at in range(len(ticket.tasks))]
        )
        self._wanted.set()

    def _work(self) -> None:
        while True:
            self._wanted.wait()
            self._wanted.clear()
            while self._admit():
                failure = None
                try:
                    self._scheduler.step()
                except BaseException as error:
                    # No request was to blame. The thread must live on for those to come.
                    failure = error
                self._report(failure)

    def _admit(self) -> bool:
        while self._arrived:
            self._waiting.append(self._arrived.popleft())
        still_waiting = []
        for entry in self._waiting:
            if entry.task.job.cancelled:
                continue
            if len(self._running) < self._batch_size and entry.may_start:
                entry.task.answer.chunks = entry.chunks
                self._running.append(entry)
                self._scheduler.submit(entry.task.job)
            else:
                still_waiting.append(entry)
        self._waiting = still_waiting
        return bool(self._running)

    def _report(self, failure: BaseException | None) -> None:
        """The event loop is woken once for a pass, and for an unstreamed answer only twice."""
        news: list[tuple[Ticket, News]] = []
        for entry in self._running:
            job, ticket = entry.task.job, entry.ticket
            if entry.chunks and (ticket.streams or job.done or not entry.heard):
                news.append((ticket, (entry.number, list(entry.chunks))))
                entry.chunks.clear()
                entry.heard = True
            if (error := failure or job.error) and not job.cancelled:
                news.append((ticket, (entry.number, error)))
                ticket.cancel()
        self._running = [entry for entry in self._running if not (entry.task.job.done or failure)]
        if news:
            with suppress(RuntimeError):  # The loop has closed.
                news[0][0].loop.call_soon_threadsafe(_deliver, news)


def _deliver(news: list[tuple[Ticket, News]]) -> None:
    for ticket, item in news:
        ticket.news.put_nowait(item)
