"""A quantized copy of the decoder, made from the weights that are already packed."""

import copy
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple, cast

import numpy as np

from headlong.backends.executor import DeviceArray, LogitsKernel, PackedMatrix
from headlong.backends.packing import BITS_PER_WEIGHT, PackedLayer
from headlong.backends.runner import LMHead, PackedDecoder, ProgramRunner, ProgramScores
from headlong.backends.smoothing import SAMPLE_ROWS, smoothing_factors
from headlong.core import _native
from headlong.core.batch import Floats, ForwardBatch, Scores, SequenceRows
from headlong.core.precision import Precision

# A copy with more than this share of the original's bytes is too slow to draft for it.
_MAX_BYTES_SHARE = 2 / 3
# The copy takes no more than this share of the free memory. The KV cache needs the rest.
_MAX_MEMORY_SHARE = 0.5
# No more than this share of the weights gets 8 bits in a copy of 4.
_MAX_PRECISE_SHARE = 0.05
# The quantized head seldom ranks a token lower than the original does by more places than this.
EXTRA_CANDIDATES = 2
# Of a whole row of logits, this many of the best are the original head's.
_RESCORED_LOGITS = 8
_NO_SCORES = cast("Scores", None)


def smoothing_of(matrix: PackedMatrix) -> Floats:
    rows = matrix.read(range(0, matrix.rows, max(1, matrix.rows // SAMPLE_ROWS)))
    # The parts of a fused matrix may differ in size, and all of them count alike.
    with np.errstate(all="ignore"):
        rows /= np.abs(rows).mean(axis=1, keepdims=True) + np.float32(1e-30)
    return smoothing_factors([rows], None)


class SourceSample(NamedTuple):
    """The copy attends to only so many of the encoder's first keys, or to all if that is 0."""

    keys: int
    key_bytes: float


class QuantizedDecoder:
    """Its LM head always has 4 bits, and only finds the tokens that the original head rescores."""

    def __init__(self, original: PackedDecoder, bits: int, source: SourceSample) -> None:
        self._original, self.source = original, source
        layers = [*original.program.linear_layers(), original.head]
        self._layers = [layer.matrix for layer in layers]
        sizes = [matrix.rows * matrix.inputs for matrix in self._layers]
        precisions: list[Precision] = ["int4" if bits == 4 else "int8" for _ in sizes[1:]]
        # No later layer evens out the errors of the last feed-forward block, which come to as much
        # as two fifths of the copy's divergence.
        if sum(sizes[-3:-1]) <= _MAX_PRECISE_SHARE * sum(sizes[:-1]):
            precisions[-2:] = "int8", "int8"
        # For each matrix, its precision and bytes. Without a precision the original serves.
        self._plan: list[tuple[Precision | None, int]] = []
        for layer, size, precision in zip(layers, sizes, [*precisions, "int4"], strict=True):
            planned = int(size * BITS_PER_WEIGHT[precision] / 8)
            gains = layer.projection.quantizable and planned < layer.matrix.bytes
            quantized = gains or layer is original.head
            self._plan.append((precision, planned) if quantized else (None, layer.matrix.bytes))
        self._quantized: list[PackedMatrix] = []
        self.runner: QuantizedRunner | None = None
        # That a pass reads.
        self.bytes = sum(planned for _, planned in self._plan)

    @property
    def is_smaller(self) -> bool:
        """By enough to draft. Weights that are stored in few bits leave little to save."""
        return self.bytes <= _MAX_BYTES_SHARE * sum(matrix.bytes for matrix in self._layers)

    @property
    def missing_bytes(self) -> int:
        """What it has yet to allocate."""
        return sum(size for precision, size in self._plan[len(self._quantized) :] if precision)

    def has_room(self) -> bool:
        if self.runner is not None:
            return True
        return self.missing_bytes <= _MAX_MEMORY_SHARE * self._original.executor.available_memory()

    def build_some(self) -> None:
        """Quantizes one matrix. Once all are done, `runner` is set."""
        original, done = self._original, len(self._quantized)
        if done < len(self._layers):
            matrix, (precision, _) = self._layers[done], self._plan[done]
            if precision:
                matrix = original.executor.quantize(matrix, precision, smoothing_of(matrix))
            self._quantized.append(matrix)
        elif self.runner is None:
            self.runner = QuantizedRunner(original, self._quantized, self.source.keys)

    def decoder(self) -> PackedDecoder:
        """The whole copy, with the original's LM head."""
        while self.runner is None:
            self.build_some()
        original = self._original
        return replace(original, program=original.program.with_linear_layers(self._quantized[:-1]))

    def shortlisted(self, tokens: Sequence[int]) -> "QuantizedRunner":
        assert self.runner is not None
        runner = copy.copy(self.runner)
        runner.restrict(tokens)
        return runner


class QuantizedRunner:
    def __init__(
        self, original: PackedDecoder, matrices: Sequence[PackedMatrix], source_keys: int
    ) -> None:
        *layers, head = matrices
        self._source_keys = source_keys
        self._executor, self._head = original.executor, original.head._replace(matrix=head)
        self._original_head = self._executor.lm_head(*original.head)
        self._has_loop = original.cache.direct
        program = original.program.with_linear_layers(layers)
        self._use(original.runner(program, LMHead(self._executor, self._head)))

    @property
    def grows_trees(self) -> bool:
        return self._grow is not None

    @property
    def pass_bytes(self) -> int:
        return self._runner.pass_bytes

    @property
    def row_products(self) -> int:
        return self._runner.row_products

    def restrict(self, tokens: Sequence[int]) -> None:
        """Scores only these tokens. That is quick if they start with those that it had."""
        (whole, projection), before, listed = self._head, self._runner.head, array("i", tokens)
        if before.shortlist and listed[: len(before.shortlist)] == before.shortlist:
            matrix = whole.select(listed[len(before.shortlist) :], before.matrix)
        else:
            matrix = whole.select(listed, None)
        if projection.bias is not None:
            projection = replace(projection, bias=projection.bias[listed])
        head = LMHead(self._executor, PackedLayer(matrix, projection), listed, whole.rows)
        self._use(replace(self._runner, head=head))

    def _use(self, runner: ProgramRunner) -> None:
        head = runner.head
        parts = runner.program, head.kernel, head.shortlist or (), self._original_head
        self._runner = runner
        self._grow = self._executor.draft_loop(*parts) if self._has_loop else None

    def run(self, batch: ForwardBatch) -> list[Scores]:
        if self._source_keys:
            batch = [self._with_sample(rows) for rows in batch]
        stepping = [rows for rows in batch if rows.growth is None]
        if self._grow and len(stepping) < len(batch):
            self._runner.head.forget()
            self._grow(batch)
        stepped = iter(self._runner.run(stepping) if stepping else ())
        return [
            _NO_SCORES if rows.growth else _RescoredScores(next(stepped), self._original_head)
            for rows in batch
        ]

    def _with_sample(self, rows: SequenceRows) -> SequenceRows:
        source = cast("_native.SlotTable", rows.source).first(self._source_keys)
        return replace(rows, source=source, siblings=[*map(self._with_sample, rows.siblings)])


@dataclass(slots=True)
class _RescoredScores(Scores):
    quantized: ProgramScores
    original_head: LogitsKernel
    # The row that was last rescored, with those tokens' quantized and original logits.
    rescored_row: int = -1
    pairs: Sequence[tuple[float, float]] = ()

    def best(self, row: int) -> int:
        return self.top(row, 1)[0][0]

    def top(self, row: int, count: int) -> list[tuple[int, float]]:
        quantized = self.quantized
        top = quantized.top(row, count + EXTRA_CANDIDATES)
        tokens = [token for token, _ in top]
        logits = self.original_head.logits_of(quantized.hidden, quantized.rows[row], tokens)
        self.rescored_row = row
        self.pairs = [(old, new) for (_, old), new in zip(top, logits, strict=True)]
        return sorted(zip(tokens, logits, strict=True), key=itemgetter(1), reverse=True)[:count]

    def logits(self, row: int) -> Floats:
        logits = self.quantized.logits(row)
        for token, logit in self.top(row, _RESCORED_LOGITS):
            logits[token] = logit
        return logits

    def log_sum_exp(self, row: int) -> float:
        """The quantized total, corrected for the logits that were last rescored."""
        if self.rescored_row != row:
            self.top(row, _RESCORED_LOGITS)
        total = self.quantized.log_sum_exp(row)
        peak = max(total, *(new for _, new in self.pairs))
        change = sum([math.exp(new - peak) - math.exp(old - peak) for old, new in self.pairs])
        return peak + math.log(max(math.exp(total - peak) + change, 1e-30))

    def state(self, row: int) -> DeviceArray:
        return self.quantized.state(row)
