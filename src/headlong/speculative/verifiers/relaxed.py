"""Lossy verifiers: they accept more draft tokens, and change the output distribution.

None accepts a token that the target gives no probability, so bans and filters hold.
"""

from abc import ABC
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from headlong.core.batch import Scores
from headlong.core.draft import Distribution, Draft, DraftSampling
from headlong.core.errors import HeadlongError
from headlong.core.method import Guarantee, choice_option, count_option, number_option
from headlong.core.request import Request
from headlong.sampling.distributions import Rng
from headlong.sampling.sampler import likeliest
from headlong.speculative.drafter import DraftMethod
from headlong.speculative.verifiers.base import GrowingAnswer, Verifier
from headlong.speculative.verifiers.rejection import Rejection, residual, without
from headlong.speculative.verifiers.token_by_token import TokenByToken, walk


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
class NearBest(Verifier):
    name = "gad++"
    guarantee = Guarantee.CHANGES_OUTPUT
    summary = (
        "Accepts a draft token that is among the target's best beta, and at most tau below the "
        "best logit. Among siblings it takes the target's own choice, or else the highest."
    )
    paper = (
        "Ge et al. (2022), Lossless Acceleration for Seq2seq Generation with Aggressive Decoding"
    )

    beta: int = count_option(5, 1, 1000, "The lowest rank that a draft token may have.")
    tau: float = number_option(3.0, 0.0, 1000.0, "How far its logit may be below the best.")

    def verify(self, draft: Draft, scores: Scores, answer: GrowingAnswer) -> list[int]:
        def pick(node: int) -> int:
            own = answer.choose(scores, node + 1)
            drafted = {draft.tokens[child] for child in draft.children(node)}
            if not drafted or own in drafted:
                return own
            logits = answer.logits(scores, node + 1)
            best = likeliest(logits, self.beta)
            near = best[logits[best] >= np.float64(logits[best[0]]) - self.tau]
            return next((token for token in near.tolist() if token in drafted), own)

        return walk(draft, scores, answer, pick)


@dataclass(frozen=True)
class _Relaxed(TokenByToken, ABC):
    """Needs both distributions of a sampled chain."""

    guarantee = Guarantee.CHANGES_OUTPUT
    sampling = DraftSampling.CHAIN

    def check(self, request: Request, drafter: DraftMethod) -> None:
        if not drafter.gives_distributions:
            raise HeadlongError(
                f"The verifier {self.name} needs the drafter's distribution, and {drafter.name} "
                "gives none. Set draft to model, sjd, scd or specdiff, or choose another verifier."
            )


@dataclass(frozen=True)
class Fuzzy(_Relaxed):
    name = "fuzzy"
    summary = (
        "Accepts a draft token wherever the target's and the drafter's distributions are close, "
        "and samples from the target elsewhere."
    )
    paper = (
        "Holsman et al. (2025), Fuzzy Speculative Decoding for a Tunable Accuracy-Runtime Tradeoff"
    )

    threshold: float = number_option(0.2, 0.0, 1000.0, "The divergence must be below this.")
    divergence: str = choice_option(
        list(_DIVERGENCES), "js (Jensen-Shannon) or kl, in nats; or tv (total variation)."
    )

    def pick(
        self, drafted: Sequence[int], target: Distribution, drafter: Distribution, rng: Rng
    ) -> int | None:
        # Rounding can take a divergence below zero.
        divergence = max(0.0, _DIVERGENCES[self.divergence](target, drafter))
        return drafted[0] if target[drafted[0]] and divergence < self.threshold else None


@dataclass(frozen=True)
class EntropyAware(_Relaxed):
    name = "easd"
    summary = (
        "Rejection sampling, except where both models have high entropy and similar top tokens: "
        "there the target samples a token other than the draft's. The defaults are ours."
    )
    paper = "Su et al. (2025), Entropy-Aware Speculative Decoding Toward Improved LLM Reasoning"

    entropy: float = number_option(2.0, 0.0, 100.0, "The entropy that counts as high, in nats.")
    k: int = count_option(5, 1, 1000, "The top tokens to compare.")
    overlap: float = number_option(0.8, 0.0, 1.0, "The least share of them that must be common.")

    def pick(
        self, drafted: Sequence[int], target: Distribution, drafter: Distribution, rng: Rng
    ) -> int:
        if min(_entropy(target), _entropy(drafter)) > self.entropy:
            common = set(_top(target, self.k)).intersection(_top(drafter, self.k))
            if len(common) / self.k >= self.overlap:
                return rng.draw(without(drafted[0], target))
        return Rejection().pick(drafted, target, drafter, rng)


@dataclass(frozen=True)
class Grouped(_Relaxed):
    name = "grouped"
    summary = (
        "Rejection sampling on the summed probability of the draft token and its neighbours in the "
        "target's ranking. Unlike the paper's groups of image tokens, these ignore embeddings."
    )
    paper = "So et al. (2025), Grouped Speculative Decoding for Autoregressive Image Generation"

    neighbours: int = count_option(2, 0, 1000, "The ranks on each side that join the group.")
    gap: float = number_option(
        0.15, 0.0, 1.0, "How far a member's probability may be from the draft token's."
    )

    def pick(
        self, drafted: Sequence[int], target: Distribution, drafter: Distribution, rng: Rng
    ) -> int:
        candidate = drafted[0]
        if probability := target[candidate]:
            ranking = _top(target, int((target >= probability).sum()) + self.neighbours)
            rank = ranking.index(candidate)
            near = ranking[max(0, rank - self.neighbours) : rank + self.neighbours + 1]
            group = [token for token in near if abs(target[token] - probability) <= self.gap]
            if rng.happens(target[group].sum() / drafter[group].sum()):
                return candidate
        return rng.draw(residual(target, drafter))
