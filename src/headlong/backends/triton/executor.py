"""The Triton kernels as an `Executor`."""

from collections.abc import Sequence
from typing import Any

import numpy.typing as npt
import torch

from headlong.backends.executor import USUAL_CACHE, CacheOptions, DeviceTraits
from headlong.backends.triton.cache import DeviceCache, cache_dtype
from headlong.backends.triton.device import open_device
from headlong.backends.triton.draft_loop import DeviceDraftLoop
from headlong.backends.triton.head import DeviceHead
from headlong.backends.triton.matrix import AnyMatrix, DeviceMatrix, pack, quantized_copy
from headlong.backends.triton.plans import Workspace
from headlong.backends.triton.program import DeviceProgram
from headlong.core.batch import Floats
from headlong.core.precision import Precision
from headlong.models import operations as op

# Reading the head's weights for one more block costs more than these rows' logits.
_LOGIT_ROWS = 256


class TritonExecutor:
    compile = staticmethod(DeviceProgram)
    draft_loop = staticmethod(DeviceDraftLoop)

    def __init__(self, where: torch.device) -> None:
        self.device = device = open_device(where)
        self.traits = DeviceTraits(
            _LOGIT_ROWS, True, lambda: device.warm_ups, cuts_passes=False, prunes=False
        )
        self._usable = device.free_memory()

    def pack(
        self,
        parts: Sequence[npt.NDArray[Any]],
        gated: bool,
        precision: Precision,
        smoothing: Floats | None,
    ) -> AnyMatrix:
        return pack(self.device, parts, gated, precision, smoothing)

    def quantize(self, matrix: AnyMatrix, precision: Precision, smoothing: Floats) -> DeviceMatrix:
        copy = quantized_copy(matrix, precision, smoothing)
        # Whoever builds a copy bit by bit times each.
        self.device.wait()
        return copy

    def kv_cache(
        self,
        layers: Sequence[op.KVShape],
        precision: Precision,
        states: Sequence[op.StateShape] = (),
        options: CacheOptions = USUAL_CACHE,
    ) -> DeviceCache:
        dtype = cache_dtype(precision, options.precision)
        with self.device.running():
            return DeviceCache(Workspace(self.device), layers, dtype, states, None, options.sliding)

    def distant_keys(self, cache: DeviceCache) -> None:
        return None

    def extend_cache(self, cache: DeviceCache, layers: Sequence[op.KVShape]) -> DeviceCache:
        with self.device.running():
            return DeviceCache(cache.workspace, layers, cache.dtype, (), cache)

    def trained_loop(self, first: Any, step: Any, head: Any, shortlist: Sequence[int]) -> None:
        return None

    def lm_head(
        self, matrix: DeviceMatrix, projection: op.Projection, screened: bool = False
    ) -> DeviceHead:
        return DeviceHead(matrix, projection)

    def concatenate(self, arrays: Sequence[torch.Tensor]) -> torch.Tensor:
        with self.device.running():
            return torch.cat(list(arrays))

    def to_host(self, array: torch.Tensor) -> Floats:
        with self.device.running():
            return self.device.download(array)

    def usable_memory(self) -> int:
        return self._usable

    def available_memory(self) -> int:
        return self.device.free_memory()
