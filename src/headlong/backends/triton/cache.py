"""The KV cache, and the slot tables of the sequences that use it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import numpy.typing as npt
import torch

from headlong.backends.triton.plans import Workspace, power_of_two, stride_of
from headlong.core.batch import Floats

Integers = npt.NDArray[np.int32]

_MIN_SLOTS = 1024
_MIN_TABLE_ENTRIES = 2**16
_UNKNOWN = -1


class DeviceCache:
    """Each layer is [slots, heads, keys and values, padded head size], and zero until written."""

    def __init__(
        self, workspace: Workspace, layers: int, heads: int, head_size: int, dtype: torch.dtype
    ) -> None:
        # That of all programs on this cache, which never run at once.
        self.workspace, self._device = workspace, workspace.device
        self.heads, self.head_size, self.stride = heads, head_size, stride_of(head_size)
        self.dtype, self.slots = dtype, 0
        self.slot_bytes = layers * heads * 2 * self.stride * dtype.itemsize
        self.layers = [self._layer(0)] * layers
        self.tables = torch.empty(0, dtype=torch.int32, device=self._device.where)
        # What `tables` is known to hold.
        self._known: Integers = np.empty(0, np.int32)

    def read(self, layer: int, slots: Sequence[int], /) -> Floats:
        numbers = np.asarray(slots[:], np.int64)
        if not 0 <= layer < len(self.layers) or ((numbers < 0) | (numbers >= self.slots)).any():
            raise ValueError("the cache has no such layer or slot")
        with self._device.running():
            entries = self.layers[layer][self._device.tensor(numbers), ..., : self.head_size]
            return self._device.download(entries.transpose(1, 2).float().contiguous())

    def reserve(self, slots: int) -> None:
        """It doubles if there is room, a layer at a time, so that it never exists twice."""
        if slots <= self.slots:
            return
        with self._device.running():
            self.workspace.forget_plans()
            roomy = self.slots + self._device.free_memory() // 2 // self.slot_bytes
            try:
                self._resize(max(slots, min(roomy, max(_MIN_SLOTS, power_of_two(slots)))))
            except torch.OutOfMemoryError:
                # The layers that did grow would leave later requests no memory.
                self._resize(self.slots)
                raise

    @contextmanager
    def editing_tables(self, places: Sequence[tuple[int, Integers]]) -> Iterator[Integers]:
        """The edits that put each table at its place. The body has the device make them."""
        end = max(start + len(table) for start, table in places)
        if end > len(self._known):
            self.workspace.forget_plans()
            self._known, count = self._known[:0], max(_MIN_TABLE_ENTRIES, power_of_two(end))
            self.tables = torch.empty(count, dtype=torch.int32, device=self._device.where)
            self._known = np.full(count, _UNKNOWN, np.int32)
        changes = []
        for start, table in places:
            (changed,) = (self._known[start : start + len(table)] != table).nonzero()
            changes.append(np.stack([changed + start, table[changed]], 1, dtype=np.int32))
        edits = np.concatenate(changes)
        # After an interrupt, nobody knows whether the edits were made.
        self._known[edits[:, 0]] = _UNKNOWN
        yield edits
        self._known[edits[:, 0]] = edits[:, 1]

    def _layer(self, slots: int) -> torch.Tensor:
        shape = slots, self.heads, 2, self.stride
        return torch.zeros(shape, dtype=self.dtype, device=self._device.where)

    def _resize(self, slots: int) -> None:
        for at in range(len(self.layers)):
            if len(self.layers[at]) != slots:
                layer = self._layer(slots)
                layer[: self.slots] = self.layers[at][: self.slots]
                self.layers[at] = layer
        self.slots = slots
