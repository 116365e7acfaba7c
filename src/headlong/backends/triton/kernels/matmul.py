"""The linear layer. One row and a thousand run on the same tiles, with the unused rows masked.

The weights are the left operand, which Hopper's tensor cores can take from registers, as
dequantized weights need. So a tile's sums are [outputs, rows].
"""

import triton
import triton.language as tl

from headlong.backends.triton.kernels.arithmetic import (
    activate,
    precise_product,
    product,
    stage,
)
from headlong.backends.triton.kernels.dequantize import GROUP, nibbles_of, scaled
from headlong.backends.triton.kernels.indices import ROWS


@triton.jit
def _inputs(at: tl.tensor, live: tl.tensor, left: tl.tensor, ragged: tl.constexpr) -> tl.tensor:
    """[inputs, rows] from pointers the other way round. Only `left` more inputs exist."""
    if ragged:
        live = live & (tl.arange(0, at.shape[1])[None, :] < left)
    return tl.trans(tl.load(at, live, other=0.0))


@triton.jit
def matmul(
    indices: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    staged: tl.tensor,
    input_scales: tl.tensor,
    outputs: tl.tensor,
    out_stride: tl.tensor,
    inputs: tl.constexpr,
    padded_inputs: tl.constexpr,
    source_pieces: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    add: tl.constexpr,
    staged_stride: tl.constexpr,
    staged_pieces: tl.constexpr,
    splits: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> None:
    """`out` is [rows, splits, outputs]. If `chosen` is given, it lists the weights' rows."""
    rows = tl.load(indices + ROWS)
    if tl.program_id(0) * tile_rows >= rows:
        return
    row = (tl.program_id(0) * tile_rows + tl.arange(0, tile_rows))[:, None]
    live = row < rows
    output = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)
    # Repeating the last row spares the loop a mask.
    weight_row = tl.minimum(output, outputs - 1)
    if chosen is not None:
        weight_row = tl.load(chosen + weight_row)

    nibbles: tl.constexpr = weights.dtype.element_ty == tl.uint8
    per_element: tl.constexpr = 2 if nibbles else 1
    share: tl.constexpr = (padded_inputs // tile_inputs + splits - 1) // splits * tile_inputs
    ragged: tl.constexpr = inputs < share * splits
    lane = tl.arange(0, tile_inputs // per_element)[None, :]
    source += row.to(tl.int64) * (source_pieces * padded_inputs) + lane
    weights += weight_row.to(tl.int64)[:, None] * (padded_inputs // per_element) + lane
    sums = tl.zeros((tile_outputs, tile_rows), tl.float32)
    # Unless the count of steps is a constant, the assembler waits for each product to finish. So
    # the last split may repeat its last weights, with zeros for inputs.
    for step in range(0, share, tile_inputs):
        at = tl.program_id(2) * share + step
        number = tl.minimum(at, padded_inputs - tile_inputs) // tile_inputs
        tile = tl.load(weights + number * (tile_inputs // per_element))
        x = _inputs(source + at, live, inputs - at, ragged)
        if scales is not None:
            # Only loads of at least a word can be made ahead of their turn.
            pairs = scales.to(tl.pointer_type(tl.int32)) + number * per_element
            pairs += weight_row * (padded_inputs // (2 * GROUP))
            if nibbles:
                first, second = nibbles_of(tile)
                later = _inputs(source + at + 2 * GROUP, live, inputs - at - 2 * GROUP, ragged)
                sums = product(scaled(first, tl.load(pairs)), x, sums)
                sums = product(scaled(second, tl.load(pairs + 1)), later, sums)
            else:
                sums = product(scaled(tile, tl.load(pairs)), x, sums)
        elif source_pieces == 3:
            middle = _inputs(source + padded_inputs + at, live, inputs - at, ragged)
            low = _inputs(source + 2 * padded_inputs + at, live, inputs - at, ragged)
            sums += precise_product(tile, x, middle, low)
        else:
            sums = product(tile, x, sums)

    values, column, width = tl.trans(sums), output[None, :], outputs
    if bias is not None:
        values += tl.load(bias + weight_row)[None, :]
    if gated:
        gates, ups = tl.split(tl.reshape(values, (tile_rows, tile_outputs // 2, 2)))
        values, width = activate(gates, activation) * ups, outputs // 2
        column = (tl.program_id(1) * (tile_outputs // 2) + tl.arange(0, tile_outputs // 2))[None, :]
    else:
        values = activate(values, activation)
    mask = live & (column < width)
    out += (row.to(tl.int64) * splits + tl.program_id(2)) * out_stride + column
    if add:
        values += tl.load(out, mask, other=0.0)
        tl.debug_barrier()
    tl.store(out, values, mask)
    if staged is not None:
        stage(values, row, column, mask, staged, input_scales, staged_stride, staged_pieces)
