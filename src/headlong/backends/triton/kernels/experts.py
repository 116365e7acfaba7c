"""Chooses each row's experts, and sorts those choices by expert.

A row's choices are numbered from `row * active`, best first.
"""

import triton
import triton.language as tl

from headlong.backends.triton.kernels.indices import ROWS
from headlong.backends.triton.kernels.ranking import NO_RANK, logit_of, ranks_of


@triton.jit
def route(
    indices: tl.tensor,
    logits: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    stride: tl.constexpr,
    out_stride: tl.constexpr,
    experts: tl.constexpr,
    active: tl.constexpr,
    renormalise: tl.constexpr,
    tile_rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    rows = tl.load(indices + ROWS)
    if tl.program_id(0) * tile_rows >= rows:
        return
    row = (tl.program_id(0) * tile_rows + tl.arange(0, tile_rows))[:, None]
    expert = tl.arange(0, block)[None, :]
    exists = (row < rows) & (expert < experts)
    values = tl.load(logits + row * stride + expert, exists, other=0.0)
    # No two ranks are equal, so even a row of NaN chooses `active` different experts.
    ranks = ranks_of(values, expert, exists)
    weights = tl.where(exists, tl.exp(values - logit_of(tl.max(ranks, 1))[:, None]), 0.0)
    place = tl.full((tile_rows, block), -1, tl.int32)
    for number in range(active):
        best = exists & (ranks == tl.max(ranks, 1)[:, None])
        place, ranks = tl.where(best, number, place), tl.where(best, NO_RANK, ranks)
    chosen = place >= 0
    weights /= tl.sum(tl.where(chosen, weights, 0.0) if renormalise else weights, 1)[:, None]
    if scales is not None:
        weights *= tl.load(scales + expert, expert < experts, other=0.0)
    tl.store(out + row * out_stride + place, expert.to(tl.float32), chosen)
    tl.store(out + row * out_stride + active + place, weights, chosen)


@triton.jit
def _chosen(
    routes: tl.tensor,
    choice: tl.tensor,
    count: tl.tensor,
    stride: tl.constexpr,
    active: tl.constexpr,
) -> tl.tensor:
    at = routes + choice // active * stride + choice % active
    return tl.load(at, choice < count, other=2.0**30).to(tl.int32)


@triton.jit
def sort_choices(
    indices: tl.tensor,
    routes: tl.tensor,
    choices: tl.tensor,
    runs: tl.tensor,
    stride: tl.constexpr,
    active: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One program for each expert. `runs` gets where its choices start, and their count."""
    expert, count = tl.program_id(0), tl.load(indices + ROWS) * active
    start = 0
    for first in range(0, count, block):
        chosen = _chosen(routes, first + tl.arange(0, block), count, stride, active)
        start += tl.sum((chosen < expert).to(tl.int32), 0)
    end = start
    for first in range(0, count, block):
        choice = first + tl.arange(0, block)
        own = _chosen(routes, choice, count, stride, active) == expert
        tl.store(choices + end + tl.cumsum(own.to(tl.int32), 0) - 1, choice, own)
        end += tl.sum(own.to(tl.int32), 0)
    tl.store(runs + 2 * expert, start)
    tl.store(runs + 2 * expert + 1, end - start)


@triton.jit
def tiles_of_experts(
    runs: tl.tensor, experts: tl.constexpr, tile_rows: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    """How many tiles each expert's choices fill."""
    expert = tl.arange(0, block)
    return (tl.load(runs + 2 * expert + 1, expert < experts, other=0) + tile_rows - 1) // tile_rows


@triton.jit
def choices_of_tile(
    choices: tl.tensor, runs: tl.tensor, tiles: tl.tensor, tile: tl.tensor, tile_rows: tl.constexpr
) -> tl.tensor:
    """The tile's expert, the choice in each of its rows, and whether that row is in use."""
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    number = (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * tile_rows + tl.arange(0, tile_rows)
    live = number < tl.load(runs + 2 * expert + 1)
    return expert, tl.load(choices + tl.load(runs + 2 * expert) + number, live, other=0), live
