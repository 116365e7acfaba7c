"""CUDA graphs, through the driver.

PyTorch's own would do, but while it captures one, random numbers fail in all other threads.
"""

import ctypes
import os
import weakref
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_ulonglong, c_void_p
from functools import cache

# In a stricter mode, freeing an old graph or tensor would spoil a capture.
_RELAXED = c_int(2)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


class CudaGraph:
    def __init__(self, stream: int, launch: Callable[[], None]) -> None:
        """Records kernels that have run before on this stream, and that allocate nothing."""
        driver, graph = _driver(), c_void_p()
        self._stream, self._executable = c_void_p(stream), c_void_p()
        try:
            try:
                _check(driver.cuStreamBeginCapture_v2(self._stream, _RELAXED))
                launch()
            finally:
                ended = driver.cuStreamEndCapture(self._stream, byref(graph))
            _check(ended)
            no_flags = c_ulonglong(0)
            _check(driver.cuGraphInstantiateWithFlags(byref(self._executable), graph, no_flags))
        finally:
            if graph:
                driver.cuGraphDestroy(graph)
        weakref.finalize(self, _destroy, self._executable, os.getpid()).atexit = False
        # The graph knows only the addresses of its tensors.
        self._launch = launch

    def replay(self) -> None:
        _check(_driver().cuGraphLaunch(self._executable, self._stream))


def _destroy(executable: c_void_p, process: int) -> None:
    if process == os.getpid():
        _driver().cuGraphExecDestroy(executable)
