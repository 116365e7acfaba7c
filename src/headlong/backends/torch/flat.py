"""The decoder for trees and ragged batches: flat rows, a mask, and a cache indexed by slot."""

from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache

from headlong.backends.torch.cache import TorchKVCache, slot_cache
from headlong.backends.torch.encoder import Encoder, EncoderOutput
from headlong.backends.torch.layout import FlatBatch, PositionScheme
from headlong.backends.torch.network import TorchModel
from headlong.backends.torch.scores import fetch_scores
from headlong.core.batch import ForwardBatch, Scores, SequenceRows

# In each layer a row multiplies by about 12 width² weights, and spends 2 width on each key.
_KEYS_PER_ROW_AND_WIDTH = 6


class FlatDecoder:
    def __init__(
        self, network: TorchModel, encoder: Encoder | None, scheme: PositionScheme
    ) -> None:
        self._network = network
        self._encoder = encoder
        self._scheme = scheme
        self._cache = TorchKVCache()
        self._pairs_per_call = network.free_rows * network.width * _KEYS_PER_ROW_AND_WIDTH

    @property
    def slot_bytes(self) -> int:
        return self._cache.slot_bytes

    def run(self, batch: ForwardBatch) -> list[Scores]:
        groups = self._groups(batch)
        with self._network.running():
            calls = [self._call(group) for group in groups]
            return fetch_scores(calls, [[rows.outputs for rows in group] for group in groups])

    def _groups(self, batch: ForwardBatch) -> list[list[SequenceRows]]:
        """Attention computes the masked pairs too. A call ends where they cost more than a call."""
        groups: list[list[SequenceRows]] = [[]]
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

    def _call(self, group: list[SequenceRows]) -> torch.Tensor:
        """The logits of the output rows."""
        network, encoder = self._network, self._encoder
        fresh = [r for r in group if encoder and r.states.of(EncoderOutput).hidden is not None]
        layout = FlatBatch(network, group, fresh)
        self._cache.reserve(layout.slots_needed)
        cache = slot_cache(self._cache, layout.self_access(self._scheme), network.depth)

        prefix = network.prefix
        inputs: dict[str, Any] = {
            f"{prefix}input_ids": layout.tokens[None],
            f"{prefix}attention_mask": layout.self_mask(),
        }
        if network.takes_positions:
            inputs[f"{prefix}position_ids"] = layout.positions[None]
        if encoder:
            cache = EncoderDecoderCache(
                cache, slot_cache(self._cache, layout.cross_access(), network.depth)
            )
            inputs["encoder_outputs"] = encoder.as_output(fresh)
            inputs["attention_mask"] = layout.cross_mask()
        if "logits_to_keep" in network.keywords:
            inputs["logits_to_keep"] = layout.outputs

        logits: torch.Tensor = network.model(
            **inputs, cache=cache, use_cache=True, return_dict=True
        ).logits[0]
        for rows in fresh:
            rows.states.of(EncoderOutput).hidden = None
        return logits if len(logits) == len(layout.outputs) else logits[layout.outputs]
