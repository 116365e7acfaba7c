"""Rules that read both distributions of a sampled chain, and do not keep the target's.

None keeps a token that the target gives no probability, so bans and filters hold.
"""

from abc import ABC
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from headlong.core.draft import Distribution, DraftSampling
from headlong.core.errors import HeadlongError
from headlong.core.method import Guarantee, choice_option, count_option, number_option
from headlong.core.request import Request
from headlong.sampling.distributions import Rng
from headlong.sampling.sampler import likeliest
from headlong.speculative.drafter import DraftMethod
from headlong.speculative.verifiers.rejection import Rejection, residual, without
from headlong.speculative.verifiers.token_by_token import TokenByToken


def _kullback_leibler(first: Distribution, second: Distribution) -> float:
    held = first > 0
    with np.errstate(divide="ignore"):
        return float((first[held] * (np.log(first[held]) - np.log(second[held]))).sum())


def _jensen_shannon(first: Distribution, second: Distribution) -> float:
    middle = (first + second) / 2
    return _entropy(middle) - (_entropy(first) + _entropy(second)) / 2


def _total_variation(first: Distribution, second: Distribution) -> float:
    return float(np.abs(first - second).sum() / 2)


def _entropy(distribution: Distribution) -> float:
    held = distribution[distribution > 0]
    return float(-(held * np.log(held)).sum())


def _top(distribution: Distribution, count: int) -> list[int]:
    """Best first, and without the tokens that have no probability."""
    tokens = np.flatnonzero(distribution)
    best: list[int] = tokens[likeliest(distribution[tokens], count)].tolist()
    return best


_DIVERGENCES: dict[str, Callable[[Distribution, Distribution], float]] = {
    "js": _jensen_shannon,
    "kl": _kullback_leibler,
    "tv": _total_variation,
}


@dataclass(frozen=True)
class _Relaxed(TokenByToken, ABC):
    guarantee = Guarantee.CHANGES_OUTPUT
    sampling = DraftSampling.CHAIN

    def check(self, request: Request, drafter: DraftMethod) -> None:
        if not drafter.gives_distributions:
            raise HeadlongError(
                f"The verifier {self.name} needs the drafter's distribution, and {drafter.name} "
                "gives none. Set draft to model or sjd, or choose another verifier."
            )


@dataclass(frozen=True)
class Fuzzy(_Relaxed):
    name = "fuzzy"
    summary = (
        "Keeps a guess wherever the target's and the drafter's distributions are close, and "
        "samples from the target elsewhere."
    )
    paper = (
        "Holsman et al. (2025), Fuzzy Speculative Decoding for a Tunable Accuracy-Runtime Tradeoff"
    )

    threshold: float = number_option(0.2, 0.0, 1000.0, "The divergence must be below this.")
    divergence: str = choice_option(
        list(_DIVERGENCES), "js (Jensen-Shannon) or kl, in nats; or tv (total variation)."
    )

    def pick(
        self, guesses: Sequence[int], target: Distribution, drafter: Distribution, rng: Rng
    ) -> int | None:
        # Rounding can take a divergence below zero.
        divergence = max(0.0, _DIVERGENCES[self.divergence](target, drafter))
        return guesses[0] if target[guesses[0]] and divergence < self.threshold else None


@dataclass(frozen=True)
class EntropyAware(_Relaxed):
    name = "easd"
    summary = (
        "Rejection sampling, except where both models are unsure and have much the same "
        "favourites: there the target draws a token other than the guess. The defaults are ours."
    )
    paper = "Su et al. (2025), Entropy-Aware Speculative Decoding Toward Improved LLM Reasoning"

    entropy: float = number_option(2.0, 0.0, 100.0, "A model is unsure above this many nats.")
    k: int = count_option(5, 1, 1000, "The favourites of each model.")
    overlap: float = number_option(0.8, 0.0, 1.0, "The least share of them that must be common.")

    def pick(
        self, guesses: Sequence[int], target: Distribution, drafter: Distribution, rng: Rng
    ) -> int:
        if min(_entropy(target), _entropy(drafter)) > self.entropy:
            common = set(_top(target, self.k)).intersection(_top(drafter, self.k))
            if len(common) / self.k >= self.overlap:
                return rng.draw(without(guesses[0], target))
        return Rejection().pick(guesses, target, drafter, rng)


@dataclass(frozen=True)
class Grouped(_Relaxed):
    name = "grouped"
    summary = (
        "The ratio test on the summed probabilities of the guess and its neighbours in the "
        "target's ranking. Unlike the paper's groups of image tokens, these ignore embeddings."
    )
    paper = "So et al. (2025), Grouped Speculative Decoding for Autoregressive Image Generation"

    neighbours: int = count_option(2, 0, 1000, "The ranks on each side that join the group.")
    gap: float = number_option(
        0.15, 0.0, 1.0, "How far a member's probability may be from that of the guess."
    )

    def pick(
        self, guesses: Sequence[int], target: Distribution, drafter: Distribution, rng: Rng
    ) -> int:
        guess = guesses[0]
        if probability := target[guess]:
            ranking = _top(target, int((target >= probability).sum()) + self.neighbours)
            rank = ranking.index(guess)
            near = ranking[max(0, rank - self.neighbours) : rank + self.neighbours + 1]
            group = [token for token in near if abs(target[token] - probability) <= self.gap]
            if rng.happens(target[group].sum() / drafter[group].sum()):
                return guess
        return rng.draw(residual(target, drafter))
