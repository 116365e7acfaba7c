"""The linear layer. One row and a thousand run on the same tiles, with the unused rows masked.

The weights are the left operand, which Hopper's tensor cores can take from registers, as
dequantized weights need. So a tile's sums are [outputs, rows].

In a mixture, a tile's rows are those that chose one expert. A row's sums are the same in any lane
of any tile, so they do not depend on what the other rows chose.
"""

import triton
import triton.language as tl

from headlong.backends.triton.kernels.arithmetic import (
    activate,
    gate,
    precise_product,
    product,
    stage,
)
from headlong.backends.triton.kernels.blocks import block_sums
from headlong.backends.triton.kernels.dequantize import GROUP, nibbles_of, scaled
from headlong.backends.triton.kernels.experts import choices_of_tile, tiles_of_experts
from headlong.backends.triton.kernels.indices import ROWS


@triton.jit
def _inputs(at: tl.tensor, live: tl.tensor, left: tl.tensor, ragged: tl.constexpr) -> tl.tensor:
    """[inputs, rows] from pointers the other way round. Only `left` more inputs exist."""
    if ragged:
        live = live & (tl.arange(0, at.shape[1])[None, :] < left)
    return tl.trans(tl.load(at, live, other=0.0))


@triton.jit
def _sums(
    source: tl.tensor,
    live: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    weight_row: tl.tensor,
    inputs: tl.constexpr,
    padded_inputs: tl.constexpr,
    source_stride: tl.constexpr,
    source_pieces: tl.constexpr,
    splits: tl.constexpr,
    tile_inputs: tl.constexpr,
) -> tl.tensor:
    """Over this program's split of the inputs."""
    nibbles: tl.constexpr = weights.dtype.element_ty == tl.uint8
    per_element: tl.constexpr = 2 if nibbles else 1
    share: tl.constexpr = (padded_inputs // tile_inputs + splits - 1) // splits * tile_inputs
    ragged: tl.constexpr = inputs < share * splits
    lane = tl.arange(0, tile_inputs // per_element)[None, :]
    source += lane
    weights += weight_row.to(tl.int64)[:, None] * (padded_inputs // per_element) + lane
    sums = tl.zeros((weight_row.shape[0], source.shape[0]), tl.float32)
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
                first, second = nibbles_of(tile, 8)
                later = _inputs(source + at + 2 * GROUP, live, inputs - at - 2 * GROUP, ragged)
                sums = product(scaled(first, tl.load(pairs)), x, sums)
                sums = product(scaled(second, tl.load(pairs + 1)), later, sums)
            else:
                sums = product(scaled(tile, tl.load(pairs)), x, sums)
        elif source_pieces == 3:
            middle = _inputs(source + source_stride + at, live, inputs - at, ragged)
            low = _inputs(source + 2 * source_stride + at, live, inputs - at, ragged)
            sums += precise_product(tile, x, middle, low)
        else:
            sums = product(tile, x, sums)
    return sums


@triton.jit
def matmul(
    indices: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    choices: tl.tensor,
    runs: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    staged: tl.tensor,
    input_scales: tl.tensor,
    scale: tl.tensor,
    outputs: tl.tensor,
    out_stride: tl.tensor,
    part_stride: tl.tensor,
    inputs: tl.constexpr,
    padded_inputs: tl.constexpr,
    blocks: tl.constexpr,
    weight_stride: tl.constexpr,
    scale_stride: tl.constexpr,
    source_stride: tl.constexpr,
    source_pieces: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    add: tl.constexpr,
    staged_stride: tl.constexpr,
    staged_pieces: tl.constexpr,
    splits: tl.constexpr,
    experts: tl.constexpr,
    active: tl.constexpr,
    source_by_choice: tl.constexpr,
    tile_experts: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """`out` is [rows, parts, outputs]. A part is a split of the inputs, or a row's choice.

    If `chosen` is given, it lists the weights' rows. `choices` and `runs` are `sort_choices`'s.
    """
    rows = tl.load(indices + ROWS)
    if choices is None:
        if tl.program_id(0) * tile_rows >= rows:
            return
        # The compiler then drops the loop, whose invariants would take registers.
        first, count, step = 0, 1, 1
    else:
        tiles = tiles_of_experts(runs, experts, tile_rows, tile_experts)
        first, count, step = tl.program_id(0), tl.sum(tiles, 0), tl.num_programs(0)
    output = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)
    for tile in range(first, count, step):
        # Repeating the last row spares the loop a mask.
        weight_row = tl.minimum(output, outputs - 1)
        if chosen is not None:
            weight_row = tl.load(chosen + weight_row)
        if choices is None:
            unit = (tl.program_id(0) * tile_rows + tl.arange(0, tile_rows))[:, None]
            row, part, live = unit, tl.program_id(2), unit < rows
        else:
            expert, choice, used = choices_of_tile(choices, runs, tiles, tile, tile_rows)
            unit, live, weight_row = choice[:, None], used[:, None], weight_row + expert * outputs
            row, part = unit // active, unit % active
        read = (unit if source_by_choice else row).to(tl.int64) * (source_pieces * source_stride)
        if blocks is None:
            sums = _sums(
                source + read,
                live,
                weights,
                scales,
                weight_row,
                inputs,
                padded_inputs,
                source_stride,
                source_pieces,
                splits,
                tile_inputs,
            )
        else:
            codes = weights + weight_row.to(tl.int64)[:, None] * weight_stride
            words = scales + weight_row.to(tl.int64)[:, None] * scale_stride
            sums = block_sums(
                source + read,
                live,
                codes,
                words,
                blocks,
                inputs,
                padded_inputs,
                source_stride,
                source_pieces,
                splits,
                tile_inputs,
                stages,
            )

        values, column, width = tl.trans(sums), output[None, :], outputs
        if bias is not None:
            values += tl.load(bias + weight_row)[None, :]
        if gated:
            gates, ups = tl.split(tl.reshape(values, (tile_rows, tile_outputs // 2, 2)))
            values, width = gate(gates, ups, activation) * scale, outputs // 2
            column = tl.program_id(1) * (tile_outputs // 2) + tl.arange(0, tile_outputs // 2)
            column = column[None, :]
        else:
            values = activate(values, activation) * scale
        mask = live & (column < width)
        to = out + row.to(tl.int64) * out_stride + part * part_stride + column
        if add:
            values += tl.load(to, mask, other=0.0)
            tl.debug_barrier()
        tl.store(to, values, mask)
        if staged is not None:
            stage(values, unit, column, mask, staged, input_scales, staged_stride, staged_pieces)
