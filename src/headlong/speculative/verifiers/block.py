"""Verifies a path as a whole, so that likely tokens can make up for an unlikely one before them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headlong.core.batch import Scores
from headlong.core.draft import ROOT, Distribution, Draft, DraftSampling
from headlong.core.method import Guarantee
from headlong.sampling.sampler import Doubles
from headlong.speculative.verifiers.base import GrowingAnswer, Verifier
from headlong.speculative.verifiers.token_by_token import walk


@dataclass(frozen=True)
class BlockVerifier(Verifier):
    name = "block"
    guarantee = Guarantee.SAME_DISTRIBUTION
    summary = (
        "Tests every prefix of a sampled chain, and accepts the longest that passes. On average it "
        "accepts at least as many tokens as rejection sampling."
    )
    paper = "Sun et al. (2024), Block Verification Accelerates Speculative Decoding"
    sampling = DraftSampling.CHAIN

    def verify(self, draft: Draft, scores: Scores, answer: GrowingAnswer) -> list[int]:
        decided = iter(_decide(draft, scores, answer))
        return walk(draft, scores, answer, lambda node: next(decided, None))


@dataclass(frozen=True)
class MultiPathBlockVerifier(BlockVerifier):
    name = "gbv"
    summary = (
        "Of several independent paths, takes the one with the highest p/q at each fork, and "
        "block-verifies it against the distribution that such a winner really has."
    )
    paper = (
        "Thomas and Pal (2026), Greedy Multi-Path Block Verification for Faster Decoding in "
        "Speculative Sampling"
    )
    sampling = DraftSampling.PATHS


class _Exit(NamedTuple):
    """A way to leave the path after `length` tokens, with a token drawn from `residual`."""

    length: int
    chance: float
    residual: Doubles


def _decide(draft: Draft, scores: Scores, answer: GrowingAnswer) -> list[int]:
    """The whole path, or else a prefix of it and the token that replaces the next draft token."""
    if draft.distributions is None:
        return []
    contest = _Contest(draft.paths)
    path: list[int] = []
    exits: list[_Exit] = []
    # The weight is the probability that the path so far is accepted, whatever follows it.
    node, weight = ROOT, 1.0
    while weight and (children := draft.children(node)):
        if (target := answer.distribution(scores, node + 1, path)) is None:
            break
        nodes = {draft.tokens[child]: child for child in children}
        token, drafter = contest.winner(list(nodes), target, draft.distributions[children[0]])
        residual = np.maximum(weight * target - drafter, 0)
        if mass := residual.sum():
            exits.append(_Exit(len(path), mass / (mass + (1 - weight)), residual))
        weight = min(1.0, weight * target[token] / drafter[token])
        path.append(token)
        node = nodes[token]
    rng = answer.rng()
    if rng.happens(weight):
        return path
    for length, chance, residual in reversed(exits):
        if rng.happens(chance):
            return [*path[:length], rng.draw(residual)]
    return []  # Only rounding leads here.


class _Contest:
    """Follows the best of independent paths, which are ranked by p/q where they first differ."""

    def __init__(self, paths: int) -> None:
        self._paths = paths
        # Of the drafter's mass that does not outrank the winner's prefix, the share below it.
        self._below = 0.0

    def winner(
        self, drafted: list[int], target: Distribution, drafter: Distribution
    ) -> tuple[int, Distribution]:
        """The winner's next token, and that token's distribution given those before it."""
        if self._paths == 1:
            return drafted[0], drafter
        tokens = np.flatnonzero(drafter)
        with np.errstate(over="ignore"):
            tokens = tokens[np.argsort(target[tokens] / drafter[tokens], kind="stable")]
        edges = self._below + (1 - self._below) * np.cumsum(np.append(0, drafter[tokens]))
        lower, upper = edges[:-1], edges[1:]
        # The best path falls between two edges with probability upper^K - lower^K. Factoring out
        # upper - lower keeps the digits that the subtraction would lose.
        crowding = sum(upper**n * lower ** (self._paths - 1 - n) for n in range(self._paths))
        winning = np.zeros_like(drafter)
        winning[tokens] = drafter[tokens] * crowding
        rank = np.flatnonzero(np.isin(tokens, drafted))[-1]
        self._below = lower[rank] / upper[rank]
        return int(tokens[rank]), winning / winning.sum()
