"""Top-k sampling, generalised: k is chosen at each token, and the rest is shared out otherwise."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cache

import numpy as np

from headlong.core.batch import Floats
from headlong.core.method import count_option, number_option
from headlong.kvcache.token_tree import Path
from headlong.sampling.sampler import Doubles, softmax
from headlong.search.context import RequestContext
from headlong.search.guides.base import Adjust, GuideMethod
from headlong.search.guides.logits import best_allowed, only

_HALVINGS = 40


@dataclass(frozen=True)
class Bregman(GuideMethod):
    name = "bregman"
    summary = (
        "Top-k sampling that chooses k at each token, to minimise a Bregman divergence from the "
        "model plus cost times k. Alpha 1 rescales the kept tokens; 2 adds a constant to each."
    )
    paper = "Noarov et al. (2025), Foundations of Top-k Decoding For Language Models"
    samples = True

    alpha: float = number_option(2.0, 1, 16, "The power in the divergence.")
    cost: float = number_option(0.001, 0, 1000, "The price of keeping a token.")
    most: int = count_option(256, 1, 2**16, "The largest k.")

    def start(self, context: RequestContext) -> Adjust:
        temperature = context.request.options.temperature

        def adjust(logits: Floats, path: Path) -> Floats:
            probs = softmax(logits.astype(np.float64) / temperature)
            tokens = best_allowed(logits, self.most)
            tokens = tokens[probs[tokens] > 0]
            kept = self._kept(probs[tokens])
            return only(tokens[: len(kept)], temperature * np.log(kept), len(logits))

        return adjust

    def _kept(self, probs: Doubles) -> Doubles:
        @cache
        def loss(count: int) -> float:
            top = probs[:count]
            return self._divergence(self._renormalized(top), top) + self.cost * count

        # The loss is convex in the count.
        counts = range(1, len(probs))
        count = 1 + bisect_left(counts, True, key=lambda k: loss(k + 1) >= loss(k))
        return self._renormalized(probs[:count])

    def _renormalized(self, probs: Doubles) -> Doubles:
        """The distribution on these tokens that is nearest to their probs."""
        power = self.alpha - 1
        if power < 1e-6:
            return np.asarray(probs / probs.sum())
        if power == 1:
            return np.asarray(probs + max(0.0, 1 - probs.sum()) / len(probs))
        # The likeliest token ends between its own share and 1, and that fixes the others.
        powers, low, high = probs**power, float(probs[0]), 1.0
        for _ in range(_HALVINGS):
            first = (low + high) / 2
            spread = np.maximum(powers - powers[0] + first**power, powers) ** (1 / power)
            low, high = (first, high) if spread.sum() < 1 else (low, first)
        return np.asarray(spread / spread.sum())

    def _divergence(self, kept: Doubles, probs: Doubles) -> float:
        """Less what it would be if every token were dropped, which is the same for every count."""
        alpha = self.alpha
        if alpha - 1 < 1e-6:
            return float((kept * np.log(kept / probs)).sum())
        return float((kept**alpha / alpha - kept * probs ** (alpha - 1)).sum() / (alpha - 1))
