"""The launches of an attention layer."""

import torch

from headlong.backends.triton.cache import DeviceCache
from headlong.backends.triton.fusion import FusedStep
from headlong.backends.triton.kernels import attention as kernels
from headlong.backends.triton.linear import Staging, staging_arguments
from headlong.backends.triton.plans import Launch, divide_up, launch, power_of_two, stride_of
from headlong.models import operations as op

_MERGED_FLOATS = 8192
# In float32 a query has three pieces, and each warp holds them all.
_MAX_PRECISE_QUERY = 256


def band_rows(attend: op.Attend, cache: DeviceCache) -> int:
    """How many rows' queries fit one tile."""
    return _tile_queries(attend, cache) // (attend.heads // cache.shapes[attend.kv_layer].heads)


def partial_buffers(
    cache: DeviceCache, queries: int = 0, size: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """For the results of so many pairs of a query and a split."""
    flat = cache.workspace.flat
    return (
        flat("partials", torch.float32, queries * stride_of(size)),
        flat("statistics", torch.float32, 2 * queries),
    )


def attention_launches(
    indices: torch.Tensor,
    cache: DeviceCache,
    step: FusedStep,
    queries: torch.Tensor,
    out: torch.Tensor,
    staging: Staging | None,
) -> list[Launch]:
    attend, workspace, rows = step.operation, cache.workspace, len(queries)
    assert isinstance(attend, op.Attend)
    key_heads, size = cache.shapes[attend.kv_layer]
    block, (partials, statistics) = power_of_two(stride_of(size)), partial_buffers(cache)
    log_totals = workspace.array("log totals", rows, attend.heads)
    common = {
        "indices": indices,
        "heads": attend.heads,
        "size": size,
        "cache_stride": stride_of(size),
        "cross": int(attend.cross),
        "window": attend.window or None,
        "radius": attend.radius or None,
        "block": block,
    }
    bias = step.arrays.get("distance_bias")
    scoring = common | {
        "tables": cache.tables,
        "queries": queries,
        **cache.layer(attend.kv_layer)._asdict(),
        "bias": bias,
        "scale": float(attend.scale),
        "stride": queries.stride(0),
        "key_heads": key_heads,
        "reach": 0 if bias is None else bias.shape[1] // 2,
        "softcap": float(attend.softcap) if attend.softcap else None,
        # Three tiles of keys and values must fit in shared memory.
        "tile_keys": max(16, min(64, 2**12 // block)),
    }
    # Programs share out the work items, so the grid need not know the lengths.
    programs = workspace.device.multiprocessors * min(2 * rows // 16, 16)
    tile_heads = max(1, _MERGED_FLOATS // (block * kernels.MERGED_SPLITS.value))
    rounded = cache.dtype is not torch.float32
    launches = [
        launch(
            kernels.attend,
            divide_up(programs, key_heads),
            key_heads,
            partials=partials,
            statistics=statistics,
            tile_queries=_tile_queries(attend, cache),
            chunk=block if rounded or block <= _MAX_PRECISE_QUERY else _MAX_PRECISE_QUERY // 4,
            num_warps=4,
            # The slots are loaded two tiles ahead of their keys, and those two ahead of their use.
            num_stages=5 if rounded else 2,
            **scoring,
        ),
        launch(
            kernels.merge_splits,
            divide_up(rows * attend.heads, tile_heads),
            partials=partials,
            statistics=statistics,
            sinks=step.arrays.get("sinks"),
            out=out,
            log_totals=log_totals,
            stride=out.stride(0),
            tile_heads=tile_heads,
            num_warps=8,
            **common,
            **staging_arguments(staging),
        ),
    ]
    if step.attention_output:
        weights = workspace.flat(("output", step.attention_output), torch.float32)
        grid = rows, divide_up(workspace.device.multiprocessors, 16)
        launches.append(
            launch(kernels.mean_weights, *grid, log_totals=log_totals, out=weights, **scoring)
        )
    return launches


def _tile_queries(attend: op.Attend, cache: DeviceCache) -> int:
    """Up to 16 rows. More would be wasted on a tree's own items, and on float32's six products."""
    key_heads, size = cache.shapes[attend.kv_layer]
    group = attend.heads // key_heads
    most = 64 if cache.dtype is not torch.float32 and size <= 128 else 16
    return power_of_two(max(group, min(most, 16 * group)))
