"""Runs a compiled program, and scores its hidden states."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from headlong.backends.cache_programs import CachePrograms
from headlong.backends.executor import (
    CompiledProgram,
    DeviceArray,
    Executor,
    Output,
    SamplingKernel,
    Step,
)
from headlong.backends.packing import HIDDEN, PackedLayer, PackedProgram
from headlong.core import _native
from headlong.core.batch import Floats, ForwardBatch, RowSampling, Scores, given_vectors
from headlong.core.errors import NotFiniteError
from headlong.models import operations as op


class LMHead:
    """An LM head, with the block of rows that it last projected."""

    def __init__(
        self,
        executor: Executor,
        layer: PackedLayer,
        shortlist: Sequence[int] | None = None,
        vocabulary_size: int = 0,
        screened: bool = False,
    ) -> None:
        """A head for only a part of the vocabulary has a `shortlist`: the token of each row."""
        self.kernel, self.matrix = executor.lm_head(*layer, screened), layer.matrix
        self.shortlist, self.vocabulary_size = shortlist, vocabulary_size
        self._block_rows = executor.traits.logit_rows
        self._finite: list[bool] = []
        self._hidden: DeviceArray = None
        self._first = 0

    def forget(self) -> None:
        """The kernel is about to be given other rows."""
        self._hidden = None

    def project(self, hidden: DeviceArray, row: int, sampling: Mapping[int, RowSampling]) -> int:
        """Returns the row's number in the block."""
        if hidden is not self._hidden or not 0 <= row - self._first < len(self._finite):
            self.forget()
            end = row + self._block_rows
            if sampling:
                wanted = {at - row: one for at, one in sampling.items() if row <= at < end}
                kernel = cast("SamplingKernel", self.kernel)
                self._finite = kernel.prepare_sampled(hidden[row:end], wanted)
            else:
                self._finite = self.kernel.prepare(hidden[row:end])
            self._hidden, self._first = hidden, row
        if not self._finite[row - self._first]:
            raise NotFiniteError(
                "The model's logits are not finite numbers. Its weights are probably damaged: "
                "download the checkpoint again."
            )
        return row - self._first


@dataclass(slots=True)
class ProgramScores(Scores):
    """Tokens that a head's shortlist lacks have the logit minus infinity."""

    head: LMHead
    # Those of the whole pass, of which `rows` are this sequence's.
    outputs: Mapping[str, DeviceArray]
    hidden: DeviceArray
    sampling: Mapping[int, RowSampling]
    rows: range

    def best(self, row: int) -> int:
        best, tokens = self.head.kernel.best(self._place(row)), self.head.shortlist
        return best if tokens is None else tokens[best]

    def top(self, row: int, count: int) -> list[tuple[int, float]]:
        top, tokens = self.head.kernel.top(self._place(row), count), self.head.shortlist
        return top if tokens is None else [(tokens[at], logit) for at, logit in top]

    def logits(self, row: int) -> Floats:
        listed = self.head.kernel.logits(self._place(row))
        if self.head.shortlist is None:
            return listed
        logits = np.full(self.head.vocabulary_size, -np.inf, np.float32)
        logits[self.head.shortlist] = listed
        return logits

    def log_sum_exp(self, row: int) -> float:
        return self.head.kernel.log_sum_exp(self._place(row))

    def sample(
        self,
        row: int,
        sampler: _native.NativeSampler,
        processors: _native.LogitsProcessors,
        answer: Sequence[int],
    ) -> int:
        if self.head.shortlist is not None:
            return -1
        return self.head.kernel.sample(self._place(row), sampler, processors, answer)

    def rough_top(self, row: int, count: int) -> list[tuple[int, float]]:
        if self.head.shortlist is not None:
            return self.top(row, count)
        return self.head.kernel.rough_top(self._place(row), count)

    def rough_logits(self, row: int) -> Floats:
        if self.head.shortlist is not None:
            return self.logits(row)
        return self.head.kernel.rough_logits(self._place(row))

    def state(self, row: int) -> DeviceArray:
        return self.hidden[self.rows[row]]

    def _place(self, row: int) -> int:
        return self.head.project(self.hidden, self.rows[row], self.sampling)


@dataclass(eq=False)
class ProgramRunner:
    program: CompiledProgram
    head: LMHead
    # The bytes of weights and the multiply-adds that one row needs, without the head.
    layer_bytes: int
    layer_products: int

    @property
    def pass_bytes(self) -> int:
        return self.layer_bytes + self.head.matrix.bytes

    @property
    def row_products(self) -> int:
        return self.layer_products + self.head.matrix.rows * self.head.matrix.inputs

    def run(self, batch: ForwardBatch, spread: int = 1) -> list[ProgramScores]:
        """Each output row gives `spread` hidden states, and each is a row of the scores."""
        parts = [part for rows in batch for part in rows.parts]
        outputs = self.program(parts, given_vectors(batch))
        hidden, head = outputs[HIDDEN], self.head
        if spread > 1:
            hidden = hidden.reshape(-1, head.matrix.inputs)
        scores, end = [], 0
        sampling: dict[int, RowSampling] = {}
        for rows in batch:
            count = sum(part.outputs for part in rows.parts) if rows.siblings else rows.outputs
            first, end = end, end + count * spread
            if rows.sampling:
                sampling |= {first + row: one for row, one in rows.sampling.items()}
            scores.append(ProgramScores(head, outputs, hidden, sampling, range(first, end)))
        return scores


@dataclass(frozen=True)
class PackedDecoder:
    """All that a variant of the decoder is made from."""

    executor: Executor
    cache: CachePrograms
    program: PackedProgram
    head: PackedLayer
    kv_shapes: Sequence[op.KVShape]

    def runner(
        self,
        program: PackedProgram,
        head: LMHead | None = None,
        compile_steps: Callable[[Sequence[Step]], CompiledProgram] | None = None,
    ) -> ProgramRunner:
        """Runs any program, by default on the decoder's KV cache and with its LM head."""
        steps = [*program.steps, Step(Output(HIDDEN, program.hidden))]
        used = [
            (matrix, one.routing.active / one.routing.experts if one.routing else 1)
            for one, matrix, _ in program.steps
            if isinstance(one, op.Linear)
        ]
        return ProgramRunner(
            (compile_steps or self.cache.compile)(steps),
            head or LMHead(self.executor, self.head),
            round(sum(matrix.bytes * share for matrix, share in used)),
            round(sum(matrix.rows * matrix.inputs * share for matrix, share in used)),
        )
