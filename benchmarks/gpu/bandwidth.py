"""How fast a device reads its own memory."""

import time
from collections.abc import Callable

import torch

_WIDTH = 4096
_READS = 5


def read_bandwidth(device: str, mebibytes: int, turns: int) -> float:
    """Bytes a second. A slow way of reading would flatter us, so this takes the best of three."""
    matrix = torch.rand(mebibytes * 2**20 // (4 * _WIDTH), _WIDTH, device=device)
    vector = torch.rand(_WIDTH, device=device)
    ways: list[Callable[[], torch.Tensor]] = [
        matrix.sum,
        lambda: matrix.sum(1)[0],
        lambda: (matrix @ vector)[0],
    ]
    timings = []
    for read in ways * (turns + 1):
        started = time.perf_counter()
        # Fetching the last result waits for them all.
        [read() for _ in range(_READS)][-1].item()
        timings.append((time.perf_counter() - started) / _READS)
    return matrix.nbytes / min(timings)
