"""A GPU as the kernels use it: one stream, and transfers to and from it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import numpy.typing as npt
import torch

from headlong.backends import machine
from headlong.backends.triton.graphs import CudaGraph
from headlong.core.errors import GpuMemoryError

_devices: "WeakValueDictionary[torch.device, Device]" = WeakValueDictionary()
_opening = threading.Lock()


class Device:
    """A CUDA device; or the CPU, where Triton's interpreter runs the kernels."""

    def __init__(self, where: torch.device) -> None:
        self.where = where
        # How many times a plan has run for the first time, which says nothing of its speed.
        self.warm_ups = 0
        self._lock = threading.RLock()
        self._stream: torch.cuda.Stream | None = None
        # It sizes grids, on which no result depends.
        self.multiprocessors = 1
        if where.type == "cuda":
            # The default stream cannot be captured.
            self._stream = torch.cuda.Stream(where)  # type: ignore[no-untyped-call]
            self.multiprocessors = torch.cuda.get_device_properties(where).multi_processor_count

    @contextmanager
    def running(self) -> Iterator[None]:
        """Every use of the device's tensors is inside this, one thread at a time."""
        # A tensor from the caller's inference mode could not be written outside of it.
        with self._lock, torch.inference_mode(False), ExitStack() as stack:
            if self._stream:
                stack.enter_context(torch.cuda.device(self.where))
                stack.enter_context(torch.cuda.stream(self._stream))
            else:
                stack.enter_context(np.errstate(all="ignore"))
            try:
                yield
            except RuntimeError as error:
                # The driver runs out too, as it loads a kernel or makes a graph.
                if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
                    raise GpuMemoryError from None
                raise

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        return CudaGraph(self._stream.cuda_stream, launch).replay if self._stream else launch

    def tensor(self, array: npt.NDArray[Any]) -> torch.Tensor:
        """A copy on the device. The bits of bfloat16 come as uint16, and blocks become bytes."""
        if array.dtype.names:
            return self.tensor(array.view(np.uint8))
        if array.dtype == np.uint16:
            return self.tensor(array.view(np.int16)).view(torch.bfloat16)
        # PyTorch takes no read-only array, such as a mapped file.
        return torch.from_numpy(np.array(array, order="C")).to(self.where)

    def floats(self, array: npt.NDArray[Any] | None) -> torch.Tensor | None:
        return None if array is None else self.tensor(np.asarray(array, np.float32))

    def upload(self, array: npt.NDArray[Any], to: torch.Tensor) -> None:
        """It does not wait for earlier kernels. PyTorch keeps pinned memory until it is read."""
        values = torch.from_numpy(array)
        to[: len(array)].copy_(values.pin_memory() if self._stream else values, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> npt.NDArray[Any]:
        return tensor.to("cpu", copy=True).numpy()

    def wait(self) -> None:
        if self._stream:
            self._stream.synchronize()

    def free_memory(self) -> int:
        if self._stream is None:
            return machine.available_memory()
        idle = torch.cuda.memory_reserved(self.where) - torch.cuda.memory_allocated(self.where)
        return torch.cuda.mem_get_info(self.where)[0] + idle


def open_device(where: torch.device) -> Device:
    """Models share a device's stream and its lock."""
    with _opening:
        if (device := _devices.get(where)) is None:
            device = _devices[where] = Device(where)
        return device
