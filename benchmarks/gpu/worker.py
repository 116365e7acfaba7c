"""Runs steps in another process. A fault in a kernel ruins a process's CUDA context for good."""

import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor


class Worker:
    """Steps share one process, and so a loaded model, until one of them fails."""

    def __init__(self) -> None:
        self.failed: list[str] = []
        self._pool: ProcessPoolExecutor | None = None

    def run(self, name: str, step: Callable[..., object], *arguments: object) -> bool:
        """Returns whether the step succeeded."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        started = time.perf_counter()
        if error := self._pool.submit(step, *arguments).exception():
            traceback.print_exception(error)
            print(f"FAILED: {name}", flush=True)
            self.failed.append(name)
            self.close()
        print(f"({name}: {time.perf_counter() - started:.0f} s)", file=sys.stderr, flush=True)
        return error is None

    def close(self) -> None:
        """Frees all that the steps have loaded. A later step starts a new process."""
        if self._pool:
            self._pool.shutdown()
            self._pool = None
