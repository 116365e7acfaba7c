"""The prefix cache: recent sequences whose keys later requests can reuse."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

from headlong.core.batch import SequenceStates
from headlong.core.request import shared_length
from headlong.kvcache.slots import SlotAllocator

# Each kept sequence is compared with each new prompt.
_MAX_KEPT_SEQUENCES = 32
# A recurrent state is worth keeping where prompts part, if it saves so many tokens.
_MIN_FORK_GAIN = 16


class _CachedPrefix(NamedTuple):
    tokens: list[int]
    slots: list[int]
    states: SequenceStates
    salt: object


class PrefixCache:
    """Recent sequences whose keys are still in the cache.

    A token's keys depend only on the tokens before it, so reusing them changes no bit.
    """

    def __init__(self, slots: SlotAllocator, max_tokens: int) -> None:
        self._slots = slots
        self._max_tokens = max_tokens
        self._kept: list[_CachedPrefix] = []  # The least recently used first.
        self._salt: object = None

    def salted(self, salt: object) -> Self:
        """A view that shares the budget, and finds only what was kept with this very salt."""
        view = copy.copy(self)
        view._salt = salt
        return view

    def borrow(self, tokens: Sequence[int]) -> tuple[list[int], SequenceStates]:
        """The slots and states of the longest known prefix. The caller must release them."""
        lengths = [
            shared_length(kept.tokens, tokens) if kept.salt is self._salt else 0
            for kept in self._kept
        ]
        if not any(lengths):
            return [], SequenceStates()
        reusable = [
            kept.states.reusable(length) if length else 0
            for kept, length in zip(self._kept, lengths, strict=True)
        ]
        # Among equals, the most recent.
        length, _, index = max(zip(reusable, lengths, range(len(lengths)), strict=True))
        found = self._kept[index]
        if length:
            self._kept.append(self._kept.pop(index))
        self._slots.share(slots := found.slots[:length])
        states = found.states.branch(length)
        if max(lengths) - length >= _MIN_FORK_GAIN:
            for state in states.values():
                state.expect_fork(max(lengths))
        return slots, states

    def keep(self, tokens: list[int], slots: list[int], states: SequenceStates) -> None:
        """The newest sequence stays even if it alone is over the limit: its memory is spent."""
        if not tokens or not self._max_tokens:
            return
        self._slots.share(slots)
        for index in reversed(range(len(self._kept))):
            kept = self._kept[index]
            if kept.salt is self._salt and kept.tokens == tokens[: len(kept.tokens)]:
                self._drop(index)
        snapshot = states.branch(len(tokens))
        self._kept.append(_CachedPrefix(tokens.copy(), slots.copy(), snapshot, self._salt))
        while len(self._kept) > 1 and self._over_limit():
            self._drop(0)

    def _over_limit(self) -> bool:
        tokens = sum(len(kept.tokens) for kept in self._kept) + sum(
            state.held_slots for kept in self._kept for state in kept.states.values()
        )
        return len(self._kept) > _MAX_KEPT_SEQUENCES or tokens > self._max_tokens

    def _drop(self, index: int) -> None:
        dropped = self._kept.pop(index)
        self._slots.release(dropped.slots)
        dropped.states.release()
