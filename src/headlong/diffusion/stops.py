"""Rules that end decoding in fewer steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from headlong.core.method import choice_option, number_option
from headlong.diffusion.rules import StopRule
from headlong.diffusion.state import DenoisingState, Proposals

LEARN2PD = (
    "Bao et al. (2025), Learning to Parallel: Accelerating Diffusion Large Language Models via "
    "Learnable Parallel Decoding"
)


@dataclass(frozen=True)
class EarlyExit(StopRule):
    name = "sched"
    summary = (
        "Fills all remaining masks at once when no prediction has changed since the last step and "
        "the mean gap between the top two logits reaches a threshold, which falls over time."
    )
    paper = (
        "Mohamed et al. (2025), Fast-Decoding Diffusion Language Models via Progress-Aware "
        "Confidence Schedules"
    )
    needs_all_masks = True

    schedule: str = choice_option(("cosine", "linear", "exponential"), "How the threshold falls.")
    high: float = number_option(7.5, 0, 1e6, "The threshold at the start, in logits.")
    low: float = number_option(2.5, 0, 1e6, "The threshold at the end.")
    rate: float = number_option(4.0, 0, 1000, "The decay rate of the exponential schedule.")

    def threshold(self, progress: float) -> float:
        shares = {
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "exponential": math.exp(-self.rate * progress),
        }
        return self.low + (self.high - self.low) * shares[self.schedule]

    def start(self, canvas: DenoisingState) -> Callable[[Proposals], None]:
        budget, last = len(canvas.masks()), dict[int, int]()

        def check(predicted: Proposals) -> None:
            nonlocal last
            rest = [predicted[at] for at in canvas.masks() if at in predicted]
            steady = rest and all(last.get(one.position) == one.token for one in rest)
            last = {one.position: one.token for one in rest}
            progress = min(1, canvas.steps / budget)
            if steady and fmean(one.margin for one in rest) >= self.threshold(progress):
                canvas.put(rest)

        return check


@dataclass(frozen=True)
class EndOfText(StopRule):
    name = "eotp"
    summary = "End-of-text prediction: drops all positions after a committed end token."
    paper = LEARN2PD

    def start(self, canvas: DenoisingState) -> Callable[[Proposals], None]:
        ends = canvas.request.options.eos_token_id

        def check(predicted: Proposals) -> None:
            if found := [at for at in range(canvas.start, canvas.end) if canvas.state[at] in ends]:
                canvas.cut(found[0] + 1)

        return check
