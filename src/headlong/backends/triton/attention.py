"""The launches of an attention layer."""

import torch

from headlong.backends.triton.cache import DeviceCache
from headlong.backends.triton.fusion import FusedStep
from headlong.backends.triton.kernels import attention as kernels
from headlong.backends.triton.linear import Staging, staging_arguments
from headlong.backends.triton.plans import Launch, divide_up, launch, power_of_two
from headlong.models import operations as op

_MERGED_FLOATS = 8192


def band_rows(attend: op.Attend, cache: DeviceCache) -> int:
    """How many rows' queries fit one tile."""
    return _tile_queries(attend, cache) // (attend.heads // cache.heads)


def partial_buffers(cache: DeviceCache, queries: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """For the results of so many pairs of a query and a split."""
    flat = cache.workspace.flat
    return (
        flat("partials", torch.float32, queries * cache.stride),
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
    block, (partials, statistics) = power_of_two(cache.stride), partial_buffers(cache)
    log_totals = workspace.array("log totals", rows, attend.heads)
    common = {
        "indices": indices,
        "heads": attend.heads,
        "size": cache.head_size,
        "cache_stride": cache.stride,
        "cross": int(attend.cross),
        "window": attend.window or None,
        "radius": attend.radius or None,
        "block": block,
    }
    scoring = common | {
        "tables": cache.tables,
        "queries": queries,
        "cache": cache.layers[attend.kv_layer],
        "bias": step.table,
        "scale": float(attend.scale),
        "stride": queries.stride(0),
        "key_heads": cache.heads,
        "reach": 0 if step.table is None else step.table.shape[1] // 2,
        # Three tiles of keys and values must fit in shared memory.
        "tile_keys": max(16, min(64, 2**12 // block)),
    }
    # Programs share out the work items, so the grid need not know the lengths.
    programs = workspace.device.multiprocessors * min(2 * rows // 16, 16)
    tile_heads = max(1, _MERGED_FLOATS // (block * kernels.MERGED_SPLITS.value))
    launches = [
        launch(
            kernels.attend,
            divide_up(programs, cache.heads),
            cache.heads,
            partials=partials,
            statistics=statistics,
            tile_queries=_tile_queries(attend, cache),
            num_warps=4,
            # The slots are loaded two tiles ahead of their keys, and those two ahead of their use.
            num_stages=5 if cache.dtype is torch.bfloat16 else 2,
            **scoring,
        ),
        launch(
            kernels.merge_splits,
            divide_up(rows * attend.heads, tile_heads),
            partials=partials,
            statistics=statistics,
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
    group = attend.heads // cache.heads
    most = 64 if cache.dtype is torch.bfloat16 and cache.head_size <= 128 else 16
    return power_of_two(max(group, min(most, 16 * group)))
