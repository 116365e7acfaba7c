"""LongRoPE, whose frequencies change for the whole sequence once that passes a given length.

That makes two models with the same weights, each with a KV cache of its own. A row's position alone
decides which of them scores it, so no draft changes a bit. The first long row of a sequence has
all earlier rows run again, as in transformers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from headlong.backends.executor import (
    CompiledProgram,
    DeviceArray,
    Executor,
    KVStorage,
    Output,
    Step,
    Walks,
)
from headlong.backends.ledger import Ledger, parent_entries
from headlong.core.batch import Floats, SequenceRows, given_vectors
from headlong.models import operations as op


def long_rope_start(steps: Sequence[Step]) -> int | None:
    tables = (step.operation for step in steps if isinstance(step.operation, op.RopeTable))
    return next((one.long_from for one in tables if one.long_frequencies is not None), None)


class LongRopePrograms:
    """Compiles the programs of two caches, given the decoder's own steps."""

    def __init__(
        self, executor: Executor, short: KVStorage, long: KVStorage, steps: Sequence[Step]
    ) -> None:
        self._executor, self._short, self._long = executor, short, long
        self._start, self._ledger = long_rope_start(steps) or 0, Ledger()
        # The slots whose present rows each cache holds.
        self._in_short, self._in_long = set[int](), set[int]()
        self._long_decoder = executor.compile(_lengthened(steps), long)

    def read_kv(self, layer: int, slots: Sequence[int], /) -> Floats:
        cache = self._long if self._in_long.issuperset(slots) else self._short
        return cache.read(layer, slots)

    def compile(self, steps: Sequence[Step]) -> CompiledProgram:
        short = self._executor.compile(steps, self._short)
        long = self._executor.compile(_lengthened(steps), self._long)
        return partial(self._run, steps, short, long)

    def _run(
        self,
        steps: Sequence[Step],
        short: CompiledProgram,
        long: CompiledProgram,
        batch: Sequence[SequenceRows],
        _vectors: Floats | None,
        _walks: Walks | None = None,
    ) -> Mapping[str, DeviceArray]:
        for rows in batch:
            self._in_short.difference_update(rows.slots)
            self._in_long.difference_update(rows.slots)
            self._ledger.note(rows, parent_entries(rows))
        shorter = [rows for rows in batch if min(rows.positions) < self._start]
        longer = [rows for rows in batch if max(rows.positions) >= self._start]
        for rows in longer:
            self._catch_up(rows)
        if shorter and longer:
            shorter = [*map(self._without_long_rows, shorter)]
            if any(step.attention_output for step in steps):
                widest = max(len(rows.table) for rows in batch)
                shorter[0], longer[0] = _padded(shorter[0], widest), _padded(longer[0], widest)
        outputs = []
        for program, held, part in (short, self._in_short, shorter), (long, self._in_long, longer):
            if part:
                outputs.append(program(part, given_vectors(part)))
                held.update(slot for rows in part for slot in rows.slots)
        if len(outputs) == 1:
            return outputs[0]
        appended = [step.operation for step in steps if isinstance(step.operation, Output)]
        return {
            name: self._merged(
                batch,
                [one[name] for one in outputs],
                [one.every_row for one in appended if one.name == name] or [False],
            )
            for name in outputs[0]
        }

    def _catch_up(self, rows: SequenceRows) -> None:
        missing = set(rows.table).difference(self._in_long, rows.slots)
        if missing:
            for again in self._ledger.again(rows, [one for one in rows.table if one in missing]):
                self._long_decoder([again], again.vectors)
                self._in_long.update(again.slots)

    def _without_long_rows(self, rows: SequenceRows) -> SequenceRows:
        """Only long rows see entries that the short cache lacks, and their scores go unused."""
        held = self._in_short.union(rows.slots)
        return replace(rows, table=[one if one in held else rows.slots[0] for one in rows.table])

    def _merged(
        self, batch: Sequence[SequenceRows], arrays: Sequence[DeviceArray], appended: Sequence[bool]
    ) -> DeviceArray:
        """Takes each row from the short or the long model.

        `appended` says for each part of the output whether it has every row.
        """
        pieces, firsts = [arrays[0][:0]], [0, 0]
        for every_row, rows in product(appended, batch):
            count = len(rows.slots) if every_row else rows.outputs
            for row, position in enumerate(rows.positions[len(rows.slots) - count :]):
                at = firsts[is_long := position >= self._start] + row
                pieces.append(arrays[is_long][at : at + 1])
            firsts[0] += count * (min(rows.positions) < self._start)
            firsts[1] += count * (max(rows.positions) >= self._start)
        return self._executor.concatenate(pieces)


def _padded(rows: SequenceRows, entries: int) -> SequenceRows:
    """Attention weights are as wide as the longest table."""
    return replace(rows, table=[*rows.table, *[rows.slots[0]] * (entries - len(rows.table))])


def _lengthened(steps: Sequence[Step]) -> list[Step]:
    return [
        step._replace(operation=replace(one, frequencies=one.long_frequencies))
        if isinstance(one := step.operation, op.RopeTable) and one.long_frequencies is not None
        else step
        for step in steps
    ]
