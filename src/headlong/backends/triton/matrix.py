"""Weights on the device, and the tiles in which each shape and format is multiplied."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from headlong.backends.triton import block_layout, quantization
from headlong.backends.triton.device import Device
from headlong.backends.triton.kernels import indices as fields
from headlong.backends.triton.kernels.dequantize import GROUP
from headlong.backends.triton.moves import BlockWords, move
from headlong.backends.triton.plans import Launch, divide_up
from headlong.checkpoint.block_formats import BlockFormat, block_format, shape_of
from headlong.checkpoint.tensors import Stored
from headlong.core.batch import Floats
from headlong.core.precision import Precision

_STORED = {np.dtype(np.uint16): torch.bfloat16, np.dtype(np.float16): torch.float16}
_CODES: dict[Precision, torch.dtype] = {"int8": torch.int8, "int4": torch.uint8}
# Weights are converted this many at a time, which bounds the memory that it takes.
_CHUNK_WEIGHTS = 2**24
# An H100's multiprocessors. Splits change the rounding, so they do not follow the device.
_PROGRAMS = 132
_MIN_TILES_IN_SPLIT, _MAX_SPLITS = 4, 8
# What every GPU since Ampere gives a program.
_SHARED_BYTES = 96 * 1024


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    # Into how many runs the inputs are cut, each for a program of its own.
    splits: int
    stages: int
    warps: int


# Each row costs arithmetic in each group, to scale its sums. With more warps, a thread's share of
# a group's inputs would be too small to be loaded ahead.
_BLOCK_TILING = Tiling(rows=16, outputs=64, inputs=64, splits=1, stages=5, warps=4)


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    """[rows, inputs], padded with zeros to whole tiles. A gate's row comes before its value's."""

    device: Device
    weights: torch.Tensor
    inputs: int
    gated: bool
    exact: bool
    # The bfloat16 pieces in which it takes each input: three hold all of a float32.
    pieces: int
    # Of integer weights: those of the groups, and the reciprocals of the smoothing factors.
    scales: torch.Tensor | None = None
    input_scales: torch.Tensor | None = None
    # If given, `weights` and `scales` are the codes and words of `block_layout.py`.
    blocks: BlockFormat | None = None

    @property
    def parts(self) -> tuple["DeviceMatrix", ...]:
        return (self,)

    @property
    def interleaved(self) -> bool:
        return self.gated

    @property
    def rows(self) -> int:
        return len(self.weights)

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.gated else self.rows

    @property
    def padded_inputs(self) -> int:
        step = _BLOCK_TILING.inputs if self.blocks else _tile_inputs(self.weights.dtype)
        return _padded(self.inputs, step)

    @property
    def bytes(self) -> int:
        return self.weights.nbytes + (0 if self.scales is None else self.scales.nbytes)

    @property
    def free_rows(self) -> int:
        return self.tiling.rows

    @cached_property
    def tiling(self) -> Tiling:
        """Wide tiles read the inputs less often, and splits give all multiprocessors work."""
        narrow_is_enough = 0.6 * _PROGRAMS <= self.rows / 64 < 2 * _PROGRAMS
        narrow = narrow_is_enough or self.rows < 1024 or self.weights.dtype is torch.float32
        rows = 64 if self.pieces == 1 and self.scales is None else 32
        tiling = self._unsplit(rows, 64 if narrow else 128)
        tiles = self.padded_inputs // tiling.inputs
        # Blocks take much arithmetic and little shared memory, so programs run three abreast.
        wanted = _PROGRAMS * (3 if self.blocks else 1) // divide_up(self.rows, tiling.outputs)
        most = max(1, min(wanted, tiles // _MIN_TILES_IN_SPLIT, _MAX_SPLITS))
        return tiling._replace(splits=divide_up(tiles, divide_up(tiles, most)))

    @property
    def expert_tiling(self) -> Tiling:
        """Few rows choose the same expert, and one row's experts give all multiprocessors work."""
        return self._unsplit(32, 64)

    def _unsplit(self, rows: int, outputs: int) -> Tiling:
        if self.blocks:
            return _BLOCK_TILING
        inputs = _tile_inputs(self.weights.dtype)
        tiles = self.padded_inputs // inputs
        stage_bytes = outputs * self.bytes // self.rows // tiles + 2 * rows * inputs * self.pieces
        # Dequantizing is arithmetic, whose latency more warps hide.
        warps = 4 if self.scales is None else outputs // 16
        return Tiling(rows, outputs, inputs, 1, min(6, _SHARED_BYTES // stage_bytes), warps)

    def read(self, rows: Sequence[int], /) -> Floats:
        with self.device.running():
            return self.device.download(self.widened(_numbers(rows, self.rows)))

    def look_up(
        self,
        indices: torch.Tensor,
        field: object,
        out: torch.Tensor,
        *,
        first: int = 0,
        scale: float = 1.0,
        add: bool = False,
    ) -> Launch:
        """Of a table: the rows that a field of the records gives, counted from `first`."""
        blocks = None
        if self.blocks and self.scales is not None:
            blocks = BlockWords(self.blocks.name, self.scales[first:], self.padded_inputs)
        table = self.weights[first:]
        return move(indices, table, out, read=field, scale=scale, add=add, blocks=blocks)

    def select(self, rows: Sequence[int], earlier: Self | None, /) -> Self:
        if self.input_scales is None or self.scales is None or self.gated:
            raise ValueError("only rows of a quantized matrix without gates can be selected")
        with self.device.running():
            numbers = self.device.tensor(_numbers(rows, self.rows))
            weights, scales = self.weights[numbers], self.scales[numbers]
            if earlier is not None and earlier.scales is not None:
                weights = torch.cat([earlier.weights, weights])
                scales = torch.cat([earlier.scales, scales])
            return replace(self, weights=weights, scales=scales)

    def widened(self, rows: npt.NDArray[np.int64]) -> torch.Tensor:
        if self.blocks:
            records = np.zeros((len(rows), fields.RECORD.value), np.int32)
            records[:, fields.TOKEN.value] = rows
            header = np.zeros(fields.HEADER.value, np.int32)
            header[fields.ROWS.value] = len(rows)
            indices = self.device.tensor(np.concatenate([header, records.ravel()]))
            out = torch.empty((len(rows), self.inputs), device=self.device.where)
            self.look_up(indices, fields.TOKEN, out).run()
            return out
        numbers = self.device.tensor(rows)
        if self.scales is None or self.input_scales is None:
            return self.weights[numbers, : self.inputs].float()
        weights = quantization.dequantize(self.weights[numbers], self.scales[numbers])
        return weights[:, : self.inputs] * self.input_scales

    def write(self, rows: slice, values: torch.Tensor) -> None:
        """The values are floats, or the bytes of blocks."""
        if self.scales is None:
            self.weights[rows, : self.inputs] = values
        elif self.blocks:
            rearranged = block_layout.rearranged(self.blocks, values, self.padded_inputs)
            self.weights[rows], self.scales[rows] = rearranged
        else:
            assert self.input_scales is not None
            padding = 0, self.padded_inputs - self.inputs
            smoothed = torch.nn.functional.pad(values.float() / self.input_scales, padding)
            quantized = quantization.quantize(smoothed, self.weights.dtype)
            self.weights[rows], self.scales[rows] = quantized


class MixedMatrix:
    """Parts of different formats, one after the other. All gates come before the values."""

    exact, interleaved, input_scales = True, False, None

    def __init__(self, parts: Sequence[DeviceMatrix], gated: bool) -> None:
        self.parts, self.gated = tuple(parts), gated
        self.device, self.inputs, self.pieces = parts[0].device, parts[0].inputs, parts[0].pieces
        self.rows, self.bytes = sum(one.rows for one in parts), sum(one.bytes for one in parts)
        self.outputs = self.rows // 2 if gated else self.rows
        self.free_rows = min(part.free_rows for part in parts)

    def read(self, rows: Sequence[int], /) -> Floats:
        numbers, weights = _numbers(rows, self.rows), np.empty((len(rows), self.inputs), np.float32)
        for part in self.parts:
            own = (numbers >= 0) & (numbers < part.rows)
            weights[own] = part.read(numbers[own].tolist())
            numbers = numbers - part.rows
        return weights

    def select(self, rows: Sequence[int], earlier: Self | None, /) -> Self:
        raise ValueError("only rows of a quantized matrix can be selected")


AnyMatrix: TypeAlias = DeviceMatrix | MixedMatrix


def quantized_copy(matrix: AnyMatrix, precision: Precision, smoothing: Floats) -> DeviceMatrix:
    device, parts = matrix.device, matrix.parts
    with device.running():
        copy = _blank(device, matrix.rows, matrix.inputs, matrix.gated, precision, smoothing)
        sizes = [part.rows for part in parts]
        for at, rows, to in _chunks(sizes, matrix.inputs, matrix.gated and not matrix.interleaved):
            copy.write(to, parts[at].widened(np.arange(rows.start, rows.stop)))
        return copy


def pack(
    device: Device,
    parts: Sequence[Stored],
    gated: bool,
    precision: Precision,
    smoothing: Floats | None,
) -> AnyMatrix:
    if any(p.ndim != 2 or not p.size for p in parts) or len({shape_of(p)[1] for p in parts}) != 1:
        raise ValueError("the parts of a matrix must have the same inputs")
    if gated and (len(parts) != 2 or len(parts[0]) != len(parts[1])):
        raise ValueError("a gated matrix needs two parts of one size")
    runs = [list(run) for _, run in groupby(parts, lambda part: part.dtype)]
    if len(runs) == 1:
        return _pack_alike(device, parts, gated, precision, smoothing)
    # The parts take the same staged inputs, and floats stay as they are only in full.
    precision = precision if all(map(block_format, parts)) else "full"
    return MixedMatrix([_pack_alike(device, run, False, precision, None) for run in runs], gated)


def _pack_alike(
    device: Device,
    parts: Sequence[Stored],
    gated: bool,
    precision: Precision,
    smoothing: Floats | None,
) -> DeviceMatrix:
    sizes, inputs = [len(part) for part in parts], shape_of(parts[0])[1]
    with device.running():
        if blocks := block_format(parts[0]):
            matrix = _blank_blocks(device, sum(sizes), inputs, gated, precision, blocks)
        else:
            stored = _STORED.get(parts[0].dtype, torch.float32)
            matrix = _blank(device, sum(sizes), inputs, gated, precision, smoothing, stored)
        for at, rows, to in _chunks(sizes, inputs, gated):
            matrix.write(to, device.tensor(parts[at][rows]))
        return matrix


def _blank_blocks(
    device: Device, rows: int, inputs: int, gated: bool, precision: Precision, blocks: BlockFormat
) -> DeviceMatrix:
    nothing = torch.empty((1, 0), dtype=torch.uint8, device=device.where)
    one_row = block_layout.rearranged(blocks, nothing, _padded(inputs, _BLOCK_TILING.inputs))
    codes, words = (one.new_zeros((rows, one.shape[1])) for one in one_row)
    pieces = 3 if precision == "full" else 1
    return DeviceMatrix(device, codes, inputs, gated, True, pieces, words, blocks=blocks)


def _blank(
    device: Device,
    rows: int,
    inputs: int,
    gated: bool,
    precision: Precision,
    smoothing: Floats | None,
    stored: torch.dtype = torch.float32,
) -> DeviceMatrix:
    dtype = stored if precision == "full" else _CODES.get(precision, torch.bfloat16)
    padded = _padded(inputs, _tile_inputs(dtype))
    width = padded // 2 if precision == "int4" else padded
    weights = torch.zeros((rows, width), dtype=dtype, device=device.where)
    matrix = DeviceMatrix(device, weights, inputs, gated, dtype is stored, 1)
    if precision not in _CODES:
        return replace(matrix, pieces=3 if precision == "full" else 1)
    if smoothing is None or smoothing.shape != (inputs,):
        raise ValueError("quantizing needs a smoothing factor for each input")
    scales = torch.zeros((rows, padded // GROUP.value), dtype=torch.bfloat16, device=device.where)
    return replace(matrix, scales=scales, input_scales=device.floats(1 / smoothing))


def _tile_inputs(dtype: torch.dtype) -> int:
    return quantization.NIBBLE_RUN if dtype is torch.uint8 else 64


def _padded(inputs: int, step: int) -> int:
    return divide_up(inputs, step) * step


def _numbers(rows: Sequence[int], count: int) -> npt.NDArray[np.int64]:
    numbers = np.asarray(rows, np.int64)
    if ((numbers < 0) | (numbers >= count)).any():
        raise ValueError("a row of the matrix is out of range")
    return numbers


def _chunks(
    sizes: Sequence[int], inputs: int, interleave: bool
) -> Iterator[tuple[int, slice, slice]]:
    """A part's number, some of its rows, and their place in the whole. Parts have these sizes."""
    count, first, step = max(1, _CHUNK_WEIGHTS // inputs), 0, 2 if interleave else 1
    for at, size in enumerate(sizes):
        for start in range(0, size, count):
            stop = min(size, start + count)
            yield at, slice(start, stop), slice(first + step * start, first + step * stop, step)
        first += 1 if interleave else size
