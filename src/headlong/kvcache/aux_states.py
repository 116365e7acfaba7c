"""The target's hidden states, from the pass that made them until a drafter has read them."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Self

from headlong.core.batch import Floats, SequenceState


class DrafterKV(NamedTuple):
    """The positions for which a drafter has KV."""

    runs: tuple[range, ...] = ()
    # Whether a token's KV depends on the next token too, as in EAGLE.
    reads_next: bool = False

    def within(self, length: int) -> "DrafterKV":
        cut = (range(run.start, min(run.stop, length - self.reads_next)) for run in self.runs)
        return self._replace(runs=tuple(filter(None, cut)))


class AuxStates(SequenceState):
    """A drafter keeps its KV for a token in that token's slot, so the prefix cache keeps it too."""

    def __init__(self) -> None:
        # The layers whose inputs the decoder is to leave here, as in FeatureDesign. None for none.
        self.layers: tuple[int, ...] | None = None
        # The states of the last committed tokens, and by slot those of pending rows.
        self.unread = deque[Floats]()
        self.pending: dict[int, Floats] = {}
        self.cached: dict[object, DrafterKV] = {}

    def collect(self, layers: tuple[int, ...], most: int | None) -> None:
        """From now on. Only the `most` latest unread states are kept."""
        self.layers, self.unread = layers, deque(maxlen=most)

    def commit(self, slots: Sequence[int]) -> None:
        for slot in slots if self.layers is not None else ():
            if slot in self.pending:
                self.unread.append(self.pending.pop(slot))
            else:
                self.unread.clear()

    def discard(self, slots: Sequence[int]) -> None:
        for slot in slots if self.pending else ():
            self.pending.pop(slot, None)

    def roll_back(self, length: int) -> None:
        self.unread.clear()
        self.cached = self.branch(length).cached

    def branch(self, length: int) -> Self:
        """It collects nothing."""
        branch = type(self)()
        branch.cached = {drafter: kv.within(length) for drafter, kv in self.cached.items()}
        return branch
