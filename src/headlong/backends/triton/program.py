"""Runs a program: one upload of indices, and one CUDA graph."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from headlong.backends.executor import Output, Step, Walks
from headlong.backends.triton.attention import band_rows, partial_buffers
from headlong.backends.triton.cache import DeviceCache
from headlong.backends.triton.fit import check_steps
from headlong.backends.triton.fusion import fuse
from headlong.backends.triton.layout import PassLayout
from headlong.backends.triton.planner import Planner, output_buffer
from headlong.backends.triton.plans import Launch, padded_rows
from headlong.backends.triton.recurrence import fork_buffer
from headlong.core import _native
from headlong.core.batch import Floats, SequenceRows
from headlong.models import operations as op


class DeviceProgram:
    def __init__(self, steps: Sequence[Step], cache: DeviceCache) -> None:
        check_steps(steps, cache)
        self._cache, self._workspace, self._device = cache, cache.workspace, cache.workspace.device
        with self._device.running():
            self._steps = fuse(steps, cache)
        self._parts = Counter[tuple[str, int, bool]]()
        # The outputs of attention weights, and whether each is of cross-attention.
        self._weights: dict[str, int] = {}
        self._band, self._crosses, self._recurrent = _native.MAX_SIZE, False, False
        # Of each kind of attention layer: the count of its query heads, and their size.
        self._heads = set[tuple[int, int]]()
        self._tokens = self._positions = _native.MAX_SIZE + 1
        self._embedded_widths, self._loaded_widths = set[int](), set[int]()
        for step in steps:
            self._note(step)

    def _note(self, step: Step) -> None:
        match step.operation:
            case Output(name, buffer, every_row):
                self._parts[name, buffer.width, every_row] += 1
            case op.Embed(_, _, out, takes_vectors):
                self._tokens = min(self._tokens, step.matrix.rows)
                if takes_vectors:
                    self._embedded_widths.add(out.width)
            case op.Load(out):
                self._loaded_widths.add(out.width)
            case op.AddPositions(_, offset):
                self._positions = min(self._positions, step.matrix.rows - offset)
            case op.Convolve() | op.Scan():
                self._recurrent = True
            case op.Attend(heads=heads, cross=cross, kv_layer=layer):
                self._band = min(self._band, band_rows(step.operation, self._cache))
                self._heads.add((heads, self._cache.shapes[layer].size))
                self._crosses = self._crosses or cross
                if step.attention_output:
                    self._weights[step.attention_output] = int(cross)

    def plan(self, rows: int, vector_width: int = 0) -> list[Launch]:
        return Planner(self._steps, self._cache, rows, vector_width).launches

    def __call__(
        self, batch: Sequence[SequenceRows], vectors: Floats | None, walks: Walks | None = None
    ) -> dict[str, torch.Tensor]:
        layout = PassLayout(batch, self._band, self._crosses)
        vectors = self._check(layout, vectors)
        try:
            with self._device.running():
                if layout.rows:
                    if self._recurrent:
                        self._make_room_for(walks, layout)
                    self._run(layout, vectors)
                return self._outputs(layout, batch)
        except MemoryError:
            # What this pass made the buffers grow to would be missing for the next.
            self._workspace.release()
            raise

    def _check(self, layout: PassLayout, vectors: Floats | None) -> Floats:
        """Returns the vectors that the pass reads."""
        if layout.highest_token >= self._tokens or layout.highest_position >= self._positions:
            raise ValueError("a token id or a position is out of range")
        widths = self._loaded_widths | (self._embedded_widths if layout.vectors else set())
        if not widths:
            return np.empty((0, 0), np.float32)
        needed = layout.rows if self._loaded_widths else layout.vectors
        if vectors is None or len(vectors) < needed or {vectors.shape[1]} != widths:
            raise ValueError("the vectors do not fit the rows that need them")
        return np.array(vectors[:needed], np.float32, order="C")

    def _make_room_for(self, walks: Walks | None, layout: PassLayout) -> None:
        if walks is None:
            raise ValueError("a recurrent program needs walks that fit its rows")
        cache = self._cache
        snapshots, records = layout.walk(walks, cache.snapshots.places, cache.records.places)
        cache.snapshots.reserve(snapshots)
        cache.records.reserve(records)
        fork_buffer(cache, len(walks.starts) - 1, walks.forks)

    def _run(self, layout: PassLayout, vectors: Floats) -> None:
        cache, workspace, device = self._cache, self._workspace, self._device
        rows, width = padded_rows(layout.rows), vectors.shape[1]
        cache.reserve(layout.slots_written)
        if layout.slots_read > cache.slots:
            raise ValueError("a row sees a slot that was never written")
        cache.place(layout.written)
        # Buffers whose size depends on the lengths grow here, since a plan knows none.
        for heads, size in self._heads:
            partial_buffers(cache, max(layout.partials) * heads, size)
        for name, cross in self._weights.items():
            workspace.flat(("output", name), torch.float32, layout.outputs * layout.longest[cross])
        if width:
            device.upload(vectors, workspace.array("vectors", rows, width))
        with cache.editing_tables(layout.tables) as edits:
            indices = layout.indices(edits)
            device.upload(indices, workspace.flat("indices", torch.int32, len(indices)))
            workspace.run(self, (rows, width), lambda: self.plan(rows, width))
        if not layout.outputs:
            # No transfer will wait for this pass, and its time must not count as the next one's.
            device.wait()

    def _outputs(
        self, layout: PassLayout, batch: Sequence[SequenceRows]
    ) -> dict[str, torch.Tensor]:
        """Copies, since scores outlive their pass."""
        outputs = {}
        for (name, width, every_row), count in self._parts.items():
            shape = layout.rows if every_row else layout.outputs, width
            parts = [output_buffer(self._cache, name, part, *shape) for part in range(count)]
            outputs[name] = parts[0].clone() if count == 1 else torch.cat(parts)
        for name, cross in self._weights.items():
            weights = self._workspace.array(("output", name), layout.outputs, layout.longest[cross])
            outputs[name] = weights.clone() if cross else self._by_entry(weights, batch)
        return outputs

    def _by_entry(self, weights: torch.Tensor, batch: Sequence[SequenceRows]) -> torch.Tensor:
        """Moves the weights on a row's extra keys to their entries of its table."""
        scored = (
            (rows.prefixes[row], rows.extras[row])
            for rows in batch
            for row in range(len(rows.tokens) - rows.outputs, len(rows.tokens))
        )
        moves = [
            (row, key, entry)
            for row, (prefix, extras) in enumerate(scored)
            for key, entry in enumerate(extras, prefix)
        ]
        moved = weights.clone()
        if moves:
            row, key, entry = self._device.tensor(np.array(moves, np.int64).T)
            moved[row, key] = 0
            moved[row, entry] = weights[row, key]
        return moved
