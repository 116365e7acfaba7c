"""A record of how one answer was decoded, pass by pass."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from headlong.core.draft import NO_DRAFT, Draft


class Phase(StrEnum):
    PREFILL = "prefill"
    DRAFTING = "drafting"
    MODEL = "model"
    VERIFICATION = "verification"


@dataclass(frozen=True)
class Pass:
    draft: Draft
    accepted: Sequence[int]
    # The tokens of the answer before this pass, and after it.
    start: int
    end: int
    seconds: dict[Phase, float]
    # Of a diffusion model: the token that it put at each position of the answer.
    filled: dict[int, int] = field(default_factory=dict)


class Trace:
    """Records nothing, which is what nearly every request wants."""

    def start_clock(self) -> None:
        pass

    def lap(self, phase: Phase) -> None:
        """The time since the last lap went to this."""

    def lap_model(self, prompt_share: float) -> None:
        """The time went to a pass, and this share of its rows were the prompt's."""

    def end_pass(self, draft: Draft, accepted: Sequence[int], length: int) -> None:
        pass

    def extend_pass(self, length: int) -> None:
        """What has happened since the last pass still belongs to it."""

    def note_filled(self, index: int, token: int) -> None:
        """A diffusion model filled this position from the scores of the last pass."""


NO_TRACE = Trace()


class KeptTrace(Trace):
    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self._seconds: dict[Phase, float] = defaultdict(float)
        self._lapped = 0.0

    def start_clock(self) -> None:
        self._lapped = time.perf_counter()

    def lap(self, phase: Phase) -> None:
        last, self._lapped = self._lapped, time.perf_counter()
        self._seconds[phase] += self._lapped - last

    def lap_model(self, prompt_share: float) -> None:
        last = self._lapped
        self.lap(Phase.MODEL)
        if prefill := prompt_share * (self._lapped - last):
            self._seconds[Phase.MODEL] -= prefill
            self._seconds[Phase.PREFILL] += prefill

    def end_pass(self, draft: Draft, accepted: Sequence[int], length: int) -> None:
        start = self.passes[-1].end if self.passes else 0
        light = replace(draft, distributions=None, probes=None)
        self.passes.append(Pass(light, accepted, start, length, self._seconds))
        self._seconds = defaultdict(float)

    def extend_pass(self, length: int) -> None:
        last = self.passes.pop() if self.passes else Pass(NO_DRAFT, (), 0, 0, {})
        for phase, seconds in last.seconds.items():
            self._seconds[phase] += seconds
        self.end_pass(last.draft, last.accepted, length)
        self.passes[-1].filled.update(last.filled)

    def note_filled(self, index: int, token: int) -> None:
        self.passes[-1].filled[index] = token
