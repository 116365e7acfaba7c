"""Approximate KV caches: they reuse entries although the text around them has changed."""

from collections.abc import Callable
from dataclasses import dataclass

from headlong.core.method import count_option
from headlong.diffusion.commits import FAST_DLLM
from headlong.diffusion.rules import CachePolicy
from headlong.diffusion.state import DenoisingState
from headlong.kvcache.bidirectional import CacheView, State


@dataclass(frozen=True)
class PrefixCachePolicy(CachePolicy):
    name = "prefix-cache"
    summary = "Caches the KV of the text before the block, and refreshes it once a block."
    paper = FAST_DLLM

    def _last(self, canvas: DenoisingState) -> int:
        return len(canvas.state)

    def start(self, canvas: DenoisingState) -> Callable[[], CacheView]:
        refreshed: int | None = None

        def view() -> CacheView:
            nonlocal refreshed
            everything, first = range(len(canvas.state)), canvas.block.start
            if refreshed != first:
                refreshed = first
                return CacheView(everything, everything)
            computed = range(first - canvas.cache.masking.shift, self._last(canvas))
            return CacheView(everything, computed)

        return view


@dataclass(frozen=True)
class DualCachePolicy(PrefixCachePolicy):
    name = "dual-cache"
    summary = "Caches the KV of all text outside the block, and refreshes it once a block."

    def _last(self, canvas: DenoisingState) -> int:
        return canvas.block.stop


@dataclass(frozen=True)
class WindowCachePolicy(CachePolicy):
    name = "window"
    summary = (
        "The model sees only a window of the next masks. Each pass recomputes the nearest masks "
        "and the newly filled tokens, and takes the rest from the KV cache. The defaults are ours."
    )
    paper = "Window-Diffusion (2026)"
    steady = False

    size: int = count_option(64, 1, 2**16, "The masks that the model sees.")
    active: int = count_option(16, 1, 2**16, "How many of those may be filled.")
    every: int = count_option(16, 1, 2**16, "The passes between two refreshes of the KV cache.")

    def start(self, canvas: DenoisingState) -> Callable[[], CacheView]:
        visible: list[int] = []
        refreshed: State = ()
        passes = 0

        def view() -> CacheView:
            nonlocal visible, refreshed, passes
            state, masks = canvas.state, canvas.masks()
            active = masks[: min(self.active, self.size)]
            passes += 1
            if passes >= self.every or len(state) != len(refreshed) or active[-1] not in visible:
                left_out = set(masks[self.size :])
                visible = [at for at in range(len(state)) if at not in left_out]
                refreshed, passes = state, 0
                return CacheView(visible, visible, active[-1] + 1)
            new = [at for at in visible if state[at] != refreshed[at]]
            predicting = [at - canvas.cache.masking.shift for at in active]
            return CacheView(visible, sorted({*active, *predicting, *new}), active[-1] + 1)

        return view
