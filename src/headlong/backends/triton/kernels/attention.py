"""Attention whose result for a row depends only on the keys that it sees, and their order.

A row's keys are numbered as plain decoding would number them, and cut into splits of a fixed size.
So each key has the same lane of the same tile in a prefill, a chain and a tree. A tile that hides
all its keys from a row leaves that row's sums as they are.

A work item is one split for a band of neighbouring rows, which read each key once for all. In the
splits where a tree's row sees entries beyond its prefix, that row has an item of its own.
"""

import triton
import triton.language as tl

from headlong.backends.triton.kernels.arithmetic import (
    INFINITY,
    narrow,
    pieces_of,
    precise_product,
    product,
    stage,
    tanh,
    upper_half,
)
from headlong.backends.triton.kernels.indices import (
    EXTRAS,
    LONGEST,
    MASK,
    MASK_FIELDS,
    OUTPUT,
    PARTIALS,
    POSITION,
    PREFIX,
    ROWS,
    TABLE,
    VISIBLE,
    WORK,
    field_of,
)

SPLIT_KEYS = tl.constexpr(256)
# Splits are merged in blocks of this many, counted from the first.
MERGED_SPLITS = tl.constexpr(8)
# A work item: its first row, its count of rows, its split, and whether it is one row's own.
_ITEM = tl.constexpr(4)
_FAR = tl.constexpr(2**30)


@triton.jit
def _attended(
    indices: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    mask: tl.constexpr,
    window: tl.constexpr,
    radius: tl.constexpr,
) -> tl.tensor:
    """The first key that each row attends to, and the one after its last."""
    end = field_of(indices, row, mask + VISIBLE, live)
    begin = tl.zeros_like(end)
    if radius is not None:
        position = field_of(indices, row, POSITION, live)
        end = tl.minimum(end, position + radius + 1)
        begin = tl.maximum(tl.minimum(position - radius, end - 1), 0)
    elif window is not None:
        begin = tl.maximum(end - window, 0)
    return begin, end


@triton.jit
def _slots(
    table: tl.tensor,
    extras: tl.tensor,
    places: tl.tensor,
    key: tl.tensor,
    prefix: tl.tensor,
    end: tl.tensor,
) -> tl.tensor:
    at = tl.where(key < prefix, table + key, extras + (key - prefix))
    slots = tl.load(at, key < end, other=0)
    if places is not None:
        slots = tl.load(places + slots)
    return slots.to(tl.int64)


@triton.jit
def _bias(bias: tl.tensor, head: tl.tensor, distance: tl.tensor, reach: tl.constexpr) -> tl.tensor:
    return bias + head * (2 * reach + 1) + reach + tl.minimum(tl.maximum(distance, -reach), reach)


@triton.jit
def _capped(scores: tl.tensor, softcap: tl.constexpr) -> tl.tensor:
    if softcap is not None:
        scores = tanh(scores / softcap) * softcap
    return scores


@triton.jit
def _multiply(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """In the precision of `right`, which comes from the cache. Bytes are exact in bfloat16."""
    if right.dtype == tl.int8:
        whole = upper_half(right.to(tl.float32).to(tl.int32, bitcast=True))
        sums = product(narrow(left), whole, sums)
    elif right.dtype == tl.bfloat16:
        sums = product(narrow(left), right, sums)
    else:
        high, middle, low = pieces_of(right)
        sums += precise_product(left, high, middle, low)
    return sums


@triton.jit
def attend(
    indices: tl.tensor,
    tables: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    places: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    scale: tl.tensor,
    stride: tl.constexpr,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    cache_stride: tl.constexpr,
    cross: tl.constexpr,
    window: tl.constexpr,
    radius: tl.constexpr,
    reach: tl.constexpr,
    softcap: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
    block: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    """For each split and query: the highest score, the sum of the weights, and the mixed values.

    Queries that would not fit in registers are read again for each tile, a `chunk` at a time.
    """
    group: tl.constexpr = heads // key_heads
    mask: tl.constexpr = MASK + cross * MASK_FIELDS
    work = indices + tl.load(indices + WORK + 2 * cross + 1)
    query, lane = tl.arange(0, tile_queries), tl.arange(0, block)[None, :]
    head = tl.program_id(1) * group + query % group
    for item in range(tl.program_id(0), tl.load(indices + WORK + 2 * cross), tl.num_programs(0)):
        first_row, split = tl.load(work + item * _ITEM), tl.load(work + item * _ITEM + 2)
        own = tl.load(work + item * _ITEM + 3) != 0
        row, live = first_row + query // group, query // group < tl.load(work + item * _ITEM + 1)
        prefix = field_of(indices, row, mask + PREFIX, live)
        has_extras = field_of(indices, row, mask + VISIBLE, live) > prefix
        begin, end = _attended(indices, row, live, mask, window, radius)
        begin = tl.maximum(begin, split * SPLIT_KEYS)
        end = tl.minimum(end, (split + 1) * SPLIT_KEYS)
        live &= (begin < end) & ((has_extras & (prefix < (split + 1) * SPLIT_KEYS)) == own)
        end = tl.where(live, end, 0)
        first_key, last = tl.min(tl.where(live, begin, _FAR), 0), tl.max(end, 0)

        table = tables + field_of(indices, first_row, mask + TABLE, item >= 0)
        extras = indices + field_of(indices, first_row, mask + EXTRAS, own)
        shared = tl.where(own, field_of(indices, first_row, mask + PREFIX, own), last)
        position = field_of(indices, row, POSITION, live)
        asked = live[:, None] & (lane < size)
        at = queries + (row.to(tl.int64) * stride + head * size)[:, None]
        if chunk == block:
            q = tl.load(at + lane, asked, other=0.0)
        peak = tl.full((tile_queries,), -INFINITY, tl.float32)
        total = tl.zeros((tile_queries,), tl.float32)
        mixed = tl.zeros((tile_queries, block), tl.float32)
        for start in range(first_key // tile_keys * tile_keys, last, tile_keys):
            key = start + tl.arange(0, tile_keys)
            place = _slots(table, extras, places, key, shared, last) * key_heads + tl.program_id(1)
            entry = cache + place[:, None] * (2 * cache_stride)
            stored = (key < last)[:, None] & (lane < cache_stride)
            scores = tl.zeros((tile_queries, tile_keys), tl.float32)
            if chunk == block:
                scores = _multiply(q, tl.trans(tl.load(entry + lane, stored, other=0)), scores)
            else:
                for first_lane in range(0, cache_stride, chunk):
                    some = first_lane + tl.arange(0, chunk)[None, :]
                    part = tl.load(at + some, live[:, None] & (some < size), other=0.0)
                    keys = tl.load(entry + some, (key < last)[:, None] & (some < cache_stride), 0)
                    scores = _multiply(part, tl.trans(keys), scores)
            values = tl.load(entry + cache_stride + lane, stored, other=0)
            if cache_scales is not None:
                scores *= tl.load(cache_scales + 2 * place, key < last, other=0.0)[None, :]
            scores = _capped(scores * scale, softcap)
            seen = (begin[:, None] <= key[None, :]) & (key[None, :] < end[:, None])
            if bias is not None:
                distance = key[None, :] - position[:, None]
                scores += tl.load(_bias(bias, head[:, None], distance, reach), seen, other=0.0)
            scores = tl.where(seen, scores, -INFINITY)
            higher = tl.maximum(peak, tl.max(scores, 1))
            shift = tl.where(higher == -INFINITY, 0.0, higher)
            kept, weights = tl.exp(peak - shift), tl.exp(scores - shift[:, None])
            peak, total = higher, total * kept + tl.sum(weights, 1)
            if cache_scales is not None:
                weights *= tl.load(cache_scales + 2 * place + 1, key < last, other=0.0)[None, :]
            mixed = _multiply(weights, values, mixed * kept[:, None])
        partial = (field_of(indices, row, mask + PARTIALS, live) + split).to(tl.int64)
        partial = partial * heads + head
        tl.store(partials + partial[:, None] * cache_stride + lane, mixed, asked)
        tl.store(statistics + 2 * partial, peak, live)
        tl.store(statistics + 2 * partial + 1, total, live)


@triton.jit
def merge_splits(
    indices: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    staged: tl.tensor,
    input_scales: tl.tensor,
    stride: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,
    cache_stride: tl.constexpr,
    cross: tl.constexpr,
    window: tl.constexpr,
    radius: tl.constexpr,
    staged_stride: tl.constexpr,
    staged_pieces: tl.constexpr,
    tile_heads: tl.constexpr,
    block: tl.constexpr,
) -> None:
    mask: tl.constexpr = MASK + cross * MASK_FIELDS
    rows = tl.load(indices + ROWS)
    if tl.program_id(0) * tile_heads >= rows * heads:
        return
    unit = (tl.program_id(0) * tile_heads + tl.arange(0, tile_heads))[:, None]
    row, head, lane = unit // heads, unit % heads, tl.arange(0, block)[None, :]
    live = row < rows
    begin, end = _attended(indices, row, live, mask, window, radius)
    begin, end = begin // SPLIT_KEYS, (end + SPLIT_KEYS - 1) // SPLIT_KEYS
    base = field_of(indices, row, mask + PARTIALS, live)
    if sinks is None:
        peak = tl.full((tile_heads, 1), -INFINITY, tl.float32)
        total = tl.zeros((tile_heads, 1), tl.float32)
    else:
        peak, total = tl.load(sinks + head), tl.full((tile_heads, 1), 1.0, tl.float32)
    mixed = tl.zeros((tile_heads, block), tl.float32)
    first = tl.min(tl.where(live, begin, _FAR)) // MERGED_SPLITS * MERGED_SPLITS
    for start in range(first, tl.max(end), MERGED_SPLITS):
        split = start + tl.arange(0, MERGED_SPLITS)[None, :]
        partial, exists = (
            (base + split).to(tl.int64) * heads + head,
            (begin <= split) & (split < end),
        )
        peaks = tl.load(statistics + 2 * partial, exists, other=-INFINITY)
        totals = tl.load(statistics + 2 * partial + 1, exists, other=0.0)
        at = partials + partial[:, :, None] * cache_stride + lane[:, None, :]
        parts = tl.load(at, exists[:, :, None] & (lane < size)[:, None, :], other=0.0)
        higher = tl.maximum(peak, tl.max(peaks, 1)[:, None])
        shift = tl.where(higher == -INFINITY, 0.0, higher)
        kept, weights = tl.exp(peak - shift), tl.exp(peaks - shift)
        peak, total = higher, total * kept + tl.sum(totals * weights, 1)[:, None]
        mixed = mixed * kept + tl.sum(parts * weights[:, :, None], 1)
    mixed /= total
    column, written = head * size + lane, live & (lane < size)
    tl.store(out + row.to(tl.int64) * stride + column, mixed, written)
    tl.store(log_totals + unit, peak + tl.log(total), live)
    if staged is not None:
        stage(mixed, row, column, written, staged, input_scales, staged_stride, staged_pieces)


@triton.jit
def mean_weights(
    indices: tl.tensor,
    tables: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    places: tl.tensor,
    bias: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    stride: tl.constexpr,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    cache_stride: tl.constexpr,
    cross: tl.constexpr,
    window: tl.constexpr,
    radius: tl.constexpr,
    reach: tl.constexpr,
    softcap: tl.constexpr,
    tile_keys: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The heads' mean weight on each key of each output row, in the order that the row sees."""
    mask: tl.constexpr = MASK + cross * MASK_FIELDS
    row = tl.program_id(0)
    live = row < tl.load(indices + ROWS)
    output = tl.where(live, field_of(indices, row, OUTPUT, live), -1)
    if output < 0:
        return
    width, lane = tl.load(indices + LONGEST + cross), tl.arange(0, block)[None, :]
    begin, end = _attended(indices, row, live, mask, window, radius)
    table = tables + field_of(indices, row, mask + TABLE, live)
    extras = indices + field_of(indices, row, mask + EXTRAS, live)
    prefix = field_of(indices, row, mask + PREFIX, live)
    for start in range(tl.program_id(1) * tile_keys, width, tl.num_programs(1) * tile_keys):
        key = start + tl.arange(0, tile_keys)
        seen, slot = (begin <= key) & (key < end), _slots(table, extras, places, key, prefix, end)
        sums = tl.zeros((tile_keys,), tl.float32)
        for head in range(heads):
            q = tl.load(queries + row.to(tl.int64) * stride + head * size + lane, lane < size, 0.0)
            if cache.dtype.element_ty != tl.float32:
                q = narrow(q).to(tl.float32)
            place = slot * key_heads + head // (heads // key_heads)
            entry = cache + place[:, None] * (2 * cache_stride)
            keys = tl.load(entry + lane, seen[:, None] & (lane < size), other=0)
            scores = tl.sum(q * keys.to(tl.float32), 1)
            if cache_scales is not None:
                scores *= tl.load(cache_scales + 2 * place, seen, other=0.0)
            scores = _capped(scores * scale, softcap)
            if bias is not None:
                distance = key - field_of(indices, row, POSITION, live)
                scores += tl.load(_bias(bias, head, distance, reach))
            sums += tl.exp(scores - tl.load(log_totals + row * heads + head))
        to = out + output.to(tl.int64) * width + key
        tl.store(to, tl.where(seen, sums / heads, 0.0), key < width)
