"""What happens to each row by itself. A program takes whole rows, as many as their width allows."""

import triton
import triton.language as tl

from headlong.backends.triton.kernels.arithmetic import activate, gate, narrow, stage
from headlong.backends.triton.kernels.blocks import block_weights
from headlong.backends.triton.kernels.indices import POSITION, ROWS, SLOT, field_of

# Anything larger would round to infinity in bfloat16.
_LARGEST = tl.constexpr(3.38e38)
_NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def move_rows(
    indices: tl.tensor,
    source: tl.tensor,
    words: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    blocks: tl.constexpr,
    padded_width: tl.constexpr,
    word_stride: tl.constexpr,
    source_stride: tl.constexpr,
    out_stride: tl.constexpr,
    width: tl.constexpr,
    source_field: tl.constexpr,
    out_field: tl.constexpr,
    add: tl.constexpr,
    tile_rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A field of a row's record may say which row is read, and one which is written.

    Where those are -1, zeros are read and nothing is written. The source may be a table in
    `blocks`.
    """
    rows = tl.load(indices + ROWS)
    if tl.program_id(0) * tile_rows >= rows:
        return
    row = (tl.program_id(0) * tile_rows + tl.arange(0, tile_rows))[:, None]
    column = (tl.program_id(1) * block + tl.arange(0, block))[None, :]
    read, written = row, row
    if source_field is not None:
        read = field_of(indices, row, source_field, row < rows)
    if out_field is not None:
        written = field_of(indices, row, out_field, row < rows)
    mask = (row < rows) & (written >= 0) & (column < width)
    found, read = mask & (read >= 0), tl.maximum(read, 0).to(tl.int64)
    source += read * source_stride
    if blocks is None:
        values = tl.load(source + column, found, other=0.0).to(tl.float32) * scale
    else:
        words += read * word_stride
        values = block_weights(source, words, tl.minimum(column, width - 1), blocks, padded_width)
        values = tl.where(found, values, 0.0) * scale
    out += written.to(tl.int64) * out_stride + column
    if add:
        mask = found
        values += tl.load(out, mask, other=0.0)
        tl.debug_barrier()
    tl.store(out, values, mask)


@triton.jit
def multiply_rows(
    indices: tl.tensor,
    source: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    staged: tl.tensor,
    input_scales: tl.tensor,
    scale: tl.tensor,
    slope: tl.tensor,
    source_stride: tl.constexpr,
    gate_stride: tl.constexpr,
    out_stride: tl.constexpr,
    width: tl.constexpr,
    one_gate: tl.constexpr,
    activation: tl.constexpr,
    period: tl.constexpr,
    add: tl.constexpr,
    staged_stride: tl.constexpr,
    staged_pieces: tl.constexpr,
    tile_rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Multiply; or with a `period`, ScaleByPosition."""
    rows = tl.load(indices + ROWS)
    if tl.program_id(0) * tile_rows >= rows:
        return
    row = (tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * block + tl.arange(0, block))[None, :]
    mask = (row < rows) & (column < width)
    values = tl.load(source + row * source_stride + column, mask, other=0.0)
    if gates is not None:
        gates += row * gate_stride + (0 * column if one_gate else column)
        values *= activate(tl.load(gates, mask, other=0.0), activation)
    if period is not None:
        periods = field_of(indices, row, POSITION, row < rows) // period
        values *= 1 + slope * tl.log(1 + periods.to(tl.float32))
    values *= scale
    out += row * out_stride + column
    if add:
        values += tl.load(out, mask, other=0.0)
    tl.debug_barrier()
    tl.store(out, values, mask)
    if staged is not None:
        stage(values, row, column, mask, staged, input_scales, staged_stride, staged_pieces)


@triton.jit
def convolve_block(
    indices: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    corrections: tl.tensor,
    out: tl.tensor,
    stride: tl.constexpr,
    correction_stride: tl.constexpr,
    width: tl.constexpr,
    taps: tl.constexpr,
    groups: tl.constexpr,
    block_rows: tl.constexpr,
    add: tl.constexpr,
    tile_rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    rows = tl.load(indices + ROWS)
    if tl.program_id(0) * tile_rows >= rows:
        return
    row = (tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * block + tl.arange(0, block))[None, :]
    mask = (row < rows) & (column < width)
    out += row * stride + column
    sums = tl.load(out, mask, other=0.0) if add else tl.zeros((tile_rows, block), tl.float32)
    corrections += row * correction_stride + column // (width // groups)
    for tap in tl.static_range(taps):
        within = mask & (row % block_rows >= tap)
        factors = tl.load(weights + tap * width + column, column < width, other=0.0)
        factors += tl.load(corrections + tap * groups, within, other=0.0)
        sums += factors * tl.load(source + (row - tap) * stride + column, within, other=0.0)
    tl.debug_barrier()
    tl.store(out, sums, mask)


@triton.jit
def rope_table(
    indices: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    stride: tl.constexpr,
    count: tl.constexpr,
    tile_rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    rows = tl.load(indices + ROWS)
    row = (tl.program_id(0) * tile_rows + tl.arange(0, tile_rows))[:, None]
    column = tl.arange(0, block)[None, :]
    position = field_of(indices, row, POSITION, row < rows).to(tl.float32)
    angles = position * tl.load(frequencies + column, column < count, other=0.0)
    mask = (row < rows) & (column < count)
    tl.store(out + row * stride + column, tl.cos(angles) * scale, mask)
    tl.store(out + row * stride + count + column, tl.sin(angles) * scale, mask)


@triton.jit
def _normalised(
    values: tl.tensor,
    column: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    inside = column < width
    values = tl.where(inside, values, 0.0)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + epsilon)
    values *= tl.load(weight + column, inside, other=0.0)
    if bias is not None:
        values += tl.load(bias + column, inside, other=0.0)
    return values


@triton.jit
def _total(
    source: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    live: tl.tensor,
    stride: tl.constexpr,
    splits: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((source.shape[0], column.shape[1]), tl.float32)
    for split in tl.static_range(splits):
        part = tl.load(source + split * stride + column, live & inside, other=0.0)
        if factors is not None:
            part *= tl.load(factors + split, live, other=0.0)
        total += part
    if bias is not None:
        total += tl.load(bias + column, inside, other=0.0)
    return total


@triton.jit
def finish_rows(
    indices: tl.tensor,
    source: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    out: tl.tensor,
    staged_weight: tl.tensor,
    staged_bias: tl.tensor,
    staged: tl.tensor,
    input_scales: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    staged_epsilon: tl.tensor,
    source_stride: tl.constexpr,
    factor_stride: tl.constexpr,
    out_stride: tl.constexpr,
    width: tl.constexpr,
    groups: tl.constexpr,
    splits: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    interleaved: tl.constexpr,
    add: tl.constexpr,
    staged_stride: tl.constexpr,
    staged_pieces: tl.constexpr,
    tile_rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """All that lies between two products, of which every part is optional.

    It sums the splits of the first, or its experts' results times their `factors`. It applies a
    bias and an activation or else a norm, and writes or adds that to `out`. Then it normalises the
    result for the second product, and stages each group as a row.
    """
    rows = tl.load(indices + ROWS)
    if tl.program_id(0) * tile_rows >= rows * groups:
        return
    unit = (tl.program_id(0) * tile_rows + tl.arange(0, tile_rows))[:, None]
    row, offset = unit // groups, unit % groups * width
    column = (tl.program_id(1) * block + tl.arange(0, block))[None, :]
    live, inside = row < rows, column < width
    source += row.to(tl.int64) * (splits * source_stride) + offset
    if factors is not None:
        factors += row * factor_stride
    if gated:
        first, second = (2 * column, 2 * column + 1) if interleaved else (column, width + column)
        gates = _total(source, factors, bias, first, inside, live, source_stride, splits)
        ups = _total(source, factors, bias, second, inside, live, source_stride, splits)
        values = gate(gates, ups, activation) * scale
    else:
        values = _total(source, factors, bias, column, inside, live, source_stride, splits)
        values = activate(values, activation) * scale
    if norm_weight is not None:
        values = _normalised(values, column, norm_weight, norm_bias, epsilon, width)
    if out is not None:
        out += row.to(tl.int64) * out_stride + offset + column
        if add:
            values += tl.load(out, live & inside, other=0.0)
        tl.debug_barrier()
        tl.store(out, values, live & inside)
    if staged_weight is not None:
        values = _normalised(values, column, staged_weight, staged_bias, staged_epsilon, width)
    if staged is not None:
        stage(
            values, unit, column, live & inside, staged, input_scales, staged_stride, staged_pieces
        )


@triton.jit
def _store_cached(to: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if to.dtype.element_ty == tl.bfloat16:
        values = narrow(values)
    elif to.dtype.element_ty == tl.int8:
        values = values.to(tl.int8)
    tl.store(to, values, mask)


@triton.jit
def _quantized(x: tl.tensor, y: tl.tensor, scales: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The two halves of each head as whole numbers. A head that is not finite has such a scale."""
    sound = (tl.abs(x) < _LARGEST) & (tl.abs(y) < _LARGEST)
    x, y = tl.where(sound, x, 0.0), tl.where(sound, y, 0.0)
    scale = tl.maximum(tl.max(tl.maximum(tl.abs(x), tl.abs(y)), 1)[:, None], 1e-30) / 127
    is_sound = tl.min(sound.to(tl.int32), 1)[:, None] != 0
    bits = tl.where(is_sound, scale.to(tl.int32, bitcast=True), _NAN_BITS)
    tl.store(scales, bits.to(tl.float32, bitcast=True), mask)
    return tl.floor(x / scale + 0.5), tl.floor(y / scale + 0.5)


@triton.jit
def prepare_heads(
    indices: tl.tensor,
    buffer: tl.tensor,
    norm_weights: tl.tensor,
    angles: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    places: tl.tensor,
    epsilon: tl.tensor,
    stride: tl.constexpr,
    angle_stride: tl.constexpr,
    query_heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    head_stride: tl.constexpr,
    cache_stride: tl.constexpr,
    tile_heads: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Normalises and rotates a row's queries and keys, and caches its keys and values.

    Each of the three is optional. `norm_weights` are the queries' and then the keys'. Heads
    that are only rotated may be wider than `size`.
    """
    heads: tl.constexpr = query_heads + key_heads
    half: tl.constexpr = (size + 1) // 2
    rows = tl.load(indices + ROWS)
    if tl.program_id(0) * tile_heads >= rows * heads:
        return
    unit = (tl.program_id(0) * tile_heads + tl.arange(0, tile_heads))[:, None]
    row, head, lane = unit // heads, unit % heads, tl.arange(0, block)[None, :]
    in_x, in_y = (row < rows) & (lane < half), (row < rows) & (lane < size - half)
    is_key = head >= query_heads
    buffer += row.to(tl.int64) * stride + head * head_stride + lane
    x, y = tl.load(buffer, in_x, other=0.0), tl.load(buffer + half, in_y, other=0.0)
    if norm_weights is not None:
        weights = norm_weights + tl.where(is_key, size, 0) + lane
        factor = tl.rsqrt(tl.sum(x * x + y * y, 1)[:, None] / size + epsilon)
        x = x * factor * tl.load(weights, in_x, other=0.0)
        y = y * factor * tl.load(weights + half, in_y, other=0.0)
    if angles is not None:
        cos = tl.load(angles + row * angle_stride + lane, in_x, other=0.0)
        sin = tl.load(angles + row * angle_stride + half + lane, in_x, other=0.0)
        x, y = x * cos - y * sin, y * cos + x * sin
    if norm_weights is not None or angles is not None:
        tl.debug_barrier()
        tl.store(buffer, x, in_x)
        tl.store(buffer + half, y, in_y)
    if cache is not None:
        in_x, in_y = in_x & is_key, in_y & is_key
        value_x = tl.load(buffer + key_heads * size, in_x, other=0.0)
        value_y = tl.load(buffer + key_heads * size + half, in_y, other=0.0)
        # Rows that cannot see a value multiply it by zero, so it must be finite. Its key takes the
        # fault instead, which reaches only the rows that see it.
        sound = (tl.abs(value_x) < _LARGEST) & (tl.abs(value_y) < _LARGEST)
        x = tl.where(sound, x.to(tl.int32, bitcast=True), _NAN_BITS).to(tl.float32, bitcast=True)
        value_x, value_y = tl.where(sound, value_x, 0.0), tl.where(sound, value_y, 0.0)
        slot = field_of(indices, row, SLOT, row < rows)
        if places is not None:
            slot = tl.load(places + slot, row < rows, other=0)
        entry = slot.to(tl.int64) * key_heads + head - query_heads
        if cache_scales is not None:
            stored = (row < rows) & is_key
            x, y = _quantized(x, y, cache_scales + 2 * entry, stored)
            value_x, value_y = _quantized(value_x, value_y, cache_scales + 2 * entry + 1, stored)
        cache += entry * (2 * cache_stride) + lane
        _store_cached(cache, x, in_x)
        _store_cached(cache + half, y, in_y)
        _store_cached(cache + cache_stride, value_x, in_x)
        _store_cached(cache + cache_stride + half, value_y, in_y)
