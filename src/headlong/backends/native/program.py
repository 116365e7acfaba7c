"""Hands a list of operations to the C++ engine."""

from collections.abc import Sequence
from functools import cache
from typing import assert_never

import numpy as np

from headlong.backends.executor import Output, Prune, Step
from headlong.core import _native
from headlong.core.batch import Floats
from headlong.models import operations as op


def build_program(steps: Sequence[Step], kv_cache: _native.KVCache) -> _native.NativeProgram:
    program = _native.NativeProgram(kv_cache)

    @cache
    def number(buffer: op.Buffer) -> int:
        return program.add_buffer(buffer.width)

    def columns(part: op.Columns) -> _native.NativeColumns:
        return _native.NativeColumns(number(part.buffer), part.offset, part.width)

    for operation, matrix, attention_output in steps:
        match operation:
            case op.Embed(_, scale, out, takes_vectors):
                program.add_embed(matrix, scale, number(out), takes_vectors)
            case op.Load(out):
                program.add_load(number(out))
            case op.AddPositions(_, offset, out):
                program.add_positions(matrix, offset, number(out))
            case op.Normalise(norm, source, out, add, offset, groups):
                program.add_normalise(
                    native_norm(norm), number(source), number(out), offset, groups, add
                )
            case op.Multiply(factor, product, gate, activation, scale, add):
                gates, kind = columns(gate) if gate else None, _native.Activation[activation]
                program.add_multiply(columns(factor), columns(product), gates, kind, scale, add)
            case op.ScaleByPosition(scaled, slope, period):
                program.add_scale_by_position(columns(scaled), slope, period)
            case op.Route(logits, out, renormalise, scales):
                listed = _or_empty(scales).tolist()
                program.add_route(number(logits), number(out), renormalise, listed)
            case op.Linear(linear, source, out, add, routing):
                layer, first, last = native_projection(matrix, linear), number(source), number(out)
                if routing is None:
                    program.add_linear(layer, first, last, add)
                else:
                    each = _native.NativeExperts(
                        layer, routing.experts, routing.active, routing.sums
                    )
                    program.add_experts(each, first, number(routing.routes), last, add)
            case op.Convolve(inputs, out, weights, state_layer, bias, activation):
                rest = weights, _or_empty(bias), _native.Activation[activation]
                convolution = _native.NativeConvolution(state_layer, len(weights), *rest)
                program.add_convolve(convolution, columns(inputs), number(out))
            case op.ConvolveBlock(source, out, weights, corrections, block, add):
                buffers = number(source), columns(corrections), number(out)
                program.add_convolve_block(weights.ravel().tolist(), block, *buffers, add)
            case op.Scan(out=out, betas=betas):
                program.add_scan(
                    _scan(operation),
                    columns(operation.queries),
                    columns(operation.keys),
                    columns(operation.values),
                    columns(operation.time_steps),
                    columns(betas) if betas else None,
                    number(out),
                )
            case op.RopeTable(frequencies, out, scale):
                program.add_rope_table(frequencies.tolist(), number(out), scale)
            case op.Rope(buffer, heads, angles, head_size):
                program.add_rope(number(buffer), heads, number(angles), head_size or angles.width)
            case op.StoreKV(buffer, offset, kv_layer):
                program.add_store(number(buffer), offset, kv_layer)
            case op.Attend(queries, out):
                attender = _attender(operation)
                program.add_attend(attender, number(queries), number(out), attention_output)
            case op.KeepOutputs(kept):
                program.add_keep_outputs([number(buffer) for buffer in kept])
            case Prune(source, out, centre, threshold):
                program.add_prune(number(source), number(out), centre, threshold)
            case Output(name, buffer, every_row):
                program.add_output(name, number(buffer), every_row)
            case _:
                assert_never(operation)
    return program


def native_projection(
    matrix: _native.Matrix, projection: op.Projection
) -> _native.NativeProjection:
    norm, activation = projection.norm, _native.Activation[projection.activation]
    return _native.NativeProjection(
        matrix, native_norm(norm) if norm else None, projection.bias, activation, projection.scale
    )


def native_norm(norm: op.Norm) -> _native.NativeNorm:
    return _native.NativeNorm(norm.weight, _or_empty(norm.bias), norm.epsilon)


def _attender(attend: op.Attend) -> _native.Attender:
    radius = attend.radius
    return _native.Attender(
        attend.kv_layer,
        attend.heads,
        attend.scale,
        2 * radius + 1 if radius is not None else attend.window or _native.MAX_SIZE,
        attend.cross,
        _or_empty(attend.distance_bias),
        radius or 0,
        attend.softcap or 0,
        _or_empty(attend.sinks).tolist(),
    )


def _scan(scan: op.Scan) -> _native.NativeScan:
    return _native.NativeScan(
        scan.state_layer,
        scan.key_heads,
        scan.keys.width // scan.key_heads,
        scan.values.width // len(scan.rates),
        scan.rates,
        scan.time_step_bias,
        _or_empty(scan.skip),
        scan.betas is not None,
        scan.tiled,
    )


def _or_empty(values: Floats | None) -> Floats:
    return np.zeros(0, np.float32) if values is None else values
