"""Finds out which decoder a model can have, by trying each against the model's own way.

Names would not tell: a model may accept a mask and positions, and still count its keys for a bias.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from headlong.backends.torch import limits
from headlong.backends.torch.encoder import Encoder
from headlong.backends.torch.flat import FlatDecoder
from headlong.backends.torch.layout import PositionScheme
from headlong.backends.torch.network import TorchModel
from headlong.backends.torch.rounding import agree, tolerance
from headlong.backends.torch.serial import SerialDecoder
from headlong.core.backend import Backend
from headlong.core.batch import Floats, ModelRunner, SequenceRows
from headlong.core.draft import DraftShape
from headlong.core.errors import HeadlongError, first_line

# Layers whose state is their keys, and whose masks depend on positions alone.
_MASKED_KINDS = {"full_attention", "sliding_attention", "chunked_attention"}
# Other kernels read a mask as padding, and may then crash the device.
_MASKED_KERNELS = {"eager", "sdpa"}
# So many masked keys lie between a tree and its prompt, to show up a model that counts keys for a
# window, a bias or a table of its own.
_DECOY_KEYS = 4200
_PROMPT = 3

Decoder = TypeVar("Decoder", bound=ModelRunner)


class DecoderChoice(NamedTuple):
    decoder: FlatDecoder | SerialDecoder
    drafts: DraftShape
    why_plain: str | None = None


@dataclass(eq=False)
class _ProbeSample:
    """A prompt and two tokens after it, in slots of its own."""

    tokens: list[int]
    source: list[int]
    first_slot: int

    def rows(
        self, runner: ModelRunner, start: int, tokens: Sequence[int], outputs: int
    ) -> SequenceRows:
        end = start + len(tokens)
        table = range(self.first_slot, self.first_slot + end)
        source = range(self.first_slot - len(self.source), self.first_slot)
        prefixes, extras = range(start + 1, end + 1), [()] * len(tokens)
        return SequenceRows(
            runner,
            tokens,
            range(start, end),
            table[start:],
            table,
            prefixes,
            extras,
            source,
            outputs,
            self,
        )

    def encode(self, encoder: ModelRunner | None) -> None:
        if encoder:
            count = len(self.source)
            slots = range(self.first_slot - count, self.first_slot)
            seen = [count] * count, [()] * count
            encoder.run(
                [SequenceRows(encoder, self.source, range(count), slots, slots, *seen, owner=self)]
            )


def choose_decoder(
    network: TorchModel, encoder: Encoder | None, context_length: int
) -> DecoderChoice:
    probe = _Probe(network, encoder)
    if not (obstacle := _unseen_obstacle(network, context_length)):
        for flat in _flat_candidates(network, encoder):
            if _passes(probe.takes_trees, flat):
                return DecoderChoice(flat, DraftShape.TREE)
        if _passes(probe.takes_chains, serial := SerialDecoder(network, encoder, crops=True)):
            return DecoderChoice(serial, DraftShape.CHAIN)
    reason = obstacle or "its cache cannot take a draft and be rolled back"
    return DecoderChoice(SerialDecoder(network, encoder, crops=False), DraftShape.NONE, reason)


def stands_in(backend: Backend, network: TorchModel) -> bool:
    """Whether another back end gives the model's logits, whatever has been done to its code."""
    if network.has_encoder != (backend.encoder is not None):
        return False
    return _Probe(network, Encoder(network) if network.has_encoder else None).matches(backend)


def _unseen_obstacle(network: TorchModel, context_length: int) -> str | None:
    """What rules out drafts, and might not show in a trial of a few tokens."""
    if (steady := limits.steady_length(network.model.config)) and context_length > steady:
        return f"beyond {steady} tokens its rotary frequencies change with the length"
    if others := sorted(network.windows.keys() - _MASKED_KINDS):
        return f"the state of its {others[0]} layers cannot be rolled back"
    if getattr(network.text_config, "expert_capacity", None):
        return "the rows of a pass would compete for the capacity of its experts"
    return None


def _flat_candidates(network: TorchModel, encoder: Encoder | None) -> Iterator[FlatDecoder]:
    if network.text_config._attn_implementation in _MASKED_KERNELS:
        for counting in PositionScheme:
            if counting is not PositionScheme.NOT_AT_ALL or network.takes_positions:
                yield FlatDecoder(network, encoder, counting)


def _passes(trial: Callable[[Decoder], bool], decoder: Decoder) -> bool:
    try:
        return trial(decoder)
    except MemoryError:
        raise
    except Exception:  # A model that cannot take such inputs may fail in any way.
        return False


class _Probe:
    def __init__(self, network: TorchModel, encoder: Encoder | None) -> None:
        self._encoder = encoder
        rng = np.random.default_rng(0)
        # Common tokens, past the special ones at the start of most vocabularies.
        highest = min(network.vocabulary_size, 2000)

        def tokens(count: int) -> list[int]:
            drawn: list[int] = rng.integers(highest // 4, highest, count).tolist()
            return drawn

        self._samples = [
            _ProbeSample(tokens(_PROMPT + 2), tokens(length) if encoder else [], first_slot)
            for length, first_slot in ((5, 32), (3, 16))
        ]
        (self._wrong,) = tokens(1)
        # Some models do not count padding tokens towards positions.
        pad = network.pad_token
        self._pad = pad if pad is not None and 0 <= pad < network.vocabulary_size else self._wrong
        self._tolerance = tolerance(network.dtype, network.device)
        plain = SerialDecoder(network, encoder, crops=False)
        try:
            self._expected = [self._stepwise(plain, sample) for sample in self._samples]
        except (HeadlongError, MemoryError):
            raise
        except Exception as error:  # The model's code may fail in any way.
            raise HeadlongError(
                f"{network.name} cannot generate from token ids alone: {first_line(error)}"
            ) from error

    def matches(self, backend: Backend) -> bool:
        sample = self._samples[0]
        sample.encode(backend.encoder)
        (found,) = _logits(sample.rows(backend.decoder, 0, sample.tokens, 3))
        return self._close(found, self._expected[0])

    def takes_trees(self, decoder: FlatDecoder) -> bool:
        """Both samples share a pass, one with a tree. Then a tree stands far from its prompt."""
        first, second = self._samples
        expected, other = self._expected
        first.encode(self._encoder)
        decoder.run([first.rows(decoder, 0, first.tokens[:_PROMPT], 0)])
        second.encode(self._encoder)
        tree, chain = _logits(self._tree(decoder, 0), second.rows(decoder, 0, second.tokens, 3))
        if not (self._close(tree[::2], expected[1:]) and self._close(chain, other)):
            return False
        (tree,) = _logits(self._tree(decoder, _DECOY_KEYS))
        return self._close(tree[::2], expected[1:])

    def takes_chains(self, decoder: SerialDecoder) -> bool:
        """A draft of which one token stands, then another chain in place of the rest."""
        sample, expected, wrong = self._samples[0], self._expected[0], self._wrong
        sample.encode(self._encoder)
        (before,) = _logits(sample.rows(decoder, 0, [*sample.tokens[:-1], wrong, wrong], 4))
        (after,) = _logits(sample.rows(decoder, _PROMPT + 1, [sample.tokens[-1], wrong], 2))
        return self._close(before[:2], expected[:2]) and self._close(after[:1], expected[2:])

    def _tree(self, decoder: ModelRunner, decoys: int) -> SequenceRows:
        """The first sample's last two tokens, each behind a wrong sibling."""
        sample = self._samples[0]
        tokens = [self._pad, sample.tokens[-2], self._wrong, sample.tokens[-1]]
        rows = sample.rows(decoder, _PROMPT, tokens, 3)
        entry = _PROMPT + decoys
        return replace(
            rows,
            positions=[_PROMPT, _PROMPT, _PROMPT + 1, _PROMPT + 1],
            table=[*rows.table[:_PROMPT], *[rows.table[0]] * decoys, *rows.slots],
            prefixes=[_PROMPT] * 4,
            extras=[[entry], [entry + 1], [entry + 1, entry + 2], [entry + 1, entry + 3]],
        )

    def _stepwise(self, decoder: ModelRunner, sample: _ProbeSample) -> Floats:
        """The logits after the prompt and after each further token, as `generate` computes them."""
        sample.encode(self._encoder)
        steps = [(0, _PROMPT), (_PROMPT, _PROMPT + 1), (_PROMPT + 1, _PROMPT + 2)]
        rows = (sample.rows(decoder, start, sample.tokens[start:end], 1) for start, end in steps)
        return np.concatenate([_logits(step)[0] for step in rows])

    def _close(self, found: Floats, expected: Floats) -> bool:
        return agree(found, expected, self._tolerance)


def _logits(*batch: SequenceRows) -> list[Floats]:
    return [
        np.array([scores.logits(row) for row in range(rows.outputs)])
        for rows, scores in zip(batch, batch[0].runner.run(batch), strict=True)
    ]
