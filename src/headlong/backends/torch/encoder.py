"""A seq2seq model's encoder. Its hidden states stay with each sequence, for its decoder."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from headlong.backends.torch.devices import upload
from headlong.backends.torch.network import TorchModel
from headlong.backends.torch.scores import TorchScores
from headlong.core.batch import ForwardBatch, Scores, SequenceRows, SequenceState

_NO_SCORES = TorchScores(torch.empty(0), [])


class EncoderOutput(SequenceState):
    # [tokens, width]. A decoder that has turned them into keys in its slots drops them.
    hidden: torch.Tensor | None = None


class Encoder:
    def __init__(self, network: TorchModel) -> None:
        self._network = network
        self._known: dict[tuple[int, ...], torch.Tensor] = {}
        self._output_type: Any = None

    def run(self, batch: ForwardBatch) -> list[Scores]:
        unknown = []
        for rows in batch:
            if (states := self._known.get(tuple(rows.tokens))) is None:
                unknown.append(rows)
            else:
                rows.states.of(EncoderOutput).hidden = states
        with self._network.running():
            for group in self._grouped_by_length(unknown):
                self._encode(group)
        return [_NO_SCORES] * len(batch)

    @contextmanager
    def reusing(self, states: Mapping[tuple[int, ...], torch.Tensor]) -> Iterator[None]:
        """Spares the work for inputs that the caller has already encoded."""
        self._known.update(states)
        try:
            yield
        finally:
            for tokens in states:
                self._known.pop(tokens, None)

    def as_output(self, batch: ForwardBatch) -> Any:
        """These sequences' hidden states, end to end, as the model's encoder would return them."""
        network = self._network
        # Without any, the model would skip its cross-attention.
        parts: list[Any] = [rows.states.of(EncoderOutput).hidden for rows in batch] or [
            torch.zeros(1, network.width, dtype=network.dtype, device=network.device)
        ]
        return self._output_type(last_hidden_state=torch.cat(parts)[None])

    def _grouped_by_length(self, batch: list[SequenceRows]) -> list[list[SequenceRows]]:
        """A group ends where its padding would cost more than another call."""
        groups: list[list[SequenceRows]] = []
        padding = 0
        for rows in sorted(batch, key=lambda rows: -len(rows.tokens)):
            if groups:
                padding += len(groups[-1][0].tokens) - len(rows.tokens)
            if not groups or padding > 4 * self._network.free_rows:
                groups.append([])
                padding = 0
            groups[-1].append(rows)
        return groups

    def _encode(self, group: list[SequenceRows]) -> None:
        network, lengths = self._network, [len(rows.tokens) for rows in group]
        padding = [network.pad_token or 0] * lengths[0]
        padded = [token for rows in group for token in [*rows.tokens, *padding][: lengths[0]]]
        tokens, ends = upload(network.device, padded, lengths)
        mask = None
        if lengths[-1] < lengths[0]:
            mask = (torch.arange(lengths[0], device=network.device) < ends[:, None]).long()
        output = network.model.get_encoder()(
            input_ids=tokens.view(len(group), -1), attention_mask=mask, return_dict=True
        )
        self._output_type = type(output)
        for rows, states in zip(group, output.last_hidden_state, strict=True):
            rows.states.of(EncoderOutput).hidden = states[: len(rows.tokens)]
