"""Convolve and Scan. A program holds a part of the state in registers, and steps it along a walk.

Every step runs the same instructions, whether its inputs come from a row or a record, and its
state from the last step, a fork or a snapshot. So no order of walking can change a bit.
"""

import triton
import triton.language as tl

from headlong.backends import executor
from headlong.backends.triton.kernels.arithmetic import activate, softplus
from headlong.backends.triton.kernels.indices import FORKS, WALKS

NONE = tl.constexpr(executor.NONE)
ZEROS = tl.constexpr(executor.ZEROS)
FORK = tl.constexpr(executor.FORK)
_STEP = tl.constexpr(4)


@triton.jit
def _steps_of(indices: tl.tensor, walk: tl.tensor) -> tl.tensor:
    """Where the walk's steps start and end in `indices`."""
    starts = indices + tl.load(indices + WALKS + 1) + walk
    return tl.load(starts), tl.load(starts + 1)


@triton.jit
def _step(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int64), tl.load(at + 1).to(tl.int64), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def _own_forks(indices: tl.tensor, forks: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return forks + (tl.program_id(1) * tl.load(indices + FORKS)).to(tl.int64) * size


@triton.jit
def _state_at(
    place: tl.tensor, snapshots: tl.tensor, forks: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    number = tl.where(place >= 0, place, FORK - place).to(tl.int64)
    return tl.where(place >= 0, snapshots + number * size, forks + number * size)


@triton.jit
def convolve(
    indices: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    snapshots: tl.tensor,
    records: tl.tensor,
    forks: tl.tensor,
    stride: tl.constexpr,
    out_stride: tl.constexpr,
    state_stride: tl.constexpr,
    record_stride: tl.constexpr,
    width: tl.constexpr,
    taps: tl.constexpr,
    activation: tl.constexpr,
    tile_taps: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The state is the last inputs, [taps - 1, columns], oldest first."""
    tap, column = tl.arange(0, tile_taps)[:, None], tl.program_id(0) * block + tl.arange(0, block)
    inside, cell = column < width, tap * width + column[None, :]
    kept = (tap < taps - 1) & inside[None, :]
    factors = tl.load(weights + cell, (tap < taps) & inside[None, :], other=0.0)
    later = tl.broadcast_to(tl.minimum(tap + 1, taps - 1), (tile_taps, block))
    own_forks = _own_forks(indices, forks, state_stride)
    state = tl.zeros((tile_taps, block), tl.float32)
    for walk in range(tl.program_id(1), tl.load(indices + WALKS), tl.num_programs(1)):
        first, end = _steps_of(indices, walk)
        for at in range(first, end, _STEP):
            row, record, load, save = _step(indices + at)
            if load == ZEROS:
                state = tl.zeros((tile_taps, block), tl.float32)
            elif load != NONE:
                stored = _state_at(load, snapshots, own_forks, state_stride)
                state = tl.load(stored + cell, kept, other=0.0)
            recorded = records + record * record_stride
            given = tl.where(row >= 0, source + row * stride, recorded)
            x = tl.load(given + column, inside, other=0.0)
            window = tl.where(kept, state, tl.where(tap == taps - 1, x[None, :], 0.0))
            result, state = tl.sum(window * factors, 0), tl.gather(window, later, 0)
            if bias is not None:
                result += tl.load(bias + column, inside, other=0.0)
            tl.debug_barrier()
            if row >= 0:
                tl.store(out + row * out_stride + column, activate(result, activation), inside)
                if record >= 0:
                    tl.store(recorded + column, x, inside)
            if save != NONE:
                tl.store(_state_at(save, snapshots, own_forks, state_stride) + cell, state, kept)
                tl.debug_barrier()


@triton.jit
def scan(
    indices: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    time_steps: tl.tensor,
    betas: tl.tensor,
    rates: tl.tensor,
    time_step_bias: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    snapshots: tl.tensor,
    records: tl.tensor,
    forks: tl.tensor,
    queries_stride: tl.constexpr,
    keys_stride: tl.constexpr,
    values_stride: tl.constexpr,
    time_steps_stride: tl.constexpr,
    betas_stride: tl.constexpr,
    out_stride: tl.constexpr,
    state_stride: tl.constexpr,
    record_stride: tl.constexpr,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    tiled: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    tile_values: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The state is [heads, value size, key size]. A program takes a few of one head's values.

    A record is a row's keys, values, time steps and betas.
    """
    tiles: tl.constexpr = (value_size + tile_values - 1) // tile_values
    group: tl.constexpr = heads // key_heads
    values_at: tl.constexpr = key_heads * key_size
    time_steps_at: tl.constexpr = values_at + heads * value_size
    head, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    key_head = head % key_heads if tiled else head // group
    # Of the programs that read the same input, the first records it.
    first_of_group = head < key_heads if tiled else head % group == 0
    lane, value_lane = tl.arange(0, block), tile * tile_values + tl.arange(0, tile_values)
    in_key, in_value = lane < key_size, value_lane < value_size
    key_column, value_column = key_head * key_size + lane, head * value_size + value_lane
    cell = value_column[:, None] * key_size + lane[None, :]
    inside = in_value[:, None] & in_key[None, :]
    rate, bias = tl.load(rates + head), tl.load(time_step_bias + head)
    own_forks = _own_forks(indices, forks, state_stride)
    state = tl.zeros((tile_values, block), tl.float32)
    for walk in range(tl.program_id(1), tl.load(indices + WALKS), tl.num_programs(1)):
        first, end = _steps_of(indices, walk)
        for at in range(first, end, _STEP):
            row, record, load, save = _step(indices + at)
            if load == ZEROS:
                state = tl.zeros((tile_values, block), tl.float32)
            elif load != NONE:
                stored = _state_at(load, snapshots, own_forks, state_stride)
                state = tl.load(stored + cell, inside, other=0.0)
            new, recorded = row >= 0, records + record * record_stride
            given = tl.where(new, keys + row * keys_stride, recorded)
            key = tl.load(given + key_column, in_key, other=0.0)
            given = tl.where(new, values + row * values_stride, recorded + values_at)
            value = tl.load(given + value_column, in_value, other=0.0)
            given = tl.where(new, time_steps + row * time_steps_stride, recorded + time_steps_at)
            time_step = tl.load(given + head)
            # A replay has no use for its result, so any row's query will do.
            given = queries + tl.maximum(row, 0) * queries_stride
            query = tl.load(given + key_column, in_key, other=0.0)

            dt = softplus(time_step + bias)
            state *= tl.exp(dt * rate)
            if betas is not None:
                given = tl.where(new, betas + row * betas_stride, recorded + time_steps_at + heads)
                beta = tl.load(given + head)
                update = activate(beta, "sigmoid") * (value - tl.sum(state * key[None, :], 1))
            else:
                update = dt * value
            state = tl.where(inside, state + update[:, None] * key[None, :], 0.0)
            result = tl.sum(state * query[None, :], 1)
            if skip is not None:
                result += tl.load(skip + head) * value

            tl.debug_barrier()
            if new:
                tl.store(out + row * out_stride + value_column, result, in_value)
            if new & (record >= 0):
                tl.store(recorded + values_at + value_column, value, in_value)
                if tile == 0:
                    tl.store(recorded + time_steps_at + head, time_step)
                    if betas is not None:
                        tl.store(recorded + time_steps_at + heads + head, beta)
                    if first_of_group:
                        tl.store(recorded + key_column, key, in_key)
            if save != NONE:
                tl.store(_state_at(save, snapshots, own_forks, state_stride) + cell, state, inside)
                tl.debug_barrier()
