"""Rejection sampling: accept with probability p/q, or else sample from the residual."""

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
        "Accepts each token of a sampled chain with probability min(1, p/q), for the target's p "
        "and the drafter's q. Resamples the first rejected token from max(0, p - q)."
    )
    paper = "Leviathan et al. (2023), Fast Inference from Transformers via Speculative Decoding"
    sampling = DraftSampling.CHAIN

    def pick(
        self, drafted: Sequence[int], target: Distribution, drafter: Distribution, rng: Rng
    ) -> int:
        for tried, candidate in enumerate(drafted):
            if tried:
                drafter = without(drafted[tried - 1], drafter)
            if rng.happens(target[candidate] / drafter[candidate]):
                return candidate
            target = residual(target, drafter)
        return rng.draw(target)


@dataclass(frozen=True)
class RecursiveRejection(Rejection):
    name = "recursive"
    summary = (
        "Rejection sampling over a tree whose siblings were drawn without replacement. Each "
        "sibling is tested against the residual that the rejections before it have left."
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
