"""The thread that runs passes for event loops, and the tickets by which requests reach it."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias
from weakref import WeakKeyDictionary

from headlong.api.runner import RequestRunner, Task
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

    @property
    def done(self) -> bool:
        return all(task.job.done for task in self.tasks)

    def has_news(self) -> bool:
        """An unstreamed answer has updates only twice: at its first token, and at its end."""
        return self.done or any(
            (task.answer.chunks and self._wants(number, task))
            or (task.job.error and not task.job.cancelled)
            for number, task in enumerate(self.tasks, self.first)
        )

    def _wants(self, number: int, task: Task) -> bool:
        return self.streams or task.job.done or number not in self._heard

    def take_updates(self) -> Iterator[Update]:
        for number, task in enumerate(self.tasks, self.first):
            job, chunks = task.job, task.answer.chunks
            if chunks and self._wants(number, task):
                # Another thread may be running a pass, and adding to them.
                yield number, [chunks.popleft() for _ in range(len(chunks))]
                self._heard.add(number)
            if job.error and not job.cancelled:
                yield number, job.error
                self.cancel()


class EngineThread:
    """It runs while there are tickets. One that `stays` waits for more, and holds up no exit."""

    def __init__(self, stays: bool = False) -> None:
        self._stays = stays
        self._thread: threading.Thread | None = None
        self._tickets: list[Ticket] = []
        self._changed = threading.Condition()

    def submit(self, scheduler: Scheduler, ticket: Ticket) -> None:
        """The scheduler must always be the same."""
        for task in ticket.tasks:
            scheduler.submit(task.job)
        with self._changed:
            self._tickets.append(ticket)
            self._changed.notify()
            # A forked child has none of its parent's threads.
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(
                    target=self._work, args=[scheduler], name="headlong-engine", daemon=self._stays
                )
                self._thread.start()

    def _work(self, scheduler: Scheduler) -> None:
        while self._has_tickets():
            try:
                scheduler.run_until(lambda: any(one.has_news() for one in self._tickets.copy()))
            except BaseException as error:
                # No request was to blame. The thread must live on for those to come.
                for job in scheduler.running:
                    job.error = job.error or error
            self._report()

    def _has_tickets(self) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: self._tickets, None if self._stays else 0):
                self._thread = None
            return bool(self._tickets)

    def _report(self) -> None:
        """An event loop is woken once for a pass."""
        by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Ticket, Update]]] = {}
        for ticket in self._tickets.copy():
            if ticket.done:
                self._tickets.remove(ticket)
            for update in ticket.take_updates():
                by_loop.setdefault(ticket.loop, []).append((ticket, update))
        for loop, updates in by_loop.items():
            try:
                loop.call_soon_threadsafe(_deliver, updates)
            except RuntimeError:  # The loop has closed.
                for ticket, _ in updates:
                    ticket.cancel()


def _deliver(updates: list[tuple[Ticket, Update]]) -> None:
    for ticket, item in updates:
        ticket.updates.put_nowait(item)


_threads: WeakKeyDictionary[Scheduler, EngineThread] = WeakKeyDictionary()


async def chunks_of(
    runner: RequestRunner, prompt: object, options: Mapping[str, object], streams: bool
) -> AsyncGenerator[Chunk, None]:
    """Nothing here blocks the event loop: the prompt is tokenised in a thread too."""
    runner.scheduler.check_can_wait()
    task = await asyncio.to_thread(runner.prepare, prompt, options)
    ticket = Ticket([task], 0, streams, asyncio.Queue(), asyncio.get_running_loop())
    try:
        _threads.setdefault(runner.scheduler, EngineThread()).submit(runner.scheduler, ticket)
        while True:
            _, chunks = await ticket.updates.get()
            if isinstance(chunks, BaseException):
                raise chunks
            for chunk in chunks:
                yield chunk
            if chunks[-1].result:
                return
    finally:
        ticket.cancel()
