"""A copy of the decoder in fewer bits, made from the weights that are already packed."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from headlong.backends.machine import available_memory
from headlong.backends.native import _engine
from headlong.backends.native.plan import PackedLayer
from headlong.backends.native.runner import LMHead, NativeRunner, NativeScores, PackedDecoder
from headlong.backends.native.smoothing import SAMPLE_ROWS, smoothing_factors
from headlong.core.batch import Floats, Scores, SequenceRows

# A group of 32 weights has a scale of 16 bits.
_SCALE_BITS = 0.5
# The copy takes no more than this share of the memory that is free, to leave room for the cache.
_SPARE_SHARE = 0.5
# The rough head seldom ranks a token lower than the original does by more places than this.
_SPARE_CANDIDATES = 2
# Of a whole row of logits, this many of the best are the original head's.
_JUDGED_LOGITS = 8


def _smoothing_of(layer: PackedLayer) -> Floats:
    matrix, norm = layer.matrix, layer.described.norm
    rows = matrix.read(range(0, matrix.rows, max(1, matrix.rows // SAMPLE_ROWS)))
    # The parts of a fused matrix may differ in size, and all of them count alike.
    with np.errstate(all="ignore"):
        rows /= np.abs(rows).mean(axis=1, keepdims=True) + np.float32(1e-30)
    return smoothing_factors([rows], norm.weight if norm else None)


class NativeQuantizedCopy:
    """Its head has 4 bits in any case, and only finds the tokens that the original head scores."""

    def __init__(self, original: PackedDecoder, bits: int) -> None:
        self._original = original
        self._layers = [*original.plan.linear_layers(), original.head]
        self._bits = [bits] * (len(self._layers) - 1) + [4]
        self._rounded: list[PackedLayer] = []
        self.runner: QuantizedRunner | None = None
        sizes = [layer.matrix.rows * layer.matrix.inputs for layer in self._layers]
        self.bytes = int(np.dot(sizes, np.add(self._bits, _SCALE_BITS)) / 8)

    def has_room(self) -> bool:
        missing = self.bytes - sum(layer.matrix.bytes for layer in self._rounded)
        return self.runner is not None or missing <= _SPARE_SHARE * available_memory()

    def build_some(self) -> None:
        original, done = self._original, len(self._rounded)
        if done < len(self._layers):
            layer, precision = self._layers[done], _engine.Precision[f"int{self._bits[done]}"]
            matrix = original.engine.quantize(layer.matrix, precision, _smoothing_of(layer))
            self._rounded.append(replace(layer, matrix=matrix))
        elif self.runner is None:
            rounded = dict(zip(map(id, self._layers), self._rounded, strict=True))
            steps = [
                replace(s, layer=rounded.get(id(s.layer)) or s.layer) for s in original.plan.steps
            ]
            decoder = replace(
                original, plan=replace(original.plan, steps=steps), head=self._rounded[-1]
            )
            judge = _engine.LMHeadKernel(original.engine, original.head.projection())
            self.runner = QuantizedRunner(decoder, decoder.runner(), judge)

    def shortlisted(self, tokens: Sequence[int]) -> "QuantizedRunner":
        assert self.runner is not None
        runner = copy.copy(self.runner)
        runner.restrict(tokens)
        return runner


class _ShortlistHead(NamedTuple):
    head: LMHead
    matrix: _engine.Matrix
    # The token of each of the head's rows.
    tokens: Sequence[int]


class QuantizedRunner:
    def __init__(
        self, decoder: PackedDecoder, layers: NativeRunner, judge: _engine.LMHeadKernel
    ) -> None:
        self._decoder = decoder
        self._layers = layers
        self.judge = judge
        self.vocabulary_size = decoder.head.matrix.rows
        self._listing = _ShortlistHead(
            layers.head, decoder.head.matrix, range(self.vocabulary_size)
        )

    @property
    def pass_bytes(self) -> int:
        unlisted = self._decoder.head.matrix.bytes - self._listing.matrix.bytes
        return self._layers.pass_bytes - unlisted

    @property
    def row_products(self) -> int:
        unlisted = self.vocabulary_size - len(self._listing.tokens)
        return self._layers.row_products - unlisted * self._listing.matrix.inputs

    def restrict(self, tokens: Sequence[int]) -> None:
        whole, before = self._decoder.head, self._listing
        listed, described = list(tokens), whole.described
        if listed[: len(before.tokens)] == before.tokens:
            matrix = whole.matrix.select(listed[len(before.tokens) :], before.matrix)
        else:
            matrix = whole.matrix.select(listed, None)
        if described.bias is not None:
            described = replace(described, bias=described.bias[listed])
        head = _engine.LMHeadKernel(
            self._decoder.engine, PackedLayer(matrix, described).projection()
        )
        self._listing = _ShortlistHead(LMHead(head), matrix, listed)

    def run(self, batch: Sequence[SequenceRows]) -> list[Scores]:
        listing = self._listing
        rough = self._layers.score(batch, listing.head)
        return [_RescoredScores(scores, listing.tokens, self) for scores in rough]


@dataclass(slots=True)
class _RescoredScores:
    rough: NativeScores
    tokens: Sequence[int]
    runner: QuantizedRunner
    # The row that was last judged, with those tokens' rough and judged logits.
    judged_row: int = -1
    pairs: Sequence[tuple[float, float]] = ()

    def best(self, row: int) -> int:
        return self.top(row, 1)[0][0]

    def top(self, row: int, count: int) -> list[tuple[int, float]]:
        rough, listed = self.rough, self.tokens
        top = rough.top(row, count + _SPARE_CANDIDATES)
        tokens = [listed[place] for place, _ in top]
        logits = self.runner.judge.logits_of(rough.hidden, rough.rows[row], tokens)
        self.judged_row = row
        self.pairs = [(old, new) for (_, old), new in zip(top, logits, strict=True)]
        return sorted(zip(tokens, logits, strict=True), key=itemgetter(1), reverse=True)[:count]

    def logits(self, row: int) -> Floats:
        logits = self.rough.logits(row)
        if not isinstance(self.tokens, range):
            listed, logits = logits, np.full(self.runner.vocabulary_size, -np.inf, np.float32)
            logits[self.tokens] = listed
        for token, logit in self.top(row, _JUDGED_LOGITS):
            logits[token] = logit
        return logits

    def log_sum_exp(self, row: int) -> float:
        """The rough total, with the logits that were last judged in place of their rough ones."""
        if self.judged_row != row:
            self.top(row, _JUDGED_LOGITS)
        total = self.rough.log_sum_exp(row)
        peak = max(total, *(judged for _, judged in self.pairs))
        change = sum([math.exp(new - peak) - math.exp(old - peak) for old, new in self.pairs])
        return peak + math.log(max(math.exp(total - peak) + change, 1e-30))

    def state(self, row: int) -> Floats:
        return self.rough.state(row)
