"""Rejection sampling against a target that leans towards a drafter who may know better."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from headlong.core.draft import Distribution, DraftSampling
from headlong.core.errors import HeadlongError
from headlong.core.method import Guarantee, number_option
from headlong.core.request import Request
from headlong.sampling.distributions import Rng
from headlong.speculative.baselines.retrieved_context import RAPID
from headlong.speculative.drafter import DraftMethod
from headlong.speculative.verifiers.rejection import residual
from headlong.speculative.verifiers.token_by_token import TokenByToken

# The drafter's tail teaches nothing: only tokens with this share of its best probability count.
_MIN_SHARE = 0.1


@dataclass(frozen=True)
class Rapid(TokenByToken):
    name = "rapid"
    guarantee = Guarantee.CHANGES_OUTPUT
    summary = (
        "Adds eta * (q - p) to the target's logits, for the drafter's likely tokens, and accepts "
        "by that p'. Resamples from max(0, p - q, p - p'). It is meant for the drafter rapid-draft."
    )
    paper = RAPID
    sampling = DraftSampling.CHAIN
    samples: ClassVar[bool] = True

    eta: float = number_option(10.0, 0.0, 100.0, "How far it leans. 0 is rejection sampling.")

    def check(self, request: Request, drafter: DraftMethod) -> None:
        if not request.options.temperature:
            raise HeadlongError("The verifier rapid samples. Set a temperature above 0.")
        if not drafter.gives_distributions:
            raise HeadlongError(
                "The verifier rapid needs the drafter's probabilities. Set draft to rapid-draft."
            )

    def pick(
        self, drafted: Sequence[int], target: Distribution, drafter: Distribution, rng: Rng
    ) -> int:
        likely = drafter >= _MIN_SHARE * drafter.max()
        leaning = target * np.exp(self.eta * (drafter - target) * likely, dtype=np.float64)
        leaning /= leaning.sum()
        if rng.happens(leaning[drafted[0]] / drafter[drafted[0]]):
            return drafted[0]
        return rng.draw(residual(target, np.minimum(drafter, leaning)))
