"""The decoder for trees and ragged batches: flat rows, a mask, and a cache indexed by slot."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache

from headlong.backends.pytorch.cache import Planes, slot_cache
from headlong.backends.pytorch.encoder import Encoder
from headlong.backends.pytorch.graphs import Graphs
from headlong.backends.pytorch.indices import Indices, gather, pad
from headlong.backends.pytorch.layout import Counting, Layout
from headlong.backends.pytorch.network import Network
from headlong.backends.pytorch.scores import fetch_scores
from headlong.core.rows import Rows, Scores

# In each layer a row multiplies by about 12 width² weights, and spends 2 width on each key.
_KEYS_PER_ROW_AND_WIDTH = 6


class FlatDecoder:
    def __init__(self, network: Network, encoder: Encoder | None, counting: Counting) -> None:
        self._network = network
        self._encoder = encoder
        self.counting = counting
        self.graphs: Graphs | None = None
        self._planes = Planes()
        self._pairs_per_call = network.free_rows * network.width * _KEYS_PER_ROW_AND_WIDTH

    @property
    def slot_bytes(self) -> int:
        return self._planes.slot_bytes

    def reserve(self, slots: int) -> None:
        if self._planes.must_grow_for(slots):
            if self.graphs is not None:
                self.graphs.forget()
            self._planes.grow_for(slots)

    def run(self, batch: Sequence[Rows]) -> list[Scores]:
        if self.graphs is not None and not self._encoder and any(not r.positions[0] for r in batch):
            self.graphs.notice_changes()
        groups = self._groups(batch)
        with self._network.running():
            calls = [self._call(group) for group in groups]
            return fetch_scores(calls, [[rows.outputs for rows in group] for group in groups])

    def _groups(self, batch: Sequence[Rows]) -> list[list[Rows]]:
        """Attention computes the masked pairs too. A call ends where they cost more than a call."""
        groups: list[list[Rows]] = [[]]
        row_count = key_count = wasted = 0
        for rows in batch:
            keys = len(rows.table) + len(rows.source)
            wasted += row_count * keys + len(rows.tokens) * key_count
            if wasted > self._pairs_per_call:
                groups.append([])
                row_count = key_count = wasted = 0
            groups[-1].append(rows)
            row_count += len(rows.tokens)
            key_count += keys
        return groups

    def _call(self, group: list[Rows]) -> torch.Tensor:
        """The logits of the output rows."""
        waiting = self._encoder.states if self._encoder else {}
        unread = [rows for rows in group if self._encoder and rows.owner in waiting]
        indices = gather(group, unread)
        states = [waiting[rows.owner] for rows in unread]
        self.reserve(max(indices.written + indices.sources) + 1)
        logits = self._replay(indices, states)
        if logits is None:
            logits = self._forward(Layout.send(self._network, indices), states)
        for rows in unread:
            del waiting[rows.owner]
        return logits

    def _replay(self, indices: Indices, states: list[torch.Tensor]) -> torch.Tensor | None:
        if self.graphs is None or (padded := pad(indices)) is None:
            return None

        def forward(joined: torch.Tensor, *states: torch.Tensor) -> torch.Tensor:
            layout = Layout(self._network, joined.split_with_sizes(padded.sizes))
            return self._forward(layout, states)

        if states:
            lacking = padded.new_sources - len(indices.new_sources)
            states = [torch.nn.functional.pad(torch.cat(states), (0, 0, 0, lacking))]
        logits = self.graphs.replay(padded.sizes, forward, torch.from_numpy(padded.joined), *states)
        return None if logits is None else logits[: len(indices.outputs)].clone()

    def _forward(self, layout: Layout, states: Sequence[torch.Tensor]) -> torch.Tensor:
        network, encoder = self._network, self._encoder
        cache = slot_cache(self._planes, layout.self_access(self.counting), network.depth)
        prefix = network.prefix
        inputs: dict[str, Any] = {
            f"{prefix}input_ids": layout.tokens[None],
            f"{prefix}attention_mask": layout.self_mask(),
        }
        if network.takes_positions:
            inputs[f"{prefix}position_ids"] = layout.positions[None]
        if encoder:
            cache = EncoderDecoderCache(
                cache, slot_cache(self._planes, layout.cross_access(), network.depth)
            )
            # Without any states, the model would skip its cross-attention.
            states = states or [
                torch.zeros(1, network.width, dtype=network.dtype, device=network.device)
            ]
            inputs["encoder_outputs"] = encoder.as_output(torch.cat([*states]))
            inputs["attention_mask"] = layout.cross_mask()
        selects = "logits_to_keep" in network.keywords
        if selects:
            inputs["logits_to_keep"] = layout.outputs

        logits: torch.Tensor = network.model(
            **inputs, cache=cache, use_cache=True, return_dict=True
        ).logits[0]
        # Some models take that keyword and ignore it.
        return logits if selects and len(logits) == len(layout.outputs) else logits[layout.outputs]
