"""Rules that spare the last steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from headlong.core.method import choice_option, number_option
from headlong.diffusion.rules import Reading, StopRule
from headlong.diffusion.state import DenoisingState

LEARN2PD = (
    "Bao et al. (2025), Learning to Parallel: Accelerating Diffusion Large Language Models via "
    "Learnable Parallel Decoding"
)


@dataclass(frozen=True)
class EarlyExit(StopRule):
    name = "sched"
    summary = (
        "Fills every mask in sight at once, when none has changed its proposal since the last "
        "step and their mean margin reaches a bar that falls as the steps are used up."
    )
    paper = (
        "Mohamed et al. (2025), Fast-Decoding Diffusion Language Models via Progress-Aware "
        "Confidence Schedules"
    )
    reads_ahead = True

    schedule: str = choice_option(("cosine", "linear", "exponential"), "How the bar falls.")
    high: float = number_option(7.5, 0, 1e6, "The bar at the start, in logits.")
    low: float = number_option(2.5, 0, 1e6, "The bar at the end.")
    rate: float = number_option(4.0, 0, 1000, "Of the exponential schedule.")

    def bar(self, progress: float) -> float:
        shares = {
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "exponential": math.exp(-self.rate * progress),
        }
        return self.low + (self.high - self.low) * shares[self.schedule]

    def start(self, denoising: DenoisingState) -> Callable[[Reading], None]:
        budget, last = len(denoising.masks()), dict[int, int]()

        def check(reading: Reading) -> None:
            nonlocal last
            rest = [reading[at] for at in denoising.masks() if at in reading]
            steady = rest and all(last.get(one.position) == one.token for one in rest)
            last = {one.position: one.token for one in rest}
            if steady and fmean(one.margin for one in rest) >= self.bar(
                min(1, denoising.steps / budget)
            ):
                denoising.put(rest)

        return check


@dataclass(frozen=True)
class EndOfText(StopRule):
    name = "eotp"
    summary = "End-of-text prediction: once an end token stands, all after it leaves the text."
    paper = LEARN2PD

    def start(self, denoising: DenoisingState) -> Callable[[Reading], None]:
        ends = denoising.request.options.eos_token_id

        def check(reading: Reading) -> None:
            positions = range(denoising.start, denoising.end)
            if (
                end := next((at for at in positions if denoising.state[at] in ends), None)
            ) is not None:
                denoising.cut(end + 1)

        return check
