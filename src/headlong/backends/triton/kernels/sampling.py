"""The logits processors' edits, and the sampler of `csrc/sampler.h` in float32.

It needs no sort. The token with the highest noisy score is drawn from all, and then tested against
the nucleus. If it lies outside, so does every token below it, and the draw is made again from those
above. The noise stays the same, so the last draw is the best of the nucleus.
"""

import triton
import triton.language as tl

from headlong.backends.triton.kernels.arithmetic import INFINITY
from headlong.backends.triton.kernels.indices import ROWS
from headlong.backends.triton.kernels.ranking import (
    CHUNK,
    HEAD_HEADER,
    NO_RANK,
    RANKED,
    VOCABULARY,
    logit_of,
    ranks_of,
    token_of,
    without,
)

# A row's record. TOP_K is -1 if the row is not sampled, and the last three are floats.
TOP_K = tl.constexpr(0)
_BANS_ALL = tl.constexpr(1)
# A count and a start. An edit is a token, a kind and a float, and they are sorted by token.
_EDITS = tl.constexpr(2)
_POSITION = tl.constexpr(4)
_SEED = tl.constexpr(5)
_RECIPROCAL_TEMPERATURE = tl.constexpr(7)
_TOP_P = tl.constexpr(8)
_LOG_MIN_P = tl.constexpr(9)
SAMPLING_RECORD = tl.constexpr(10)
# As LogitEdit::Kind numbers them. The fourth sets the logit.
_ADD = tl.constexpr(0)
_PENALISE = tl.constexpr(1)
_SUBTRACT = tl.constexpr(2)
_GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)


@triton.jit
def _edited(logit: tl.tensor, kind: tl.tensor, amount: tl.tensor) -> tl.tensor:
    penalised = tl.where(logit < 0, logit * amount, tl.div_rn(logit, amount))
    penalised = tl.where((logit == 0) | (tl.abs(logit) == INFINITY), logit, penalised)
    result = tl.where(kind == _SUBTRACT, logit - amount, amount)
    return tl.where(kind == _ADD, logit + amount, tl.where(kind == _PENALISE, penalised, result))


@triton.jit
def edit_logits(
    indices: tl.tensor, logits: tl.tensor, out: tl.tensor, stride: tl.tensor, block: tl.constexpr
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(indices + ROWS):
        return
    record, size = indices + HEAD_HEADER + row * SAMPLING_RECORD, tl.load(indices + VOCABULARY)
    if tl.load(record + TOP_K) < 0:
        return
    logits, out = logits + row.to(tl.int64) * stride, out + row.to(tl.int64) * stride
    allowed = tl.where(tl.load(record + _BANS_ALL) == 0, size, 0)
    for first in range(0, size, block):
        token = first + tl.arange(0, block)
        tl.store(out + token, tl.load(logits + token, token < allowed, -INFINITY), token < size)
    tl.debug_barrier()
    count, edits = tl.load(record + _EDITS), indices + tl.load(record + _EDITS + 1)
    for first in range(0, count, block):
        # A token's first edit applies the later ones too.
        edit = first + tl.arange(0, block)
        token = tl.load(edits + 3 * edit, edit < count, other=-1)
        leads = token != tl.load(edits + 3 * edit - 3, (edit > 0) & (edit < count), other=-1)
        leads &= (token >= 0) & (token < size)
        logit, going = tl.load(logits + token, leads & (token < allowed), other=-INFINITY), leads
        while tl.max(going.to(tl.int32), 0) > 0:
            kind = tl.load(edits + 3 * edit + 1, going, other=0)
            amount = tl.load(edits + 3 * edit + 2, going, other=0).to(tl.float32, bitcast=True)
            logit = tl.where(going, _edited(logit, kind, amount), logit)
            edit += 1
            going &= tl.load(edits + 3 * edit, edit < count, other=-1) == token
        tl.store(out + token, logit, leads)


@triton.jit
def _scramble(word: tl.tensor) -> tl.tensor:
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9
    word = (word ^ word >> 27) * 0x94D049BB133111EB
    return word ^ word >> 31


@triton.jit
def _unit(word: tl.tensor) -> tl.tensor:
    return ((word >> 12).to(tl.int64).to(tl.float32) + 0.5) * 2.220446049250313e-16


@triton.jit
def gumbel_noise(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    word = _scramble(key + (token + 1).to(tl.uint64) * _GOLDEN)
    # The highest noise comes from uniform values near 1, which float32 cannot tell apart.
    gap = _unit(word ^ 0xFFFFFFFFFFFFFFFF)
    series = gap * (1 + gap * (1 / 2 + gap * (1 / 3 + gap * (1 / 4 + gap * (1 / 5)))))
    return -tl.log(tl.where(gap < 1 / 32, series, -tl.log(_unit(word))))


@triton.jit
def _scaled(logit: tl.tensor, peak: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    return tl.where(logit > -INFINITY, (logit - peak) * reciprocal, -INFINITY)


@triton.jit
def _mass_above(
    floor: tl.tensor,
    logits: tl.tensor,
    size: tl.tensor,
    peak: tl.tensor,
    reciprocal: tl.tensor,
    block: tl.constexpr,
) -> tl.tensor:
    mass = tl.zeros((block,), tl.float32)
    for first in range(0, size, block):
        token = first + tl.arange(0, block)
        logit = tl.load(logits + token, token < size, other=0.0)
        above = ranks_of(logit, token, token < size) > floor
        mass += tl.where(above, tl.exp(_scaled(logit, peak, reciprocal)), 0.0)
    return tl.sum(mass, 0)


@triton.jit
def _draw_above(
    floor: tl.tensor,
    logits: tl.tensor,
    size: tl.tensor,
    best: tl.tensor,
    reciprocal: tl.tensor,
    lowest: tl.tensor,
    key: tl.tensor,
    block: tl.constexpr,
) -> tl.tensor:
    winner, score = best, gumbel_noise(key, token_of(best))
    for first in range(0, size, block):
        token = first + tl.arange(0, block)
        logit = tl.load(logits + token, token < size, other=0.0)
        ranks, scaled = (
            ranks_of(logit, token, token < size),
            _scaled(logit, logit_of(best), reciprocal),
        )
        allowed = (ranks > floor) & (scaled >= lowest)
        if tl.max(allowed.to(tl.int32), 0) > 0:
            scores = tl.where(allowed, scaled + gumbel_noise(key, token), -INFINITY)
            highest = tl.max(scores, 0)
            if highest > score:
                winner, score = tl.max(tl.where(scores == highest, ranks, NO_RANK), 0), highest
    return winner


@triton.jit
def _float_at(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.float32, bitcast=True)


@triton.jit
def sample_rows(
    indices: tl.tensor,
    logits: tl.tensor,
    chunk_ranks: tl.tensor,
    results: tl.tensor,
    stride: tl.tensor,
    max_chunks: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Adds each row's token to its results, or -1 if every token is banned."""
    row = tl.program_id(0)
    if row >= tl.load(indices + ROWS):
        return
    record, size = indices + HEAD_HEADER + row * SAMPLING_RECORD, tl.load(indices + VOCABULARY)
    top_k = tl.load(record + TOP_K)
    if top_k < 0:
        return
    logits += row.to(tl.int64) * stride
    chunk = tl.arange(0, max_chunks)
    ranks = tl.load(chunk_ranks + row * max_chunks + chunk, chunk * CHUNK < size, other=NO_RANK)
    best = tl.max(ranks, 0)
    peak, winner = logit_of(best), best
    if (top_k != 1) & (tl.abs(peak) < INFINITY):
        reciprocal, top_p = _float_at(record + _RECIPROCAL_TEMPERATURE), _float_at(record + _TOP_P)
        low, high = tl.load(record + _SEED), tl.load(record + _SEED + 1)
        seed = high.to(tl.uint32).to(tl.uint64) << 32 | low.to(tl.uint32).to(tl.uint64)
        position = tl.load(record + _POSITION).to(tl.uint64)
        key = _scramble(_scramble(seed + _GOLDEN) + (position + 1) * _GOLDEN)
        floor, total = tl.full((), NO_RANK, tl.int64), tl.zeros((), tl.float32)
        if top_k > 0:
            floor = best
            for _ in range(top_k):
                total += tl.exp(_scaled(logit_of(floor), peak, reciprocal))
                ranks = without(floor, ranks, logits, size)
                floor = tl.max(ranks, 0)
        elif top_p < 1:
            total = _mass_above(floor, logits, size, peak, reciprocal, block)
        lowest = _float_at(record + _LOG_MIN_P)
        # Every draw raises the floor.
        while floor < best:
            winner = _draw_above(floor, logits, size, best, reciprocal, lowest, key, block)
            floor = best
            if top_p < 1:
                before = _mass_above(winner, logits, size, peak, reciprocal, block)
                floor = tl.where(before < top_p * total, best, winner)
    token = tl.where(peak > -INFINITY, token_of(winner), -1)
    tl.store(results + row * (2 + 2 * tl.load(indices + RANKED)) + 1, token.to(tl.float64))
