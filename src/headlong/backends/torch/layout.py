"""The rows of several sequences, laid end to end as the one sequence of a call."""

from enum import Enum, auto

import torch

from headlong.backends.torch.cache import CacheAccess, as_run
from headlong.backends.torch.devices import upload
from headlong.backends.torch.network import TorchModel
from headlong.core.batch import ForwardBatch


class PositionScheme(Enum):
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


class FlatBatch:
    """Gathers the integers on the host, sends them in one transfer, and makes masks of them."""

    def __init__(self, network: TorchModel, batch: ForwardBatch, fresh: ForwardBatch) -> None:
        """`fresh` are the sequences whose encoder's hidden states have not yet become keys."""
        self._network = network
        keys = [slot for rows in batch for slot in rows.table]
        written = [slot for rows in batch for slot in rows.slots]
        sources = [slot for rows in batch for slot in rows.source]
        new_sources = [slot for rows in fresh for slot in rows.source]
        self.slots_needed = max(written + sources) + 1
        self._key_count, self._source_count = len(keys), len(sources)
        self._first_position = batch[0].positions[0]

        key_positions: list[int] = []
        extras: list[int] = []
        outputs: list[int] = []
        # For each row: its first key, the end of its prefix, and the same for its source.
        spans: list[int] = []
        row = source = 0
        for rows in batch:
            first, source_end = len(key_positions), source + len(rows.source)
            key_positions += range(len(rows.table) - len(rows.slots) - len(rows.side_positions))
            key_positions += rows.side_positions
            key_positions += rows.positions
            for prefix, entries in zip(rows.prefixes, rows.extras, strict=True):
                spans += (first, first + prefix, source, source_end)
                extras += (row * len(keys) + first + entry for entry in entries)
                row += 1
            outputs += range(row - rows.outputs, row)
            source = source_end

        selections = (written, keys, new_sources, sources)
        runs = [as_run(slots) for slots in selections]
        sent = upload(
            network.device,
            [token for rows in batch for token in rows.tokens],
            [position for rows in batch for position in rows.positions],
            outputs,
            key_positions,
            extras,
            spans,
            *(() if run else slots for run, slots in zip(runs, selections, strict=True)),
        )
        self.tokens, self.positions, self.outputs, self._key_positions, self._extras = sent[:5]
        self._spans = sent[5].view(-1, 4, 1)
        self._selections = [run or index for run, index in zip(runs, sent[6:], strict=True)]
        self._has_new_sources = bool(new_sources)

    def self_access(self, scheme: PositionScheme) -> CacheAccess:
        written, read, _, _ = self._selections
        return CacheAccess(written, read, self._key_count, self._past(scheme))

    def cross_access(self) -> CacheAccess:
        # The model projects the encoder's states only if the cache claims to be empty.
        past = 0 if self._has_new_sources else self._source_count
        _, _, written, read = self._selections
        return CacheAccess(written, read, self._source_count, past, cross=True)

    def self_mask(self) -> torch.Tensor | dict[str, torch.Tensor]:
        """A model with several types of layer takes a mask for each."""
        seen = self._between(self._spans[:, 0], self._spans[:, 1], self._key_count)
        seen.view(-1).index_fill_(0, self._extras, True)
        rows, keys = self.positions[:, None], self._key_positions
        masks = {}
        for kind, (window,) in self._network.windows.items():
            if window is None:
                masks[kind] = self._additive(seen)
            elif kind == "chunked_attention":
                masks[kind] = self._additive(seen & (keys // window == rows // window))
            else:
                masks[kind] = self._additive(seen & (keys > rows - window))
        return masks if len(masks) > 1 else masks.popitem()[1]

    def cross_mask(self) -> torch.Tensor:
        seen = self._between(self._spans[:, 2], self._spans[:, 3], self._source_count)
        return self._additive(seen)

    def _past(self, scheme: PositionScheme) -> int | torch.Tensor:
        if scheme is PositionScheme.NOT_AT_ALL:
            return self._first_position
        shifts = self.positions - self._numbers(len(self.positions))
        if scheme is PositionScheme.BY_ROW:
            return shifts
        return shifts[:, None] - (self._key_positions - self._numbers(self._key_count))

    def _between(self, starts: torch.Tensor, ends: torch.Tensor, count: int) -> torch.Tensor:
        numbers = self._numbers(count)
        return (starts <= numbers) & (numbers < ends)

    def _numbers(self, count: int) -> torch.Tensor:
        return torch.arange(count, device=self._network.device)

    def _additive(self, seen: torch.Tensor) -> torch.Tensor:
        dtype = self._network.dtype
        hidden = torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype)
        return hidden.masked_fill_(seen, 0)[None, None]
