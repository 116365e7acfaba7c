"""Checks that operations fit their buffers, since no kernel does. A drafter's come from a file."""

from collections.abc import Sequence
from typing import assert_never, get_args

import numpy as np

from headlong.backends.executor import Output, Prune, Step
from headlong.backends.triton.cache import DeviceCache
from headlong.backends.triton.matrix import DeviceMatrix
from headlong.core import _native
from headlong.core.batch import Floats
from headlong.core.checks import MAX_COUNT
from headlong.models import operations as op

# A kernel holds all the queries of one key head, and all of a norm's inputs, in its registers.
MAX_GROUP, MAX_HEAD_SIZE, _MAX_NORM = 64, 512, 2**15
# And so it holds all of a router's logits, a convolution's taps, and a recurrent layer's key.
MAX_EXPERTS, MAX_TAPS, MAX_STATE_KEY = 1024, 32, 1024


def check_steps(steps: Sequence[Step], cache: DeviceCache) -> None:
    widths: dict[str, int] = {}
    for operation, matrix, attention_output in steps:
        fits = _fits(operation, matrix, cache)
        for buffer in vars(operation).values():
            if isinstance(buffer, op.Buffer):
                fits &= _within(buffer.width, 1, _native.MAX_SIZE)
            if isinstance(buffer, op.Columns):
                room = buffer.buffer.width - buffer.width
                fits &= _within(buffer.offset, 0, room) and _within(
                    buffer.width, 1, _native.MAX_SIZE
                )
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
        _is_activation(projection.activation, matrix.gated)
        and (norm is None or _size_of(norm) == matrix.inputs)
        and _has_shape(bias, matrix.rows)
    )


def _fits(
    operation: op.Operation | Output | Prune, matrix: DeviceMatrix, cache: DeviceCache
) -> bool:
    match operation:
        case op.Embed(_, _, out):
            is_table = matrix.exact and not matrix.gated and len(matrix.parts) == 1
            return is_table and matrix.inputs == out.width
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
        case op.Multiply():
            return _product_fits(operation)
        case op.ScaleByPosition(_, _, period):
            return _within(period, 1, 2**31 - 1)
        case op.Route(logits, out, _, scales):
            return (
                logits is not out
                and out.width % 2 == 0
                and out.width // 2 <= logits.width <= MAX_EXPERTS
                and _has_shape(scales, logits.width)
            )
        case op.Linear():
            return _linear_fits(operation, matrix)
        case op.Convolve(source, out, weights, _, bias, activation):
            return (
                _within(len(weights), 1, MAX_TAPS)
                and np.shape(weights) == (len(weights), source.width) == (len(weights), out.width)
                and _has_shape(bias, source.width)
                and _is_activation(activation)
                and _has_state(operation, cache)
            )
        case op.ConvolveBlock(source, out, weights, corrections, block):
            return (
                _within(taps := len(weights), 1, MAX_TAPS)
                and np.shape(weights) == (taps, source.width) == (taps, out.width)
                and corrections.width % taps == taps * out.width % corrections.width == 0
                and _within(block, 1, MAX_COUNT)
                and out not in (source, corrections.buffer)
            )
        case op.Scan():
            return _scan_fits(operation) and _has_state(operation, cache)
        case op.RopeTable(frequencies, out):
            return np.ndim(frequencies) == 1 and out.width == 2 * len(frequencies)
        case op.Rope(buffer, heads, angles, size):
            size = angles.width if size is None else size
            even = angles.width % 2 == 0 and _within(angles.width, 2, min(size, MAX_HEAD_SIZE))
            return even and _within(heads, 1, buffer.width // size)
        case op.StoreKV(buffer, offset, layer):
            shape = _kv_shape(layer, cache)
            return bool(shape and _within(offset, 0, buffer.width - 2 * shape.heads * shape.size))
        case op.Attend(kv_layer=layer):
            shape = _kv_shape(layer, cache)
            return bool(shape and _attention_fits(operation, shape))
        case op.Load() | op.KeepOutputs() | Output():
            return True
        case Prune():
            return False
        case _:
            assert_never(operation)


def _product_fits(product: op.Multiply) -> bool:
    source, out, gate = product.source, product.out, product.gate or product.source

    def may_be_read(read: op.Columns) -> bool:
        apart = read.offset + read.width <= out.offset or out.offset + out.width <= read.offset
        return read.buffer is not out.buffer or read == out or apart

    return (
        source.width == out.width
        and gate.width in (1, out.width)
        and may_be_read(source)
        and may_be_read(gate)
        and _is_activation(product.activation)
    )


def _linear_fits(linear: op.Linear, matrix: DeviceMatrix) -> bool:
    inputs, outputs = matrix.inputs, matrix.outputs
    if routing := linear.routing:
        experts, active = routing.experts, routing.active
        if not _within(experts, 1, MAX_EXPERTS) or outputs % experts or len(matrix.parts) > 1:
            return False
        if routing.routes is linear.out or routing.routes.width != 2 * active:
            return False
        inputs *= active if routing.sums else 1
        outputs = outputs // experts * (1 if routing.sums else active)
    return (
        linear.source is not linear.out
        and (linear.source.width, linear.out.width) == (inputs, outputs)
        and projection_fits(linear.projection, matrix)
    )


def _scan_fits(scan: op.Scan) -> bool:
    heads, keys = scan.time_steps.width, scan.keys.width
    # One program reads what another head's would overwrite.
    shared = filter(None, [scan.queries, scan.keys, scan.time_steps, scan.betas])
    return (
        _within(scan.key_heads, 1, heads)
        and heads % scan.key_heads == keys % scan.key_heads == scan.values.width % heads == 0
        and keys <= MAX_STATE_KEY * scan.key_heads
        and (scan.queries.width, scan.out.width) == (keys, scan.values.width)
        and (scan.betas is None or scan.betas.width == heads)
        and all(_has_shape(one, heads) for one in (scan.rates, scan.time_step_bias, scan.skip))
        and all(columns.buffer is not scan.out for columns in shared)
    )


def _has_state(operation: op.Convolve | op.Scan, cache: DeviceCache) -> bool:
    layer = operation.state_layer
    return _within(layer, 0, len(cache.states) - 1) and cache.states[layer] == operation.shape


def _kv_shape(layer: int, cache: DeviceCache) -> op.KVShape | None:
    if not _within(layer, 0, len(cache.shapes) - 1) or cache.shapes[layer].size > MAX_HEAD_SIZE:
        return None
    return cache.shapes[layer]


def _attention_fits(attend: op.Attend, shape: op.KVShape) -> bool:
    heads, bias = attend.heads, attend.distance_bias
    return (
        _within(heads, 1, MAX_GROUP * shape.heads)
        and heads % shape.heads == 0
        and attend.queries is not attend.out
        and attend.queries.width >= attend.out.width == heads * shape.size
        and _has_shape(attend.sinks, heads)
        and (bias is None or (bias.ndim == 2 and len(bias) == heads and bias.shape[1] % 2 == 1))
        and all(_within(reach or 0, 0, MAX_COUNT) for reach in (attend.window, attend.radius))
    )


def _is_activation(name: str, gated: bool = False) -> bool:
    return name in get_args(op.Activation) and (gated or name != "clamped_swiglu")


def _has_shape(optional: Floats | None, *shape: int) -> bool:
    return optional is None or np.shape(optional) == shape


def _size_of(norm: op.Norm) -> int:
    """0 if it is no norm."""
    shape = np.shape(norm.weight)
    sound = len(shape) == 1 and (norm.bias is None or np.shape(norm.bias) == shape)
    return shape[0] if sound and shape[0] <= _MAX_NORM else 0


def _within(value: object, low: int, high: int) -> bool:
    return isinstance(value, int) and low <= value <= high
