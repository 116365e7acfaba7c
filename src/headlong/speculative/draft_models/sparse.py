"""Over a long cache, a self-draft attends only to the latest keys and the best older blocks.

In each pass, each head chooses by Quest's bound on a block's scores (Tang et al., 2024).
"""

import math

from headlong.backends.base import Backend
from headlong.core import _native
from headlong.kvcache.sequence import CachedSequence

_BLOCKS = 32
_RECENT_KEYS = 256
# Most heads put much of their weight on the first tokens, which the bound does not show.
_SINK_BLOCKS = 1
# Below this, choosing would save less than its wrong guesses cost.
_MIN_KEYS = 1536


class SparseAttention:
    """One request's summaries of its keys. Making them reads each key once."""

    def __init__(self, backend: Backend) -> None:
        maker = backend.variants.decoder.cache.distant if backend.variants else None
        self._maker = maker if backend.key_costs.reading else None
        self._selection: _native.BlockSelection | None = None

    @property
    def max_keys(self) -> float:
        """About as many keys as a pass then pays for, with the summaries that it reads."""
        return _MIN_KEYS * 2 / 3 if self._maker else math.inf

    def restrict(self, branch: CachedSequence) -> None:
        """The branch must have only the target's tokens so far."""
        table = branch.held[0]
        if self._maker and len(table) >= _MIN_KEYS and table.distant is None:
            if self._selection is None:
                self._selection = self._maker.selection(_BLOCKS, _SINK_BLOCKS, True)
            self._selection.cover(table, len(table) - _RECENT_KEYS)
            branch.attend_to(self._selection)
