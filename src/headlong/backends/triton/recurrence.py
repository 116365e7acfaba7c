"""The launches of Convolve and Scan."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch

from headlong.backends.triton.cache import DeviceCache
from headlong.backends.triton.kernels import recurrence as kernels
from headlong.backends.triton.plans import Launch, divide_up, launch, power_of_two
from headlong.models import operations as op

# So many walks run side by side, each with its own room for forks. Further ones follow them.
_PARALLEL_WALKS = 8
# A program is one warp, so that its sums need no shared memory. It holds this much of a state.
_STATE_FLOATS = 512
_COLUMNS = 32

# A pass's rows of some columns.
View: TypeAlias = Callable[[op.Columns], torch.Tensor]


def fork_buffer(cache: DeviceCache, walks: int = 0, forks: int = 0) -> torch.Tensor:
    """All layers use the same, since a fork ends with its walk."""
    floats = max((layer.stride(0) for layer in cache.snapshots.layers), default=0)
    return cache.workspace.flat(
        "forks", torch.float32, min(walks, _PARALLEL_WALKS) * forks * floats
    )


def convolution_launch(
    indices: torch.Tensor,
    cache: DeviceCache,
    convolve: op.Convolve,
    arrays: Mapping[str, torch.Tensor],
    view: View,
) -> Launch:
    source, (taps, width) = view(convolve.source), convolve.weights.shape
    return launch(
        kernels.convolve,
        divide_up(width, _COLUMNS),
        _PARALLEL_WALKS,
        source=source,
        weights=arrays["weights"],
        bias=arrays.get("bias"),
        stride=source.stride(0),
        width=width,
        taps=taps,
        activation=convolve.activation,
        tile_taps=power_of_two(taps),
        block=_COLUMNS,
        **_shared_arguments(indices, cache, convolve, view),
    )


def scan_launch(
    indices: torch.Tensor,
    cache: DeviceCache,
    scan: op.Scan,
    arrays: Mapping[str, torch.Tensor],
    view: View,
) -> Launch:
    heads = len(scan.rates)
    key_size, value_size = scan.keys.width // scan.key_heads, scan.values.width // heads
    block = power_of_two(key_size)
    tile_values = min(divide_up(_STATE_FLOATS, block), power_of_two(value_size))
    inputs: dict[str, object] = {}
    for name in ("queries", "keys", "values", "time_steps", "betas"):
        rows = view(columns) if (columns := getattr(scan, name)) else None
        inputs |= {name: rows, f"{name}_stride": 0 if rows is None else rows.stride(0)}
    return launch(
        kernels.scan,
        heads * divide_up(value_size, tile_values),
        _PARALLEL_WALKS,
        rates=arrays["rates"],
        time_step_bias=arrays["time_step_bias"],
        skip=arrays.get("skip"),
        heads=heads,
        key_heads=scan.key_heads,
        tiled=bool(scan.tiled),
        key_size=key_size,
        value_size=value_size,
        tile_values=tile_values,
        block=block,
        **inputs,
        **_shared_arguments(indices, cache, scan, view),
    )


def _shared_arguments(
    indices: torch.Tensor, cache: DeviceCache, operation: op.Convolve | op.Scan, view: View
) -> dict[str, object]:
    out, layer = view(operation.out.columns()), operation.state_layer
    snapshots, records = cache.snapshots.layers[layer], cache.records.layers[layer]
    return {
        "indices": indices,
        "out": out,
        "snapshots": snapshots,
        "records": records,
        "forks": fork_buffer(cache),
        "out_stride": out.stride(0),
        "state_stride": snapshots.stride(0),
        "record_stride": records.stride(0),
        "num_warps": 1,
    }
