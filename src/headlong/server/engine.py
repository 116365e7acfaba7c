"""The one thread that runs passes, and the tickets by which requests reach it."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

from headlong.api.runner import Task
from headlong.core.result import Chunk
from headlong.engine.scheduler import Scheduler

# A task's number in its request, and what one pass has added to it or why it failed.
Update: TypeAlias = tuple[int, list[Chunk] | BaseException]


@dataclass(eq=False)
class Ticket:
    """The tasks for one prompt of a request."""

    tasks: Sequence[Task]
    # The number of the first of them.
    first: int
    streams: bool
    updates: asyncio.Queue[Update]
    loop: asyncio.AbstractEventLoop

    def __post_init__(self) -> None:
        self._heard: set[int] = set()
        leader, *others = self.tasks
        for task in self.tasks:
            task.answer.chunks = deque()
        # Once the first has prefilled the prompt, the others find it in the prefix cache.
        for task in others:
            task.job.may_start = lambda: bool(leader.answer.tokens) or leader.job.done

    def cancel(self) -> None:
        for task in self.tasks:
            task.job.cancelled = True

    def take_updates(self) -> Iterator[Update]:
        """An unstreamed answer has updates only twice: at its first token, and at its end."""
        for number, task in enumerate(self.tasks, self.first):
            job, chunks = task.job, task.answer.chunks
            if chunks and (self.streams or job.done or number not in self._heard):
                yield number, list(chunks)
                chunks.clear()
                self._heard.add(number)
            if job.error and not job.cancelled:
                yield number, job.error
                self.cancel()


class EngineThread:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._tickets: list[Ticket] = []
        self._wanted = threading.Event()
        threading.Thread(target=self._work, name="headlong-engine", daemon=True).start()

    def submit(self, ticket: Ticket) -> None:
        for task in ticket.tasks:
            self._scheduler.submit(task.job)
        self._tickets.append(ticket)
        self._wanted.set()

    def _work(self) -> None:
        while self._wanted.wait():
            self._wanted.clear()
            while self._tickets:
                try:
                    self._scheduler.step()
                except BaseException as error:
                    # No request was to blame. The thread must live on for those to come.
                    for job in self._scheduler.running:
                        job.error = job.error or error
                self._report()

    def _report(self) -> None:
        """The event loop is woken once for a pass."""
        updates: list[tuple[Ticket, Update]] = []
        for ticket in self._tickets.copy():
            if all(task.job.done for task in ticket.tasks):
                self._tickets.remove(ticket)
            updates += ((ticket, item) for item in ticket.take_updates())
        if updates:
            with suppress(RuntimeError):  # The loop has closed.
                updates[0][0].loop.call_soon_threadsafe(_deliver, updates)


def _deliver(updates: list[tuple[Ticket, Update]]) -> None:
    for ticket, item in updates:
        ticket.updates.put_nowait(item)
