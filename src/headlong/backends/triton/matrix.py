"""Weights on the device, and the tiles in which each shape and format is multiplied."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch

from headlong.backends.triton import quantization
from headlong.backends.triton.device import Device
from headlong.backends.triton.kernels.dequantize import GROUP
from headlong.backends.triton.plans import divide_up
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

    @property
    def rows(self) -> int:
        return len(self.weights)

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.gated else self.rows

    @property
    def padded_inputs(self) -> int:
        return _padded(self.inputs, self.weights.dtype)

    @property
    def bytes(self) -> int:
        return self.weights.nbytes + (0 if self.scales is None else self.scales.nbytes)

    @property
    def free_rows(self) -> int:
        return self.tiling.rows

    @cached_property
    def tiling(self) -> Tiling:
        """Wide tiles read the inputs less often, and splits give all multiprocessors work."""
        rows = 64 if self.pieces == 1 and self.scales is None else 32
        inputs = _tile_inputs(self.weights.dtype)
        narrow_is_enough = 0.6 * _PROGRAMS <= self.rows / 64 < 2 * _PROGRAMS
        narrow = narrow_is_enough or self.rows < 1024 or self.weights.dtype is torch.float32
        outputs, tiles = 64 if narrow else 128, self.padded_inputs // inputs
        wanted = _PROGRAMS // divide_up(self.rows, outputs)
        most = max(1, min(wanted, tiles // _MIN_TILES_IN_SPLIT, _MAX_SPLITS))
        stage_bytes = outputs * self.bytes // self.rows // tiles + 2 * rows * inputs * self.pieces
        stages = min(6, _SHARED_BYTES // stage_bytes)
        # Dequantizing is arithmetic, whose latency more warps hide.
        warps = 4 if self.scales is None else outputs // 16
        splits = divide_up(tiles, divide_up(tiles, most))
        return Tiling(rows, outputs, inputs, splits, stages, warps)

    def read(self, rows: Sequence[int], /) -> Floats:
        with self.device.running():
            return self.device.download(self._widened(self._numbers(rows)))

    def select(self, rows: Sequence[int], earlier: Self | None, /) -> Self:
        if self.scales is None or self.gated:
            raise ValueError("only rows of a quantized matrix without gates can be selected")
        with self.device.running():
            numbers = self._numbers(rows)
            weights, scales = self.weights[numbers], self.scales[numbers]
            if earlier is not None and earlier.scales is not None:
                weights = torch.cat([earlier.weights, weights])
                scales = torch.cat([earlier.scales, scales])
            return replace(self, weights=weights, scales=scales)

    def quantized(self, precision: Precision, smoothing: Floats) -> "DeviceMatrix":
        with self.device.running():
            copy = _blank(self.device, self.rows, self.inputs, self.gated, precision, smoothing)
            for rows in _chunks(self.rows, self.inputs):
                copy._write(rows, self._widened(rows))
            return copy

    def _numbers(self, rows: Sequence[int]) -> torch.Tensor:
        numbers = np.asarray(rows, np.int64)
        if ((numbers < 0) | (numbers >= self.rows)).any():
            raise ValueError("a row of the matrix is out of range")
        return self.device.tensor(numbers)

    def _widened(self, rows: torch.Tensor | slice) -> torch.Tensor:
        if self.scales is None or self.input_scales is None:
            return self.weights[rows, : self.inputs].float()
        weights = quantization.dequantize(self.weights[rows], self.scales[rows])
        return weights[:, : self.inputs] * self.input_scales

    def _write(self, rows: slice, values: torch.Tensor) -> None:
        if self.scales is None or self.input_scales is None:
            self.weights[rows, : self.inputs] = values
            return
        padding = 0, self.padded_inputs - self.inputs
        smoothed = torch.nn.functional.pad(values.float() / self.input_scales, padding)
        self.weights[rows], self.scales[rows] = quantization.quantize(smoothed, self.weights.dtype)


def pack(
    device: Device,
    parts: Sequence[npt.NDArray[Any]],
    gated: bool,
    precision: Precision,
    smoothing: Floats | None,
) -> DeviceMatrix:
    if not parts or any(
        p.ndim != 2 or not p.size or p.shape[1] != parts[0].shape[1] for p in parts
    ):
        raise ValueError("the parts of a matrix must have the same inputs")
    if gated and (len(parts) != 2 or parts[0].shape != parts[1].shape):
        raise ValueError("a gated matrix needs two parts of one size")
    inputs, stored = parts[0].shape[1], _STORED.get(parts[0].dtype, torch.float32)
    with device.running():
        matrix = _blank(device, sum(map(len, parts)), inputs, gated, precision, smoothing, stored)
        first, step = 0, 2 if gated else 1
        for part in parts:
            for rows in _chunks(len(part), inputs):
                to = slice(first + step * rows.start, first + step * rows.stop, step)
                matrix._write(to, device.tensor(part[rows]))
            first += 1 if gated else len(part)
        return matrix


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
    padded = _padded(inputs, dtype)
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


def _padded(inputs: int, dtype: torch.dtype) -> int:
    return divide_up(inputs, _tile_inputs(dtype)) * _tile_inputs(dtype)


def _chunks(rows: int, inputs: int) -> Iterator[slice]:
    step = max(1, _CHUNK_WEIGHTS // inputs)
    return (slice(first, min(rows, first + step)) for first in range(0, rows, step))
