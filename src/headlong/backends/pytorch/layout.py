"""What a model is told about the rows of a call: their positions, masks and slots."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Self

import torch

from headlong.backends.pytorch.cache import Access, as_run
from headlong.backends.pytorch.devices import upload
from headlong.backends.pytorch.indices import Indices
from headlong.backends.pytorch.network import Network


class Counting(Enum):
    """How a model works out its rows' positions, beyond any `position_ids`.

    Most add the cache's length to the row's number. That length may be a tensor, as it is for
    transformers' static caches, and so can put each row where it belongs without a hook or a patch.
    """

    # position = row + length
    BY_ROW = auto()
    # distance = key - (row + length), as for T5's bias.
    BY_PAIR = auto()
    # The model needs the length as a number, and has only `position_ids` to go by.
    NOT_AT_ALL = auto()


class Layout:
    """The indices of a call as tensors, in the order of `Indices`, and the masks made of them."""

    def __init__(
        self,
        network: Network,
        sent: Sequence[torch.Tensor],
        runs: Sequence[slice | None] = (None,) * 4,
        first_position: int = 0,
    ) -> None:
        """`runs` stand in for those of the four lists of slots that need no index."""
        self._network = network
        self.tokens, self.positions, self.outputs, self._key_positions = sent[:4]
        self._extra_rows, self._extra_keys = sent[4:6]
        self._spans = sent[6].view(-1, 4, 1)
        self._selections = [run or index for run, index in zip(runs, sent[7:], strict=True)]
        _, self._key_count, self._new_source_count, self._source_count = (
            slots.stop - slots.start if isinstance(slots, slice) else len(slots)
            for slots in self._selections
        )
        self._first_position = first_position

    @classmethod
    def send(cls, network: Network, indices: Indices) -> Self:
        """In one transfer."""
        runs = [as_run(slots) for slots in indices[-4:]]
        scattered = (() if run else slots for run, slots in zip(runs, indices[-4:], strict=True))
        sent = upload(network.device, *indices[:-4], *scattered)
        return cls(network, sent, runs, indices.positions[0])

    def self_access(self, counting: Counting) -> Access:
        written, read, _, _ = self._selections
        return Access(written, read, self._key_count, self._past(counting))

    def cross_access(self) -> Access:
        # The model projects the encoder's states only if the cache claims to be empty.
        past = 0 if self._new_source_count else self._source_count
        _, _, written, read = self._selections
        return Access(written, read, self._source_count, past, cross=True)

    def self_mask(self) -> torch.Tensor | dict[str, torch.Tensor]:
        """A model with several types of layer takes a mask for each."""
        seen = self._between(self._spans[:, 0], self._spans[:, 1], self._key_count)
        seen.view(-1).index_fill_(0, self._extra_rows * self._key_count + self._extra_keys, True)
        rows, keys = self.positions[:, None], self._key_positions
        masks, dtype = {}, self._network.dtype
        for kind, (window,) in self._network.windows.items():
            if window is None:
                masks[kind] = additive(seen, dtype)
            elif kind == "chunked_attention":
                masks[kind] = additive(seen & (keys // window == rows // window), dtype)
            else:
                masks[kind] = additive(seen & (keys > rows - window), dtype)
        return masks if len(masks) > 1 else masks.popitem()[1]

    def cross_mask(self) -> torch.Tensor:
        seen = self._between(self._spans[:, 2], self._spans[:, 3], self._source_count)
        return additive(seen, self._network.dtype)

    def _past(self, counting: Counting) -> int | torch.Tensor:
        if counting is Counting.NOT_AT_ALL:
            return self._first_position
        shifts = self.positions - self._numbers(len(self.positions))
        if counting is Counting.BY_ROW:
            return shifts
        return shifts[:, None] - (self._key_positions - self._numbers(self._key_count))

    def _between(self, starts: torch.Tensor, ends: torch.Tensor, count: int) -> torch.Tensor:
        numbers = self._numbers(count)
        return (starts <= numbers) & (numbers < ends)

    def _numbers(self, count: int) -> torch.Tensor:
        return torch.arange(count, device=self._network.device)


def additive(seen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask that transformers takes as it is, from booleans [rows, keys]."""
    hidden = torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype)
    return hidden.masked_fill_(seen, 0)[None, None]
