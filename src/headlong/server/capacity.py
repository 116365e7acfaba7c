"""What every server has: tenants, workers, metrics, and a bound on the requests that it takes."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from headlong.engine.scheduler import Scheduler
from headlong.server.errors import ApiError
from headlong.server.metrics import Metrics
from headlong.server.settings import Settings
from headlong.server.tenants import Tenants
from headlong.server.workers import Workers

_LATENCY_RATE = 0.1
_MAX_RETRY_SECONDS = 60


class BoundedService:
    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self.settings = settings
        scheduler.slot_budget = self._slots = settings.cache_tokens or scheduler.slot_budget
        scheduler.max_requests, scheduler.takes_turns = settings.batch_size, True
        self.tenants = Tenants(scheduler, len(settings.keys))
        self._capacity = settings.batch_size + settings.queue_size
        self.workers = Workers(2 * self._capacity)
        self.metrics = Metrics(scheduler)
        self._taken, self._usual_seconds = Counter[int | None](), 1.0

    @contextmanager
    def place(self, count: int, key: int | None) -> Iterator[None]:
        """Answers count against the capacity from before they are tokenised until they are sent.

        A key always gets its equal share, even if the others have taken everything.
        """
        share = self._capacity // len(self.settings.keys) if self.settings.keys else 0
        if self._taken.total() + count > self._capacity and self._taken[key] + count > share:
            seconds = min(math.ceil(self._usual_seconds / 2), _MAX_RETRY_SECONDS)
            message = "The server's queue is full. Try again later."
            raise ApiError(429, message, None, "rate_limit_exceeded", {"Retry-After": str(seconds)})
        self._taken[key] += count
        try:
            yield
        finally:
            self._taken[key] -= count

    def note_latency(self, seconds: float) -> None:
        self.metrics.latency.observe(seconds)
        self._usual_seconds += (seconds - self._usual_seconds) * _LATENCY_RATE
