"""Which requests may draw on each other's cached prefixes and remembered text."""

from cachetools import LRUCache

from headlong.engine.scheduler import Scheduler, Tenant

# For each key. A tenant's tables can take tens of megabytes.
MAX_SALTS = 16
# In each key's prefix cache. Each has a list of all its tokens, which the budget does not count.
MAX_SEQUENCES = 1024


class Tenants:
    def __init__(self, scheduler: Scheduler, keys: int) -> None:
        self._unsalted = scheduler.new_tenants(keys or 1, MAX_SEQUENCES)
        self._salted = [LRUCache[bytes, Tenant](MAX_SALTS) for _ in self._unsalted]

    def find(self, key: int | None, salt: bytes | None) -> Tenant:
        """Without a key's number the tenant is new, since anybody could claim a salt."""
        if key is None:
            return self._unsalted[0].sibling()
        if salt is None:
            return self._unsalted[key]
        return self._salted[key].setdefault(salt, self._unsalted[key].sibling())
