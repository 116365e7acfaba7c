"""An LM head whose logits stay on the device. A block of rows ends in one small transfer."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch

from headlong.backends.triton.fit import projection_fits
from headlong.backends.triton.kernels import ranking, sampling
from headlong.backends.triton.linear import DeviceLinear, Staging, finish, multiply
from headlong.backends.triton.matrix import DeviceMatrix
from headlong.backends.triton.plans import (
    Launch,
    Workspace,
    divide_up,
    launch,
    padded_rows,
    power_of_two,
    stride_of,
)
from headlong.backends.triton.samples import describe_samples
from headlong.core import _native
from headlong.core.batch import Floats, RowSampling
from headlong.models import operations as op

# Ranking takes a token at a time. For more than this, the host sorts the row.
_MAX_RANKED = 256
# As many tokens are ranked as were asked for in about this many blocks.
_REMEMBERED_BLOCKS = 64
_TILE_CHUNKS = 16
_MIN_CHUNKS = 2048
_MAX_SWEPT = 8192


class DeviceHead:
    def __init__(self, matrix: DeviceMatrix, projection: op.Projection) -> None:
        if matrix.gated or len(matrix.parts) > 1 or not projection_fits(projection, matrix):
            raise ValueError("the head does not fit its matrix")
        self._device, self._size, self._width = matrix.device, matrix.rows, matrix.inputs
        # Its own, since each head keeps the logits that it last prepared.
        self._workspace = Workspace(matrix.device)
        with self._device.running():
            self._layer = DeviceLinear.of(matrix, projection)
        self._rows = self._blocks = 0
        # How many tokens each row's results rank, and the most that were lately asked for.
        self._ranked = self._asked = 1
        self._results = np.empty((0, 4))
        self._samples: dict[int, tuple[RowSampling, int]] = {}

    def prepare(self, hidden: torch.Tensor, /) -> list[bool]:
        return self.prepare_sampled(hidden, {})

    def prepare_sampled(
        self, hidden: torch.Tensor, wanted: Mapping[int, RowSampling]
    ) -> list[bool]:
        self._check(hidden)
        self._rows, self._samples, self._blocks = len(hidden), {}, self._blocks + 1
        if not self._rows:
            return []
        if self._blocks % _REMEMBERED_BLOCKS == 0:
            self._ranked, self._asked = self._asked, 1
        with self._device.running():
            self._hidden(padded_rows(self._rows))[: self._rows] = hidden
            self._fetch(wanted, project=True)
        return [math.isfinite(total) for total in self._results[:, 0].tolist()]

    def best(self, row: int, /) -> int:
        return int(self._results[row, 2])

    def top(self, row: int, count: int, /) -> list[tuple[int, float]]:
        if (count := min(count, self._size)) > _MAX_RANKED:
            logits = self.logits(row)
            tokens = np.argsort(-logits, kind="stable")[:count]
            return list(zip(tokens.tolist(), logits[tokens].tolist(), strict=True))
        self._asked = max(self._asked, count)
        if count > (len(self._results[row]) - 2) // 2:
            self._ranked = count
            with self._device.running():
                self._fetch({})
        ids, values = self._results[row, 2:].reshape(2, -1)[:, :count].tolist()
        return list(zip(map(int, ids), values, strict=True))

    def logits(self, row: int, /) -> Floats:
        with self._device.running():
            logits = self._logits("logits", self._rows)
            return self._device.download(logits[row, : self._size])

    rough_top, rough_logits = top, logits

    def log_sum_exp(self, row: int, /) -> float:
        return float(self._results[row, 0])

    def sample(
        self,
        row: int,
        sampler: _native.NativeSampler,
        processors: _native.LogitsProcessors,
        answer: Sequence[int],
        /,
    ) -> int:
        known = self._samples.get(row)
        if known is None or (*known[0][:2], known[0].tokens) != (sampler, processors, [*answer]):
            self._samples.pop(row, None)
            with self._device.running():
                self._fetch({row: RowSampling(sampler, processors, tuple(answer))})
        return self._samples[row][1] if row in self._samples else -1

    def logits_of(self, hidden: torch.Tensor, row: int, tokens: Sequence[int], /) -> list[float]:
        logits: list[float] = self.chosen_logits(hidden[row : row + 1], tokens)[0].tolist()
        return logits

    def chosen_logits(self, hidden: torch.Tensor, tokens: Sequence[int]) -> Floats:
        """[rows, tokens], with the bits that the whole head gives."""
        self._check(hidden)
        if not all(0 <= token < self._size for token in tokens):
            raise ValueError("a token id is out of range")
        rows, count = padded_rows(len(hidden)), max(64, power_of_two(len(tokens)))
        header = ranking.HEAD_HEADER.value
        indices = np.zeros(header + count, np.int32)
        indices[0], indices[header : header + len(tokens)] = len(hidden), tokens
        with self._device.running():
            self._hidden(rows)[: len(hidden)] = hidden
            self._upload(indices)
            self._workspace.run(self, (rows, count), partial(self.plan_chosen, rows, count))
            logits = self._workspace.array("chosen", len(hidden), count)
            return self._device.download(logits)[:, : len(tokens)]

    def _check(self, hidden: torch.Tensor) -> None:
        if hidden.shape[1:] != (self._width,):
            raise ValueError("the hidden states do not fit the head")

    def _fetch(self, wanted: Mapping[int, RowSampling], project: bool = False) -> None:
        rows, asked = padded_rows(self._rows), dict[int, RowSampling]()
        indices = np.array([self._rows, self._size, self._ranked, 0], np.int32)
        if wanted:
            records, asked = describe_samples(self._rows, self._size, wanted)
            indices = np.concatenate([indices, records])
        self._upload(indices)
        results = self._workspace.flat("results", torch.float64, rows * (2 + 2 * _MAX_RANKED))
        steps = project, bool(asked)
        self._workspace.run(self, (rows, steps), partial(self.plan, rows, *steps))
        fetched = self._device.download(results[: self._rows * (2 + 2 * self._ranked)])
        self._results = fetched.reshape(self._rows, -1)
        self._samples |= {row: (one, int(self._results[row, 1])) for row, one in asked.items()}

    def _upload(self, indices: np.ndarray) -> None:
        self._device.upload(indices, self._workspace.flat("indices", torch.int32, len(indices)))

    def _hidden(self, rows: int) -> torch.Tensor:
        return self._workspace.array("hidden", rows, self._width)

    def _logits(self, name: str, rows: int) -> torch.Tensor:
        return self._workspace.array(name, rows, stride_of(self._size))

    def plan(self, rows: int, project: bool, sample: bool) -> list[Launch]:
        workspace, logits = self._workspace, self._logits("logits", rows)
        indices = workspace.flat("indices", torch.int32)
        results = workspace.flat("results", torch.float64)
        chunks = divide_up(self._size, ranking.CHUNK.value)
        # One size serves most vocabularies, and every shortlist of one.
        max_chunks = max(_MIN_CHUNKS, power_of_two(chunks))

        def operands(name: str) -> dict[str, object]:
            ranks = workspace.array((name, "ranks"), rows, max_chunks, dtype=torch.int64)
            return {
                "indices": indices,
                "logits": self._logits(name, rows),
                "chunk_ranks": ranks,
                "stride": logits.stride(0),
                "max_chunks": max_chunks,
            }

        def scan(name: str) -> Launch:
            sums = workspace.array((name, "sums"), rows, max_chunks)
            grid, tile = (rows, divide_up(chunks, _TILE_CHUNKS)), _TILE_CHUNKS
            return launch(
                ranking.scan_chunks, *grid, chunk_sums=sums, tile_chunks=tile, **operands(name)
            )

        launches = [*self._projection(indices, logits), scan("logits")] if project else []
        sums = workspace.array(("logits", "sums"), rows, max_chunks)
        launches.append(
            launch(ranking.rank_rows, rows, chunk_sums=sums, results=results, **operands("logits"))
        )
        if sample:
            sweep = {"block": min(_MAX_SWEPT, power_of_two(self._size)), "num_warps": 16}
            edited = {"logits": logits, "out": self._logits("edited", rows)}
            stride = logits.stride(0)
            launches += [
                launch(
                    sampling.edit_logits, rows, indices=indices, stride=stride, **edited, **sweep
                ),
                scan("edited"),
                launch(sampling.sample_rows, rows, results=results, **sweep, **operands("edited")),
            ]
        return launches

    def plan_chosen(self, rows: int, count: int) -> list[Launch]:
        indices = self._workspace.flat("indices", torch.int32)
        chosen = indices[ranking.HEAD_HEADER.value :][:count]
        return self._projection(indices, self._workspace.array("chosen", rows, count), chosen)

    def _projection(
        self, indices: torch.Tensor, out: torch.Tensor, chosen: torch.Tensor | None = None
    ) -> list[Launch]:
        shape = len(out), self._layer.staged_width
        staging = Staging(
            self._layer, self._workspace.array("staged", *shape, dtype=torch.bfloat16)
        )
        return [
            finish(indices, self._hidden(len(out)), self._width, staging=staging),
            multiply(indices, staging, out, chosen=chosen),
        ]
