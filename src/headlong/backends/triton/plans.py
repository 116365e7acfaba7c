"""Lists of kernel launches on buffers that stay in place, which are replayed as CUDA graphs."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from headlong.backends.triton.device import Device

# A row-wise program takes about this many floats, unless a norm needs more together.
TILE_FLOATS = 1024
_MIN_BUFFER_BYTES = 2**16


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, object]

    def run(self) -> object:
        # Otherwise the compiler may fuse a multiplication and an addition in only some rows.
        return self.kernel[self.grid](**self.arguments, enable_fp_fusion=False)


def launch(kernel: Any, *grid: int, **arguments: object) -> Launch:
    return Launch(kernel, grid, arguments)


def padded_rows(rows: int) -> int:
    """The rows of the plan that runs so many. Its programs for the other rows end at once."""
    return 16 if rows <= 16 else max(64, power_of_two(rows))


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def stride_of(width: int) -> int:
    """Rows start at multiples of 16 elements, so that the kernels can load them as vectors."""
    return divide_up(width, 16) * 16


class Workspace:
    """Buffers by name, and the plans that use them. When one moves, all plans are made again."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._buffers: dict[Hashable, torch.Tensor] = {}
        self._plans: WeakKeyDictionary[object, dict[Hashable, Callable[[], None]]] = (
            WeakKeyDictionary()
        )
        self._moves = 0

    def flat(self, name: Hashable, dtype: torch.dtype, least: int = 0) -> torch.Tensor:
        """The whole buffer. If it has to grow, its contents are lost."""
        buffer = self._buffers.get(key := (name, dtype))
        if buffer is None or buffer.numel() < least:
            if buffer is not None:
                self.forget_plans()
                del self._buffers[key], buffer
            count = power_of_two(max(least, _MIN_BUFFER_BYTES // dtype.itemsize))
            buffer = self._buffers[key] = torch.empty(count, dtype=dtype, device=self.device.where)
        return buffer

    def array(
        self, name: Hashable, *shape: int, dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        count = math.prod(shape)
        return self.flat(name, dtype, count)[:count].view(shape)

    def forget_plans(self) -> None:
        self._moves += 1
        self._plans.clear()

    def release(self) -> None:
        self.forget_plans()
        self._buffers.clear()

    def run(self, owner: object, key: Hashable, plan: Callable[[], Sequence[Launch]]) -> None:
        """`plan` is asked only once for a key, and may grow no buffer that holds its inputs."""
        if replay := self._plans.get(owner, {}).get(key):
            replay()
            return
        self.device.warm_ups += 1
        moves, launches = self._moves, plan()
        if moves != self._moves:  # Its first launches may name a buffer that has since moved.
            launches = plan()

        def run_all() -> None:
            for one in launches:
                one.run()

        # The first run compiles and loads the kernels, which a capture cannot.
        run_all()
        self._plans.setdefault(owner, {})[key] = self.device.capture(run_all)
