"""A limit on each key's requests a minute."""

import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from headlong.server.errors import ApiError

# Counts a request of a key. It returns 0, or else the seconds until one would be admitted.
RateLimit: TypeAlias = Callable[[int | None], Awaitable[float]]


class TokenBuckets:
    """A key may spend a whole minute's requests at once."""

    def __init__(self, per_minute: int) -> None:
        self._interval = 60 / per_minute
        self._burst = (per_minute - 1) * self._interval
        # When each key's bucket will be full again.
        self._full: dict[int | None, float] = {}

    async def take(self, key: int | None) -> float:
        now = time.monotonic()
        full = max(now, self._full.get(key, now))
        if (wait := full - now - self._burst) > 0:
            return wait
        self._full[key] = full + self._interval
        return 0.0


def local_rate_limit(per_minute: int | None) -> RateLimit | None:
    return None if per_minute is None else TokenBuckets(per_minute).take


async def check_rate(limit: RateLimit, key: int | None) -> None:
    if seconds := math.ceil(await limit(key)):
        message = f"This key has reached its rate limit. Try again in {seconds} s."
        raise ApiError(429, message, None, "rate_limit_exceeded", {"Retry-After": str(seconds)})
