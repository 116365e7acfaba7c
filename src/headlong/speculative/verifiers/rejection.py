"""Rejection sampling: the ratio test, and a draw from what the drafter gave too little."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headlong.core.draft import Distribution, DraftSampling
from headlong.core.method import Guarantee
from headlong.sampling.distributions import Rng
from headlong.speculative.verifiers.token_by_token import TokenByToken


@dataclass(frozen=True)
class Rejection(TokenByToken):
    name = "rejection"
    guarantee = Guarantee.SAME_DISTRIBUTION
    summary = (
        "Keeps each guess of a sampled chain with probability min(1, p/q), and replaces the first "
        "that fails with a draw from max(0, p - q)."
    )
    paper = "Leviathan et al. (2023), Fast Inference from Transformers via Speculative Decoding"
    sampling = DraftSampling.CHAIN

    def pick(
        self, guesses: Sequence[int], target: Distribution, drafter: Distribution, rng: Rng
    ) -> int:
        for tried, guess in enumerate(guesses):
            if tried:
                drafter = without(guesses[tried - 1], drafter)
            if rng.happens(target[guess] / drafter[guess]):
                return guess
            target = residual(target, drafter)
        return rng.draw(target)


@dataclass(frozen=True)
class RecursiveRejection(Rejection):
    name = "recursive"
    summary = (
        "Rejection sampling over a tree whose siblings were drawn without replacement. Each "
        "sibling is tested against what the failures before it have left of both distributions."
    )
    paper = (
        "Jeon et al. (2024), Recursive Speculative Decoding: Accelerating LLM Inference via "
        "Sampling Without Replacement"
    )
    sampling = DraftSampling.DISTINCT


def residual(target: Distribution, drafter: Distribution) -> Distribution:
    surplus = np.maximum(target - drafter, 0)
    # Without any, the two are equal but for rounding.
    return surplus / surplus.sum() if surplus.any() else target


def without(token: int, distribution: Distribution) -> Distribution:
    rest = distribution.copy()
    rest[token] = 0
    rest /= rest.sum()
    return rest
