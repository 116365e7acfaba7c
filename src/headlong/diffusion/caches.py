"""Policies that reuse keys although the text around them has changed since."""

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
    summary = "Computes all that is before the block only in the block's first pass."
    paper = FAST_DLLM

    def _last(self, denoising: DenoisingState) -> int:
        return len(denoising.state)

    def start(self, denoising: DenoisingState) -> Callable[[], CacheView]:
        refreshed: int | None = None

        def view() -> CacheView:
            nonlocal refreshed
            everything, first = range(len(denoising.state)), denoising.block.start
            if refreshed != first:
                refreshed = first
                return CacheView(everything, everything)
            return CacheView(
                everything, range(first - denoising.cache.masking.shift, self._last(denoising))
            )

        return view


@dataclass(frozen=True)
class DualCachePolicy(PrefixCachePolicy):
    name = "dual-cache"
    summary = "Computes all that is before or after the block only in the block's first pass."

    def _last(self, denoising: DenoisingState) -> int:
        return denoising.block.stop


@dataclass(frozen=True)
class WindowCachePolicy(CachePolicy):
    name = "window"
    summary = (
        "Only the next masks enter the model. The nearest are computed in every pass, with the "
        "tokens that are new since the last refresh; all else only at a refresh. The defaults "
        "are ours."
    )
    paper = "Window-Diffusion (2026)"
    steady = False

    size: int = count_option(64, 1, 2**16, "The masks that the model sees.")
    active: int = count_option(16, 1, 2**16, "Those of them that may be filled.")
    every: int = count_option(16, 1, 2**16, "The passes between two refreshes.")

    def start(self, denoising: DenoisingState) -> Callable[[], CacheView]:
        visible: list[int] = []
        refreshed: State = ()
        passes = 0

        def view() -> CacheView:
            nonlocal visible, refreshed, passes
            state, masks = denoising.state, denoising.masks()
            active = masks[: min(self.active, self.size)]
            passes += 1
            if passes >= self.every or len(state) != len(refreshed) or active[-1] not in visible:
                left_out = set(masks[self.size :])
                visible = [at for at in range(len(state)) if at not in left_out]
                refreshed, passes = state, 0
                return CacheView(visible, visible, active[-1] + 1)
            new = [at for at in visible if state[at] != refreshed[at]]
            speaking = [at - denoising.cache.masking.shift for at in active]
            return CacheView(visible, sorted({*active, *speaking, *new}), active[-1] + 1)

        return view
