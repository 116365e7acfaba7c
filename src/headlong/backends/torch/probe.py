"""Finds out which decoder a model can have, by trying each against the model's own way.

Names would not tell: a model may accept a mask and positions, and still count its keys for a bias.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TypeVar

import numpy as np

from headlong.backends.base import Backend
from headlong.backends.torch import limits
from headlong.backends.torch.encoder import Encoder
from headlong.backends.torch.flat import FlatDecoder
from headlong.backends.torch.layout import PositionScheme
from headlong.backends.torch.network import TorchModel
from headlong.backends.torch.rounding import agree, tolerance
from headlong.backends.torch.serial import SerialDecoder
from headlong.core.batch import Floats, ModelRunner, SequenceRows
from headlong.core.draft import Draft, DraftShape, Origin
from headlong.core.errors import HeadlongError, first_line
from headlong.kvcache.prefix_cache import PrefixCache
from headlong.kvcache.sequence import CachedSequence
from headlong.kvcache.slots import SlotAllocator

# Layers whose state is their keys, and whose masks depend on positions alone.
_MASKED_KINDS = {"full_attention", "sliding_attention", "chunked_attention"}
# Other kernels read a mask as padding, and may then crash the device.
_MASKED_KERNELS = {"eager", "sdpa"}
# So many masked keys lie between a tree and its prompt, to show up a model that counts keys for a
# window, a bias or a table of its own.
_DECOY_KEYS = 4200
_PROMPT = 3

Decoder = TypeVar("Decoder", bound=ModelRunner)


def choose_decoder(
    network: TorchModel, encoder: Encoder | None, context_length: int
) -> tuple[FlatDecoder | SerialDecoder, DraftShape, str | None]:
    """The decoder, the drafts that it takes, and the reason if it takes none."""
    probe = _Probe(network, encoder)
    if not (obstacle := _unseen_obstacle(network, context_length)):
        takes_masks = network.text_config._attn_implementation in _MASKED_KERNELS
        for scheme in PositionScheme if takes_masks else ():
            usable = scheme is not PositionScheme.NOT_AT_ALL or network.takes_positions
            if usable and _passes(probe.takes_trees, flat := FlatDecoder(network, encoder, scheme)):
                return flat, DraftShape.TREE, None
        if _passes(probe.takes_chains, serial := SerialDecoder(network, encoder, crops=True)):
            return serial, DraftShape.CHAIN, None
    reason = obstacle or "its cache cannot take a draft and be rolled back"
    return SerialDecoder(network, encoder, crops=False), DraftShape.NONE, reason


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

        # Each sample is a prompt with two tokens after it, and a source for the encoder.
        self._samples = [(tokens(_PROMPT + 2), tokens(n) if encoder else []) for n in (5, 3)]
        self._slots = SlotAllocator()
        (self._wrong,) = tokens(1)
        # Some models do not count padding tokens towards positions.
        pad = network.pad_token
        self._pad = pad if pad is not None and 0 <= pad < network.vocabulary_size else self._wrong
        self._tolerance = tolerance(network.dtype, network.device)
        plain = SerialDecoder(network, encoder, crops=False)
        try:
            self._expected = [self._stepwise(plain, sample) for sample in (0, 1)]
        except (HeadlongError, MemoryError):
            raise
        except Exception as error:  # The model's code may fail in any way.
            raise HeadlongError(
                f"{network.name} cannot generate from token ids alone: {first_line(error)}"
            ) from error

    def matches(self, backend: Backend) -> bool:
        with self._open(0, backend.decoder, backend.encoder) as (sequence, tokens):
            (found,) = _logits(replace(sequence.rows(tokens), outputs=3))
        return self._close(found, self._expected[0])

    def takes_trees(self, decoder: FlatDecoder) -> bool:
        """Both samples share a pass, one with a tree. Then a tree stands far from its prompt."""
        expected, other = self._expected
        with (
            self._open(0, decoder, self._encoder) as (first, tokens),
            self._open(1, decoder, self._encoder) as (second, others),
        ):
            _logits(first.rows(tokens[:_PROMPT], scored=False))
            first.accept()
            tree, chain = _logits(self._tree(first, 0), replace(second.rows(others), outputs=3))
            if not (self._close(tree[::2], expected[1:]) and self._close(chain, other)):
                return False
            first.roll_back(_PROMPT)
            (tree,) = _logits(self._tree(first, _DECOY_KEYS))
        return self._close(tree[::2], expected[1:])

    def takes_chains(self, decoder: SerialDecoder) -> bool:
        """A draft of which one token is accepted, then another chain in place of the rest."""
        expected, wrong = self._expected[0], self._wrong
        with self._open(0, decoder, self._encoder) as (sequence, tokens):
            draft = Draft.chain([tokens[_PROMPT], wrong, wrong], Origin.MODEL)
            (before,) = _logits(sequence.rows(tokens[:_PROMPT], draft))
            sequence.accept([0])
            (after,) = _logits(sequence.rows(tokens[-1:], Draft.chain([wrong], Origin.MODEL)))
        return self._close(before[:2], expected[:2]) and self._close(after[:1], expected[2:])

    @contextmanager
    def _open(
        self, sample: int, decoder: ModelRunner, encoder: ModelRunner | None
    ) -> Iterator[tuple[CachedSequence, list[int]]]:
        tokens, source = self._samples[sample]
        with closing(CachedSequence(decoder, self._slots, PrefixCache(self._slots, 0))) as sequence:
            if encoder:
                encoder.run([sequence.encoder_rows(encoder, source)])
            yield sequence, tokens

    def _tree(self, sequence: CachedSequence, decoys: int) -> SequenceRows:
        """The first sample's last two tokens, each behind a wrong sibling."""
        tokens, _ = self._samples[0]
        rows = sequence.rows([self._pad, tokens[-2], self._wrong, tokens[-1]])
        entry = _PROMPT + decoys
        return replace(
            rows,
            positions=[_PROMPT, _PROMPT, _PROMPT + 1, _PROMPT + 1],
            table=[*rows.table[:_PROMPT], *[rows.table[0]] * decoys, *rows.slots],
            prefixes=[_PROMPT] * 4,
            extras=[[entry], [entry + 1], [entry + 1, entry + 2], [entry + 1, entry + 3]],
            outputs=3,
        )

    def _stepwise(self, decoder: ModelRunner, sample: int) -> Floats:
        """The logits after the prompt and after each further token, as `generate` computes them."""
        logits = []
        with self._open(sample, decoder, self._encoder) as (sequence, tokens):
            for end in range(_PROMPT, len(tokens) + 1):
                logits += _logits(sequence.rows(tokens[len(sequence.tokens) : end]))
                sequence.accept()
        return np.concatenate(logits)

    def _close(self, found: Floats, expected: Floats) -> bool:
        return agree(found, expected, self._tolerance)


def _logits(*batch: SequenceRows) -> list[Floats]:
    return [
        np.array([scores.logits(row) for row in range(rows.outputs)])
        for rows, scores in zip(batch, batch[0].runner.run(batch), strict=True)
    ]
