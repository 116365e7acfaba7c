"""Checks that operations fit their buffers, since no kernel does. A drafter's come from a file."""

from collections.abc import Sequence
from typing import assert_never

import numpy as np

from headlong.backends.executor import Output, Step
from headlong.backends.triton.cache import DeviceCache
from headlong.backends.triton.matrix import DeviceMatrix
from headlong.core import _native
from headlong.core.checks import MAX_COUNT
from headlong.models import operations as op

# A kernel holds all the queries of one key head, and all of a norm's inputs, in its registers.
MAX_GROUP, MAX_HEAD_SIZE, _MAX_NORM = 64, 256, 2**15


def check_steps(steps: Sequence[Step], cache: DeviceCache) -> None:
    widths: dict[str, int] = {}
    for operation, matrix, attention_output in steps:
        fits = _fits(operation, matrix, cache)
        for buffer in vars(operation).values():
            if isinstance(buffer, op.Buffer):
                fits &= _within(buffer.width, 1, _native.MAX_SIZE)
        if isinstance(operation, Output):
            width = operation.buffer.width
            fits &= widths.setdefault(operation.name, width) == width
        if attention_output is not None:
            fits &= attention_output not in widths
            widths[attention_output] = 0
        if not fits:
            raise ValueError(f"the operation {type(operation).__name__} does not fit its operands")


def projection_fits(projection: op.Projection, matrix: DeviceMatrix) -> bool:
    norm, bias = projection.norm, projection.bias
    return (
        projection.activation in _native.Activation.__members__
        and (norm is None or _size_of(norm) == matrix.inputs)
        and (bias is None or np.shape(bias) == (matrix.rows,))
    )


def _fits(operation: op.Operation | Output, matrix: DeviceMatrix, cache: DeviceCache) -> bool:
    match operation:
        case op.Embed(_, _, out):
            return matrix.exact and not matrix.gated and matrix.inputs == out.width
        case op.AddPositions(_, offset, out):
            table = op.Embed(operation.table, 1.0, out)
            return _within(offset, 0, matrix.rows - 1) and _fits(table, matrix, cache)
        case op.Normalise(norm, source, out, _, offset, groups):
            size, width = _size_of(norm), min(source.width, out.width)
            return (
                size > 0
                and _within(offset, 0, width)
                and _within(groups, 1, (width - offset) // size)
            )
        case op.Linear(projection, source, out):
            shape = source.width, out.width
            fits = source is not out and shape == (matrix.inputs, matrix.outputs)
            return fits and projection_fits(projection, matrix)
        case op.RopeTable(frequencies, out):
            return np.ndim(frequencies) == 1 and out.width == 2 * len(frequencies)
        case op.Rope(buffer, heads, angles):
            even = angles.width % 2 == 0 and _within(angles.width, 2, MAX_HEAD_SIZE)
            return even and _within(heads, 1, buffer.width // angles.width)
        case op.StoreKV(buffer, offset, layer):
            room = buffer.width - 2 * cache.heads * cache.head_size
            return _within(offset, 0, room) and _within(layer, 0, len(cache.layers) - 1)
        case op.Attend():
            return _attention_fits(operation, cache)
        case op.Load() | op.KeepOutputs() | Output():
            return True
        case _:
            assert_never(operation)


def _attention_fits(attend: op.Attend, cache: DeviceCache) -> bool:
    heads, bias = attend.heads, attend.distance_bias
    return (
        _within(heads, 1, MAX_GROUP * cache.heads)
        and heads % cache.heads == 0
        and _within(attend.kv_layer, 0, len(cache.layers) - 1)
        and attend.queries is not attend.out
        and attend.queries.width >= attend.out.width == heads * cache.head_size
        and (bias is None or (bias.ndim == 2 and len(bias) == heads and bias.shape[1] % 2 == 1))
        and all(_within(reach or 0, 0, MAX_COUNT) for reach in (attend.window, attend.radius))
    )


def _size_of(norm: op.Norm) -> int:
    """0 if it is no norm."""
    shape = np.shape(norm.weight)
    sound = len(shape) == 1 and (norm.bias is None or np.shape(norm.bias) == shape)
    return shape[0] if sound and shape[0] <= _MAX_NORM else 0


def _within(value: object, low: int, high: int) -> bool:
    return isinstance(value, int) and low <= value <= high
