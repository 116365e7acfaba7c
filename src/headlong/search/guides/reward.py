"""Scores with a reward each of the likeliest next tokens."""

from dataclasses import dataclass

import numpy as np

from headlong.core.batch import Floats
from headlong.core.method import count_option, number_option
from headlong.kvcache.token_tree import Path
from headlong.search.context import RequestContext
from headlong.search.guides.base import Adjust, GuideMethod
from headlong.search.guides.logits import best_allowed, only


@dataclass(frozen=True)
class RewardGuide(GuideMethod):
    name = "args"
    summary = (
        "Adds to the logit of each of the k likeliest tokens the weighted reward of the text that "
        "would end with it, and bans the rest. Several rewards are summed."
    )
    paper = "Khanov et al. (2024), ARGS: Alignment as Reward-Guided Search"
    uses = ("reward",)

    k: int = count_option(10, 1, 256, "The candidate tokens.")
    weight: float = number_option(1.5, -1e6, 1e6, "The weight of the reward.")

    def start(self, context: RequestContext) -> Adjust:
        rewards = context.rewards(self.name)

        def adjust(logits: Floats, path: Path) -> Floats:
            tokens = best_allowed(logits, self.k)
            gains = rewards([(*path, int(token)) for token in tokens]).sum(axis=1)
            scores = logits[tokens] + self.weight * np.clip(gains, -1e30, 1e30)
            return only(tokens, scores - scores.max(), len(logits))

        return adjust
