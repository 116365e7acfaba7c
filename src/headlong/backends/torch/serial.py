"""The decoder for any model: one sequence a call, each with a cache of transformers' own."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from headlong.backends.torch.devices import upload
from headlong.backends.torch.encoder import Encoder
from headlong.backends.torch.network import TorchModel
from headlong.backends.torch.scores import fetch_scores
from headlong.core.batch import ForwardBatch, Scores, SequenceRows, SequenceState


@dataclass
class _Chain(SequenceState):
    committed: list[int] = field(default_factory=list)
    # The tokens that follow them, by slot.
    pending: dict[int, int] = field(default_factory=dict)
    # What the model carries from call to call, by keyword: nearly always a cache.
    carried: dict[str, Any] = field(default_factory=dict)
    # How many tokens that has seen, and how many of them still stand.
    seen: int = 0
    valid: int = 0

    def commit(self, slots: Sequence[int]) -> None:
        self.committed += map(self.pending.pop, slots)

    def discard(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self.pending.pop(slot, None)
        self.valid = min(self.valid, len(self.committed) + len(self.pending))

    def roll_back(self, length: int) -> None:
        del self.committed[length:]
        self.valid = min(self.valid, length)

    def branch(self, length: int) -> Self:
        branch = replace(self, committed=self.committed.copy(), pending={})
        branch.carried = copy.deepcopy(self.carried)
        branch.roll_back(length)
        return branch

    def extended(self, rows: SequenceRows) -> list[int]:
        """All of its tokens, once these rows are pending."""
        assert rows.positions[0] == len(self.committed) + len(self.pending)
        self.pending.update(zip(rows.slots, rows.tokens, strict=True))
        return [*self.committed, *self.pending.values()]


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

    def run(self, batch: ForwardBatch) -> list[Scores]:
        texts = [rows.states.of(_Chain).extended(rows) for rows in batch]
        with self._network.running():
            calls = list(map(self._call, batch, upload(self._network.device, *texts)))
            return fetch_scores(calls, [[rows.outputs] for rows in batch])

    def _call(self, rows: SequenceRows, tokens: torch.Tensor) -> torch.Tensor:
        network, chain = self._network, rows.states.of(_Chain)
        if not rows.outputs:
            # Recurrent models prefill a prompt only in one piece, so it waits for its last rows.
            return torch.empty(0, 1, device=network.device)
        # A call that is interrupted leaves its cache half written, and must not leave it here.
        state, chain.carried, cached = chain.carried, {}, chain.valid
        if not state or (cached < chain.seen and not self._crops):
            state, cached = self._new_state(), 0
        elif cached < chain.seen:
            state["cache"].crop(cached - chain.seen)

        given: dict[str, Any] = {}
        if self._encoder:
            given["encoder_outputs"] = self._encoder.as_output([rows])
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
        chain.seen = chain.valid = len(tokens)
        chain.carried = network.model._update_model_kwargs_for_generation(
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
