"""PyTorch's devices: which exist, how much memory they have, and what goes to and from them."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch

from headlong.backends.machine import usable_memory
from headlong.core.errors import HeadlongError


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if has_cuda() else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise HeadlongError("PyTorch finds no MPS device here. Set device to 'cpu'.")
    if kind != "cuda":
        return torch.device(name)
    if not has_cuda():
        cause = "finds no CUDA device" if torch.backends.cuda.is_built() else "lacks CUDA"  # type: ignore[no-untyped-call]
        raise HeadlongError(f"This PyTorch, {torch.__version__}, {cause}. Set device to 'cpu'.")
    if number and int(number) >= torch.cuda.device_count():
        last = torch.cuda.device_count() - 1
        raise HeadlongError(f"There is no device {name}: the last one is cuda:{last}.")
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


def has_cuda() -> bool:
    return torch.cuda.is_available()


def free_memory(device: torch.device, model: torch.nn.Module) -> int:
    """The bytes that the loaded weights leave."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    total = torch.mps.recommended_max_memory() if device.type == "mps" else usable_memory()
    return max(0, total - sum(weight.nbytes for weight in model.parameters()))


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has an exception of its own.
    signs = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def upload(device: torch.device, *lists: Sequence[int]) -> tuple[torch.Tensor, ...]:
    """Lists of integers as tensors on the device, in one transfer."""
    lengths = [len(values) for values in lists]
    joined = np.fromiter(chain.from_iterable(lists), np.int64, sum(lengths))
    return tuple(torch.from_numpy(joined).to(device).split_with_sizes(lengths))
