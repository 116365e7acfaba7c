"""Sorted speculative decoding: a token leaves at the first depth that is sure of it."""

from headlong.core.batch import Steps
from headlong.speculative.trained.loaded import LoadedCacheDrafter
from headlong.speculative.trained.round import DraftRound

# The top probability at which a token leaves early, and below which the deepest exit ends a draft.
_SURE, _UNSURE = 0.8, 0.4


def exit_names(count: int) -> list[str]:
    return [f"exit{depth}" for depth in range(1, count + 1)]


def by_exits(trained: LoadedCacheDrafter, current: DraftRound) -> Steps[int]:
    """Each exit has keys for the tokens that it has run, and first runs those that it skipped."""
    names = exit_names(len(trained.runners))
    while len(current.columns) < current.context.depth:
        for name in names:
            options = yield from current.catch_up(name)
            if not options or options[0][1] >= _SURE:
                break
        if not current.add(options) or options[0][1] < _UNSURE:
            break
    return len(current.columns)
