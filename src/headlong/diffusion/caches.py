"""Policies that reuse keys although the text around them has changed since."""

from collections.abc import Callable
from dataclasses import dataclass

from headlong.core.method import count_option
from headlong.diffusion.commits import FAST_DLLM
from headlong.diffusion.rules import Cache
from headlong.diffusion.state import Board
from headlong.kvcache.bidirectional import State, View


@dataclass(frozen=True)
class PrefixCache(Cache):
    name = "prefix-cache"
    summary = "Computes all that is before the block only in the block's first pass."
    paper = FAST_DLLM

    def _last(self, board: Board) -> int:
        return len(board.state)

    def start(self, board: Board) -> Callable[[], View]:
        refreshed: int | None = None

        def view() -> View:
            nonlocal refreshed
            everything, first = range(len(board.state)), board.block.start
            if refreshed != first:
                refreshed = first
                return View(everything, everything)
            return View(everything, range(first - board.sheet.masking.shift, self._last(board)))

        return view


@dataclass(frozen=True)
class DualCache(PrefixCache):
    name = "dual-cache"
    summary = "Computes all that is before or after the block only in the block's first pass."

    def _last(self, board: Board) -> int:
        return board.block.stop


@dataclass(frozen=True)
class Window(Cache):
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

    def start(self, board: Board) -> Callable[[], View]:
        visible: list[int] = []
        refreshed: State = ()
        passes = 0

        def view() -> View:
            nonlocal visible, refreshed, passes
            state, masks = board.state, board.masks()
            active = masks[: min(self.active, self.size)]
            passes += 1
            if passes >= self.every or len(state) != len(refreshed) or active[-1] not in visible:
                left_out = set(masks[self.size :])
                visible = [at for at in range(len(state)) if at not in left_out]
                refreshed, passes = state, 0
                return View(visible, visible, active[-1] + 1)
            new = [at for at in visible if state[at] != refreshed[at]]
            speaking = [at - board.sheet.masking.shift for at in active]
            return View(visible, sorted({*active, *speaking, *new}), active[-1] + 1)

        return view
