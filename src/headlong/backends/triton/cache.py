"""The KV cache, the recurrent states, and the slot tables of the sequences that use them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from headlong.backends.triton.places import SlotPlaces
from headlong.backends.triton.plans import Workspace, power_of_two, stride_of
from headlong.core.batch import Floats
from headlong.core.precision import CachePrecision, Precision
from headlong.models import operations as op

Integers = npt.NDArray[np.int32]

_MIN_SLOTS = 1024
# A snapshot of all layers may take 150 MB, and a record a hundredth of that.
_MIN_SNAPSHOTS, _MIN_RECORDS = 2, 32
_MIN_TABLE_ENTRIES = 2**16
_UNKNOWN = -1


def cache_dtype(precision: Precision, cache_precision: CachePrecision) -> torch.dtype:
    """In a lower precision, attention would round float32 keys to bfloat16 at every reading."""
    if cache_precision == "int8":
        return torch.int8
    return torch.float32 if precision == cache_precision == "full" else torch.bfloat16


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


class KVLayer(NamedTuple):
    """Kernels take these as arguments of the same names."""

    cache: torch.Tensor
    cache_scales: torch.Tensor | None
    places: torch.Tensor | None


class _KVPool:
    def __init__(
        self, workspace: Workspace, shapes: Mapping[int, op.KVShape], dtype: torch.dtype
    ) -> None:
        self.numbers = list(shapes)
        padded = [(heads, 2, stride_of(size)) for heads, size in shapes.values()]
        self._entries = LayerPool(workspace, padded, dtype, _MIN_SLOTS)
        scaled = [shape[:2] for shape in padded if dtype is torch.int8]
        self._scales = LayerPool(workspace, scaled, torch.float32, _MIN_SLOTS)
        self.place_bytes = self._entries.place_bytes + self._scales.place_bytes

    @property
    def places(self) -> int:
        return min(self._entries.places, self._scales.places)

    def reserve(self, places: int) -> None:
        self._entries.reserve(places)
        self._scales.reserve(self._entries.places)

    def layer(self, number: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        at, scales = self.numbers.index(number), self._scales.layers
        return self._entries.layers[at], scales[at] if scales else None


class DeviceCache:
    """A layer is [places, heads, keys and values, padded head size].

    A slot is its own place, except in sliding layers. In int8, each key and value has a scale.
    """

    def __init__(
        self,
        workspace: Workspace,
        shapes: Sequence[op.KVShape],
        dtype: torch.dtype,
        states: Sequence[op.StateShape],
        base: "DeviceCache | None" = None,
        sliding: Sequence[int] = (),
    ) -> None:
        """The attention layers of any `base` come before its own."""
        # That of all programs on this cache, which never run at once.
        self.workspace, self._device = workspace, workspace.device
        self.shapes: list[op.KVShape] = [*(base.shapes if base else ()), *shapes]
        self.states, self.dtype = states, dtype
        if not set(sliding) <= set(range(len(shapes))):
            raise ValueError("a sliding layer is out of range")
        whole = [layer for layer in range(len(shapes)) if layer not in sliding]
        self._whole, self._sliding = (
            _KVPool(workspace, {layer: shapes[layer] for layer in layers}, dtype)
            for layers in (whole, sliding)
        )
        self._places = SlotPlaces(workspace) if sliding else None
        self.slot_bytes = self._whole.place_bytes + self._sliding.place_bytes
        self._base, self._first_layer = base, len(self.shapes) - len(shapes)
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
    def slots(self) -> int:
        return self._whole.places

    @property
    def bytes(self) -> int:
        return sum(pool.places * pool.place_bytes for pool in (self._whole, self._sliding))

    def layer(self, number: int) -> "KVLayer":
        if self._base and number < self._first_layer:
            return self._base.layer(number)
        if self._places and number in self._sliding.numbers:
            return KVLayer(*self._sliding.layer(number), self._places.on_device)
        return KVLayer(*self._whole.layer(number - self._first_layer), None)

    def reserve(self, slots: int) -> None:
        if self._base:
            self._base.reserve(slots)
        self._whole.reserve(self._base.slots if self._base else slots)
        if self._places:
            self._places.reserve(self.slots)
            self._sliding.reserve(1)

    def place(self, written: Sequence[int]) -> None:
        """Before these reserved slots are written: gives each a place in the sliding layers."""
        if self._base:
            self._base.place(written)
        if self._places:
            self._places.assign(written, self._sliding.reserve)

    def forget(self, slots: Sequence[int], /) -> None:
        if self._places:
            self._places.forget(slots)

    def read(self, layer: int, slots: Sequence[int], /) -> Floats:
        numbers = np.asarray(slots[:], np.int64)
        if not 0 <= layer < len(self.shapes) or ((numbers < 0) | (numbers >= self.slots)).any():
            raise ValueError("the cache has no such layer or slot")
        with self._device.running():
            self.place(())
            (entries, scales, places), at = self.layer(layer), self._device.tensor(numbers)
            at = at if places is None else places[at]
            found = entries[at, ..., : self.shapes[layer].size].float()
            found = found if scales is None else found * scales[at, ..., None]
            return self._device.download(found.transpose(1, 2).contiguous())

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
