"""Decides for each pass which records to replay, and which snapshots and records to leave."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from headlong.backends.executor import (
    NONE,
    ZEROS,
    CompiledProgram,
    DeviceArray,
    Executor,
    KVStorage,
    Step,
    Walks,
)
from headlong.backends.ledger import NO_PARENT, Ledger, parent_entries
from headlong.backends.recurrent.state import (
    MAX_CHECKPOINTS,
    Checkpoint,
    Place,
    Places,
    RecurrentState,
)
from headlong.backends.recurrent.walks import WalkNode, lay_out
from headlong.core.batch import Floats, SequenceRows
from headlong.models import operations as op

# Writing a snapshot takes about as long as replaying this many records.
_MAX_REPLAY = 8
# A prompt's checkpoint stands this far before its end. The next turn of a chat often drops the
# last few tokens, which opened the answer.
_PROMPT_MARGIN = 8
_FLOAT_BYTES = 4


@dataclass
class _Plan:
    """One sequence's share of the walks. Its state learns of it only once the pass has run."""

    state: RecurrentState
    roots: list[tuple[int, WalkNode]] = field(default_factory=list)
    # By slot, as are the rest.
    nodes: dict[int, WalkNode] = field(default_factory=dict)
    loaded: set[int] = field(default_factory=set)
    snapshots: dict[int, Place] = field(default_factory=dict)
    records: dict[int, Place] = field(default_factory=dict)

    def attach(self, slot: int, node: WalkNode, parent: int) -> None:
        self.nodes[slot] = node
        if parent in self.nodes:
            self.nodes[parent].children.append(node)
        else:
            self.loaded.add(parent)
            start = ZEROS if parent == NO_PARENT else self.state.snapshots[parent].number
            self.roots.append((start, node))

    def save(self, slot: int, snapshot: Place) -> None:
        self.snapshots[slot], self.nodes[slot].snapshot = snapshot, snapshot.number

    def publish(self) -> None:
        self.state.snapshots |= self.snapshots
        self.state.records |= self.records
        self.state.recent |= self.loaded | self.snapshots.keys()


def sequence_bytes(shapes: Sequence[op.StateShape]) -> int:
    """Of the snapshots and records that a running sequence usually holds."""
    snapshots, records = 2 + MAX_CHECKPOINTS, 4 * _MAX_REPLAY
    return _FLOAT_BYTES * sum(snapshots * one.state + records * one.record for one in shapes)


class RecurrentPrograms:
    """Compiles the programs of one cache, given the decoder's own steps."""

    def __init__(self, executor: Executor, cache: KVStorage, steps: Sequence[Step]) -> None:
        self._executor, self._cache, self._ledger = executor, cache, Ledger()
        shapes = _shapes(steps)
        self._layers = len(shapes)
        self._snapshots, self._records = (
            Places(sum(floats) * _FLOAT_BYTES / cache.slot_bytes)
            for floats in zip(*shapes, strict=True)
        )
        self._decoder = executor.compile(steps, cache)

    def compile(self, steps: Sequence[Step]) -> CompiledProgram:
        program, layers = self._executor.compile(steps, self._cache), len(_shapes(steps))
        return partial(self._run, program, layers == self._layers) if layers else program

    def _run(
        self,
        program: CompiledProgram,
        has_every_layer: bool,
        batch: Sequence[SequenceRows],
        vectors: Floats | None,
        _: Walks | None = None,
    ) -> Mapping[str, DeviceArray]:
        for rows in batch:
            state = rows.states.of(RecurrentState)
            state.discard(rows.slots)
            state.prune()
            state.recent = set()
        plans, first = [], 0
        for rows in batch:
            self._ledger.note(rows, parent_entries(rows))
            self._recover(rows)
            plans.append(plan := self._plan(rows, first))
            # The snapshot of a committed row serves the whole decoder too.
            if has_every_layer:
                self._shorten_replays(plan, rows)
            first += len(rows.slots)
        outputs = program(batch, vectors, lay_out([root for one in plans for root in one.roots]))
        for plan in plans:
            plan.publish()
        return outputs

    def _earlier_parents(self, rows: SequenceRows) -> list[int]:
        new = set(rows.slots)
        return [
            one for one in dict.fromkeys(map(self._ledger.parent, rows.slots)) if one not in new
        ]

    def _since_snapshot(self, state: RecurrentState, slot: int) -> list[int]:
        """The slots from after the last snapshot up to this one."""
        slots = []
        while slot != NO_PARENT and slot not in state.snapshots:
            slots.append(slot)
            slot = self._ledger.parent(slot)
        return slots[::-1]

    def _recover(self, rows: SequenceRows) -> None:
        """Runs rows again whose records are gone. Their keys get the bits that they had."""
        state = rows.states.of(RecurrentState)
        for parent in self._earlier_parents(rows):
            slots = self._since_snapshot(state, parent)
            if all(slot in state.records for slot in slots):
                continue
            passed = NO_PARENT
            for again in self._ledger.again(rows, slots):
                plan = self._plan(again, 0)
                self._decoder([again], again.vectors, lay_out(plan.roots))
                plan.publish()
                if again.slots[-1] in plan.snapshots:
                    state.snapshots.pop(passed, None)
                    passed = again.slots[-1]

    def _plan(self, rows: SequenceRows, first_row: int) -> _Plan:
        plan, ledger = _Plan(state := rows.states.of(RecurrentState)), self._ledger
        for parent in self._earlier_parents(rows):
            for slot in self._since_snapshot(state, parent):
                if slot not in plan.nodes:
                    node = WalkNode(NONE, state.records[slot].number)
                    plan.attach(slot, node, ledger.parent(slot))
        for row, slot in enumerate(rows.slots, first_row):
            plan.attach(slot, WalkNode(row, NONE), ledger.parent(slot))

        unrecorded = self._prefilled(plan, rows)
        if unrecorded:
            last = unrecorded - 1
            plan.save(rows.slots[last], self._snapshot(rows.positions[last], Checkpoint.PREFILL))
        for row, (slot, position) in enumerate(zip(rows.slots, rows.positions, strict=True)):
            if position == state.fork - 1 and len(plan.nodes[slot].children) < 2:
                plan.save(slot, self._snapshot(position, Checkpoint.FORK))
            if row >= unrecorded:
                plan.records[slot] = record = Place(self._records, position)
                plan.nodes[slot].record = record.number
        return plan

    def _prefilled(self, plan: _Plan, rows: SequenceRows) -> int:
        """So many of the first rows need no records, because a snapshot follows them."""
        slots, chain = rows.slots, 0
        for row in range(len(slots) - rows.outputs):
            if len(plan.nodes[slots[row]].children) > 1 or (
                row and self._ledger.parent(slots[row]) != slots[row - 1]
            ):
                break
            chain += 1
        chain -= _PROMPT_MARGIN if rows.outputs else 0
        return chain if chain > _MAX_REPLAY else 0

    def _shorten_replays(self, plan: _Plan, rows: SequenceRows) -> None:
        for parent in self._earlier_parents(rows):
            slots = self._since_snapshot(plan.state, parent)
            if len(slots) < _MAX_REPLAY or not plan.snapshots.keys().isdisjoint(
                slots[-_MAX_REPLAY:]
            ):
                continue
            for slot in reversed(slots):
                if len(plan.nodes[slot].children) < 2:
                    plan.save(slot, self._snapshot(self._ledger.position(slot)))
                    break

    def _snapshot(self, position: int, checkpoint: Checkpoint | None = None) -> Place:
        return Place(self._snapshots, position, checkpoint)


def _shapes(steps: Sequence[Step]) -> list[op.StateShape]:
    operations = (step.operation for step in steps)
    return [one.shape for one in operations if isinstance(one, op.Convolve | op.Scan)]
