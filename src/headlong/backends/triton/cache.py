"""The KV cache, the recurrent states, and the slot tables of the sequences that use them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import numpy.typing as npt
import torch

from headlong.backends.triton.plans import Workspace, power_of_two, stride_of
from headlong.core.batch import Floats
from headlong.models import operations as op

Integers = npt.NDArray[np.int32]

_MIN_SLOTS = 1024
# A snapshot of all layers may take 150 MB, and a record a hundredth of that.
_MIN_SNAPSHOTS, _MIN_RECORDS = 2, 32
_MIN_TABLE_ENTRIES = 2**16
_UNKNOWN = -1


class LayerPool:
    """For each layer, a tensor of numbered places, which are zero until written."""

    def __init__(
        self,
        workspace: Workspace,
        shapes: Sequence[tuple[int, ...]],
        dtype: torch.dtype,
        least: int,
    ) -> None:
        self._workspace, self._shapes, self._dtype, self._least = workspace, shapes, dtype, least
        self.places, self.place_bytes = 0, sum(map(math.prod, shapes)) * dtype.itemsize
        self.layers = [self._layer(at, 0) for at in range(len(shapes))]

    def reserve(self, places: int) -> None:
        """It doubles if there is room, a layer at a time, so that it never exists twice."""
        if places <= self.places:
            return
        with self._workspace.device.running():
            self._workspace.forget_plans()
            free = self._workspace.device.free_memory()
            roomy = self.places + free // 2 // max(1, self.place_bytes)
            try:
                self._resize(max(places, min(roomy, max(self._least, power_of_two(places)))))
            except torch.OutOfMemoryError:
                # The layers that did grow would leave later requests no memory.
                self._resize(self.places)
                raise

    def _layer(self, at: int, places: int) -> torch.Tensor:
        shape = places, *self._shapes[at]
        return torch.zeros(shape, dtype=self._dtype, device=self._workspace.device.where)

    def _resize(self, places: int) -> None:
        for at in range(len(self.layers)):
            if len(self.layers[at]) != places:
                layer = self._layer(at, places)
                layer[: self.places] = self.layers[at][: self.places]
                self.layers[at] = layer
        self.places = places


class DeviceCache:
    """A layer of `entries` is [slots, heads, keys and values, padded head size]."""

    def __init__(
        self,
        workspace: Workspace,
        shapes: Sequence[op.KVShape],
        dtype: torch.dtype,
        states: Sequence[op.StateShape],
        base: "DeviceCache | None" = None,
    ) -> None:
        """The attention layers of any `base` come before its own."""
        # That of all programs on this cache, which never run at once.
        self.workspace, self._device = workspace, workspace.device
        self.shapes: list[op.KVShape] = [*(base.shapes if base else ()), *shapes]
        self.states, self.dtype = states, dtype
        padded = [(heads, 2, stride_of(size)) for heads, size in shapes]
        self.entries = LayerPool(workspace, padded, dtype, _MIN_SLOTS)
        self.slot_bytes, self._base = self.entries.place_bytes, base
        # A state adds up the whole sequence, so it is never rounded.
        self.snapshots = LayerPool(
            workspace, [(stride_of(one.state),) for one in states], torch.float32, _MIN_SNAPSHOTS
        )
        self.records = LayerPool(
            workspace, [(stride_of(one.record),) for one in states], torch.float32, _MIN_RECORDS
        )
        self.tables = torch.empty(0, dtype=torch.int32, device=self._device.where)
        # What `tables` is known to hold.
        self._known: Integers = np.empty(0, np.int32)

    @property
    def layers(self) -> list[torch.Tensor]:
        return [*(self._base.layers if self._base else ()), *self.entries.layers]

    def reserve(self, slots: int) -> None:
        if self._base:
            self._base.reserve(slots)
        self.entries.reserve(self._base.entries.places if self._base else slots)

    def read(self, layer: int, slots: Sequence[int], /) -> Floats:
        numbers, layers = np.asarray(slots[:], np.int64), self.layers
        if not 0 <= layer < len(layers) or ((numbers < 0) | (numbers >= self.entries.places)).any():
            raise ValueError("the cache has no such layer or slot")
        with self._device.running():
            entries = layers[layer][self._device.tensor(numbers), ..., : self.shapes[layer].size]
            return self._device.download(entries.transpose(1, 2).float().contiguous())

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
