"""The decoder for any model: one sequence a call, each with a cache of transformers' own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from headlong.backends.torch.devices import upload
from headlong.backends.torch.encoder import Encoder
from headlong.backends.torch.network import TorchModel
from headlong.backends.torch.scores import fetch_scores
from headlong.core.batch import Scores, SequenceRows


@dataclass
class _SerialCache:
    tokens: list[int] = field(default_factory=list)
    # What the model carries from call to call, by keyword: nearly always a cache.
    state: dict[str, Any] = field(default_factory=dict)
    # How many tokens that state has seen.
    cached: int = 0


class SerialDecoder:
    """Takes chains. It calls the model as `generate` does, so the model's quirks apply.

    If it `crops`, its caches keep all their keys, even beyond a window, and a rejected draft is cut
    off them. Otherwise they are the model's usual ones, and going back means starting again.
    """

    def __init__(self, network: TorchModel, encoder: Encoder | None, crops: bool) -> None:
        self.slot_bytes = 2 * network.depth * network.width * network.dtype.itemsize
        self._network = network
        self._encoder = encoder
        self._crops = crops
        self._histories: WeakKeyDictionary[Any, _SerialCache] = WeakKeyDictionary()

    def run(self, batch: Sequence[SequenceRows]) -> list[Scores]:
        histories = [self._extended(rows) for rows in batch]
        with self._network.running():
            sent = upload(self._network.device, *(history.tokens for history in histories))
            calls = [self._call(*call) for call in zip(batch, histories, sent, strict=True)]
            return fetch_scores(calls, [[rows.outputs] for rows in batch])

    def _extended(self, rows: SequenceRows) -> _SerialCache:
        history = self._histories.setdefault(rows.owner, _SerialCache())
        history.tokens[rows.positions[0] :] = rows.tokens
        return history

    def _call(
        self, rows: SequenceRows, history: _SerialCache, tokens: torch.Tensor
    ) -> torch.Tensor:
        network = self._network
        if not rows.outputs:
            # Recurrent models read a prompt only in one piece, so it waits for its last rows.
            return torch.empty(0, 1, device=network.device)
        # A call that is interrupted leaves its cache half written, and must not leave it here.
        state, history.state = history.state, {}
        cached = min(history.cached, rows.positions[0])
        if not state or (cached < history.cached and not self._crops):
            state, cached = self._new_state(), 0
        elif cached < history.cached:
            state["cache"].crop(cached - history.cached)

        given: dict[str, Any] = {}
        if self._encoder:
            given["encoder_outputs"] = self._encoder.as_output(self._encoder.states[rows.owner])
        elif "attention_mask" in network.keywords:
            given["attention_mask"] = torch.ones_like(tokens)[None]
        if network.takes_positions and not self._encoder:
            given["position_ids"] = torch.arange(len(tokens), device=network.device)[None]
        if "logits_to_keep" in network.keywords:
            given["logits_to_keep"] = rows.outputs
        inputs = network.model.prepare_inputs_for_generation(
            tokens[None],
            next_sequence_length=len(tokens) - cached if cached else None,
            is_first_iteration=not cached,
            use_cache=True,
            **state,
            **given,
        )
        output = network.model(**inputs, return_dict=True)
        history.cached = len(tokens)
        history.state = network.model._update_model_kwargs_for_generation(
            output, state, is_encoder_decoder=network.has_encoder
        )
        logits: torch.Tensor = output.logits[0, -rows.outputs :]
        return logits

    def _new_state(self) -> dict[str, Any]:
        if not self._network.model._supports_default_dynamic_cache():
            return {}
        config = None if self._crops else self._network.text_config
        cache = DynamicCache(config=config)
        if self._encoder:
            return {"cache": EncoderDecoderCache(cache, DynamicCache(config=config))}
        return {"cache": cache}
