"""The best tokens of each row of logits, and its log-sum-exp.

A logit and its token make one integer, its rank, which is higher for a higher logit and then for
a lower id. Maxima of integers are exact, so no order of comparing can change a result.
"""

import triton
import triton.language as tl

from headlong.backends.triton.kernels.arithmetic import INFINITY
from headlong.backends.triton.kernels.indices import ROWS

# The vocabulary is cut into chunks, so that finding the next best token reads only one of them.
CHUNK = tl.constexpr(128)
# After the row count, an LM head's header holds the size of the vocabulary and the count of tokens
# to rank.
VOCABULARY = tl.constexpr(1)
RANKED = tl.constexpr(2)
HEAD_HEADER = tl.constexpr(4)
NO_RANK = tl.constexpr(-(2**63))
_ALL_BUT_SIGN = tl.constexpr(2**31 - 1)


@triton.jit
def ranks_of(logits: tl.tensor, token: tl.tensor, exists: tl.tensor) -> tl.tensor:
    bits = tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True))
    ordered = (bits ^ (bits >> 31 & _ALL_BUT_SIGN)).to(tl.int64)
    return tl.where(exists, ordered << 32 | (token ^ _ALL_BUT_SIGN).to(tl.int64), NO_RANK)


@triton.jit
def token_of(rank: tl.tensor) -> tl.tensor:
    return (rank & _ALL_BUT_SIGN).to(tl.int32) ^ _ALL_BUT_SIGN


@triton.jit
def logit_of(rank: tl.tensor) -> tl.tensor:
    ordered = (rank >> 32).to(tl.int32)
    return (ordered ^ (ordered >> 31 & _ALL_BUT_SIGN)).to(tl.float32, bitcast=True)


@triton.jit
def without(best: tl.tensor, ranks: tl.tensor, logits: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Each chunk's highest rank, once `best` and all above it are gone."""
    chunk = token_of(best) // CHUNK
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    others = ranks_of(tl.load(logits + token, token < size, other=0.0), token, token < size)
    second = tl.max(tl.where(others < best, others, NO_RANK), 0)
    return tl.where(tl.arange(0, ranks.shape[0]) == chunk, second, ranks)


@triton.jit
def scan_chunks(
    indices: tl.tensor,
    logits: tl.tensor,
    chunk_ranks: tl.tensor,
    chunk_sums: tl.tensor,
    stride: tl.tensor,
    max_chunks: tl.constexpr,
    tile_chunks: tl.constexpr,
) -> None:
    """Each chunk's highest rank, and its sum of exponentials relative to that."""
    row = tl.program_id(0)
    if row >= tl.load(indices + ROWS):
        return
    size = tl.load(indices + VOCABULARY)
    chunk = tl.program_id(1) * tile_chunks + tl.arange(0, tile_chunks)
    token = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    values = tl.load(logits + row.to(tl.int64) * stride + token, token < size, other=0.0)
    best = tl.max(ranks_of(values, token, token < size), 1)
    # A logit that is not finite makes the sum a NaN, which is how the host learns of it.
    weights = tl.exp(values - logit_of(best)[:, None]) + 0.0 * values
    sums = tl.sum(tl.where(token < size, weights, 0.0), 1)
    tl.store(chunk_ranks + row * max_chunks + chunk, best)
    tl.store(chunk_sums + row * max_chunks + chunk, sums)


@triton.jit
def rank_rows(
    indices: tl.tensor,
    logits: tl.tensor,
    chunk_ranks: tl.tensor,
    chunk_sums: tl.tensor,
    results: tl.tensor,
    stride: tl.tensor,
    max_chunks: tl.constexpr,
) -> None:
    """A row's results: its log-sum-exp, a place for its sample, its best tokens, their logits."""
    row = tl.program_id(0)
    if row >= tl.load(indices + ROWS):
        return
    size, count = tl.load(indices + VOCABULARY), tl.load(indices + RANKED)
    chunk = tl.arange(0, max_chunks)
    exists = chunk * CHUNK < size
    ranks = tl.load(chunk_ranks + row * max_chunks + chunk, exists, other=NO_RANK)
    sums = tl.load(chunk_sums + row * max_chunks + chunk, exists, other=0.0)
    peak = logit_of(tl.max(ranks, 0))
    total = tl.sum(sums * tl.exp(tl.where(exists, logit_of(ranks) - peak, -INFINITY)), 0)
    results += row * (2 + 2 * count)
    tl.store(results, peak.to(tl.float64) + tl.log(total).to(tl.float64))
    for place in range(count):
        best = tl.max(ranks, 0)
        tl.store(results + 2 + place, token_of(best).to(tl.float64))
        tl.store(results + 2 + count + place, logit_of(best).to(tl.float64))
        ranks = without(best, ranks, logits + row.to(tl.int64) * stride, size)
