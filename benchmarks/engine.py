"""How close the engine is to the machine's limits: bandwidth, rows, memory and Python's share."""

import argparse
import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import headlong
from benchmarks.footprint import peak_bytes
from benchmarks.workloads import SMALL_CHAT, SMALL_T5, WORKLOADS
from headlong.backends import assembly
from headlong.backends.machine import usable_cores
from headlong.bench.passes import time_passes
from headlong.checkpoint.files import locate

_ROW_COUNTS = [1, 4, 6, 8, 12, 14, 28, 56, 256]
_TURNS = 7


def bandwidth_meter(threads: int) -> Callable[[int], float]:
    """Returns a function that reads 1 GiB in so many streams a thread, and gives bytes a second."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "bandwidth.so"), Path(__file__).with_name("bandwidth.cpp")
        subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        read_all = ctypes.CDLL(str(library)).read_all
    read_all.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
    words = np.ones(2**27, np.uint64)
    shares = np.array_split(words, threads)

    def with_streams(streams: int) -> float:
        with ThreadPoolExecutor(threads) as pool:
            started = time.perf_counter()
            list(pool.map(lambda share: read_all(share.ctypes.data, len(share), streams), shares))
            return words.nbytes / (time.perf_counter() - started)

    return with_streams


def without_screen(name: str, threads: int) -> headlong.Model:
    """With a screened head, a pass would read and multiply less than its model's sizes say."""
    with mock.patch.object(assembly, "_MAX_SCREEN_SHARE", 0):
        return headlong.load(name, threads=threads, device="cpu")


def streaming(threads: int) -> None:
    """A token and a bare read take turns, since the machine's speed moves within a second."""
    model, bandwidth = without_screen(SMALL_CHAT, threads), bandwidth_meter(threads)
    pass_bytes = model._runner.scheduler.backend.pass_bytes
    ours: list[float] = []
    bare: dict[int, list[float]] = {streams: [] for streams in (1, 2, 4, 8)}
    chunks = model.stream("Describe how bread is made.", draft="none", min_new_tokens=200)
    next(chunks)
    for streams in list(bare) * 40:
        bare[streams].append(bandwidth(streams))
        started = time.perf_counter()
        next(chunks)
        ours.append(pass_bytes / (time.perf_counter() - started))
        time.sleep(0.002)  # Until the engine's threads stop spinning.
    speed, limit = statistics.median(ours), max(map(statistics.median, bare.values()))
    print(
        f"Plain decoding of {SMALL_CHAT} streams {speed / 1e9:.1f} GB/s: {speed / limit:.0%} of "
        f"the {limit / 1e9:.1f} GB/s that a bare read gets."
    )


def pass_costs(name: str, threads: int) -> None:
    scheduler = without_screen(name, threads)._runner.scheduler
    backend = scheduler.backend
    seconds = time_passes(scheduler, _ROW_COUNTS, _TURNS)
    curve = ", ".join(f"{count}: {seconds[count] / seconds[1]:.2f}" for count in _ROW_COUNTS[1:])
    peak = max(count * backend.row_products / seconds[count] for count in _ROW_COUNTS)
    print(f"{name}: one row {seconds[1] * 1e3:.1f} ms; times {curve}; {peak / 1e9:.0f} GMAC/s.")


def peak_memory(name: str, threads: int) -> None:
    peak = peak_bytes(name, f"--threads={threads}")
    size = os.path.getsize(locate(name, None).find("model.safetensors") or "")  # noqa: PTH202
    print(f"{name}: peak memory {peak / 1e6:.0f} MB, checkpoint {size / 1e6:.0f} MB.")


class _Stopwatch:
    """Stands in for an object of the engine, and adds up the time spent inside it."""

    def __init__(self, inner: object, total: list[float]) -> None:
        self._inner, self._total = inner, total

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._inner, name)

        def timed(*arguments: object) -> object:
            started = time.perf_counter()
            value = method(*arguments)
            self._total[0] += time.perf_counter() - started
            return value

        setattr(self, name, timed)
        return timed


def python_share(data: Path, draft: str, threads: int) -> None:
    workload, model = WORKLOADS["translate"], headlong.load(SMALL_T5, threads=threads, device="cpu")
    decoder: Any = model._runner.scheduler.backend.decoder
    native = [0.0]
    # The executor's few lines that unpack the rows count as the engine's.
    decoder.program = _Stopwatch(decoder, native).program
    decoder.head.kernel = _Stopwatch(decoder.head.kernel, native)
    total = inside = 0.0
    for row in workload.read(data, 0, None):
        chunks = model.stream(workload.template.format(**row), draft=draft)
        next(chunks)  # The encoder is no part of a decoder's pass.
        started, native[0] = time.perf_counter(), 0.0
        list(chunks)
        total, inside = total + time.perf_counter() - started, inside + native[0]
    print(f"Python takes {1 - inside / total:.1%} of a {SMALL_T5} pass with draft={draft}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the workloads' JSON Lines files")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    streaming(arguments.threads)
    for draft in ("none", "auto:model=none"):
        python_share(arguments.data, draft, arguments.threads)
    for name in (SMALL_T5, WORKLOADS["near-copy"].model, SMALL_CHAT):
        pass_costs(name, arguments.threads)
        peak_memory(name, arguments.threads)


if __name__ == "__main__":
    main()
