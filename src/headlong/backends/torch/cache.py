"""Keys and values by slot, behind the interface of transformers' caches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from transformers.cache_utils import Cache

# Slots that lie in one run need no index, and are read without a copy.
Selection: TypeAlias = slice | torch.Tensor

_FIRST_CAPACITY = 1024


def as_run(slots: Sequence[int]) -> slice | None:
    first = slots[0] if slots else 0
    stop = first + len(slots)
    return slice(first, stop) if list(slots) == list(range(first, stop)) else None


class TorchKVCache:
    """For each layer, a tensor [slots, heads, size] of keys and one of values.

    Each takes its shape, type and device from what is first written to it. They are allocated
    ahead, and double when the slots outgrow them.
    """

    def __init__(self) -> None:
        self._tensors: dict[tuple[object, ...], torch.Tensor] = {}
        # Cross-attention has slots of its own, so it can share a tensor of the same shape.
        self._keys: dict[tuple[int, int, bool], tuple[object, ...]] = {}
        self._capacity = _FIRST_CAPACITY

    @property
    def slot_bytes(self) -> int:
        return sum(tensor[0].nbytes for tensor in self._tensors.values())

    def reserve(self, slots: int) -> None:
        while self._capacity < slots:
            self._capacity *= 2
        for key, tensor in self._tensors.items():
            if len(tensor) < slots:
                grown = self._allocate(tensor)
                grown[: len(tensor)] = tensor
                self._tensors[key] = grown

    def write(self, name: tuple[int, int, bool], slots: Selection, states: torch.Tensor) -> None:
        rows = states[0].transpose(0, 1)
        key = self._keys[name] = (*name[:2], rows.shape[1:], rows.dtype)
        if key not in self._tensors:
            self._tensors[key] = self._allocate(rows)
        self._tensors[key][slots] = rows

    def read(self, name: tuple[int, int, bool], slots: Selection) -> torch.Tensor:
        tensor = self._tensors[self._keys[name]]
        if isinstance(slots, slice):
            return tensor[slots].transpose(0, 1)[None]
        return tensor.index_select(0, slots.to(tensor.device)).transpose(0, 1)[None]

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        # A tensor from a caller's inference mode could not be written outside of it.
        with torch.inference_mode(False):
            return like.new_empty((self._capacity, *like.shape[1:]))


@dataclass(frozen=True, slots=True)
class CacheAccess:
    """Where one call writes its new keys, and which keys it reads."""

    written: Selection
    read: Selection
    key_count: int
    # What the model is told about the number of earlier tokens.
    past: int | torch.Tensor
    cross: bool = False


def slot_cache(cache: TorchKVCache, access: CacheAccess, layers: int) -> Cache:
    views: list[Any] = [_CacheLayer(cache, access, index) for index in range(layers)]
    return Cache(layers=views)


@dataclass(frozen=True, slots=True)
class _CacheLayer:
    """What transformers asks of a layer of its cache, during one call."""

    cache: TorchKVCache
    access: CacheAccess
    index: int

    is_compileable = False
    is_sliding = False

    @property
    def keys(self) -> torch.Tensor:
        return self.cache.read((self.index, 0, self.access.cross), self.access.read)

    @property
    def values(self) -> torch.Tensor:
        return self.cache.read((self.index, 1, self.access.cross), self.access.read)

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        for role, states in enumerate((keys, values)):
            self.cache.write((self.index, role, self.access.cross), self.access.written, states)
        return self.keys, self.values

    def get_seq_length(self) -> int | torch.Tensor:
        return self.access.past

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.access.key_count, 0
