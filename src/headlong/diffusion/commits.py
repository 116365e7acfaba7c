"""Commit rules that go by the confidences of one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from headlong.core.method import Guarantee, count_option, number_option
from headlong.diffusion.rules import OnePassCommitRule, Proposal

FAST_DLLM = (
    "Wu et al. (2025), Fast-dLLM: Training-free Acceleration of Diffusion LLM by Enabling KV Cache "
    "and Parallel Decoding"
)


def surer_than(threshold: float, proposals: Sequence[Proposal]) -> list[Proposal]:
    """Or else the first alone."""
    return [one for one in proposals if one.confidence >= threshold] or list(proposals[:1])


@dataclass(frozen=True)
class Stepwise(OnePassCommitRule):
    name = "stepwise"
    guarantee = Guarantee.SAME_TOKENS
    summary = "The reference: each pass fills the surest mask of the block."

    def choose(self, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
        return proposals[:1]


@dataclass(frozen=True)
class TopK(OnePassCommitRule):
    name = "top-k"
    summary = "Each pass fills the k surest masks, however unsure they are."

    k: int = count_option(4, 1, 2**16, "The masks to fill.")

    def choose(self, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
        return proposals[: self.k]


@dataclass(frozen=True)
class Threshold(OnePassCommitRule):
    name = "threshold"
    summary = "Fills every mask whose confidence reaches a threshold."
    paper = FAST_DLLM

    confidence: float = number_option(0.9, 0, 1, "The threshold.")

    def choose(self, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
        return surer_than(self.confidence, proposals)


@dataclass(frozen=True)
class Factor(OnePassCommitRule):
    name = "factor"
    summary = "Fills the most masks n for which n + 1 times the doubt of the least sure is below f."
    paper = FAST_DLLM

    f: float = number_option(1.0, 0, 1e6, "The factor.")

    def choose(self, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
        counted = enumerate(proposals, 1)
        return [one for count, one in counted if (count + 1) * (1 - one.confidence) < self.f]


@dataclass(frozen=True)
class Frechet(OnePassCommitRule):
    name = "frechet"
    summary = (
        "Fills the most masks for which Fréchet's lower bound on all being right beats the doubt "
        "of the least sure by delta."
    )
    paper = "Fast-dLLM++ (2026)"

    delta: float = number_option(0.25, -1, 1, "The margin.")

    def choose(self, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
        doubts = [1 - one.confidence for one in proposals]
        leads = (
            max(0, 1 - total) - last for total, last in zip(accumulate(doubts), doubts, strict=True)
        )
        return proposals[: sum(lead > self.delta for lead in leads)]


@dataclass(frozen=True)
class LocalLeap(OnePassCommitRule):
    name = "local-leap"
    summary = "Fills the very sure masks, and the fairly sure ones near them."
    paper = (
        "Kong et al. (2025), Accelerating Diffusion LLM Inference via Local Determinism Propagation"
    )

    anchor: float = number_option(0.9, 0, 1, "The confidence that makes an anchor.")
    near: float = number_option(0.75, 0, 1, "The confidence that is enough near one.")
    radius: int = count_option(4, 0, 2**16, "How far an anchor reaches.")

    def choose(self, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
        anchors = [one.position for one in proposals if one.confidence >= self.anchor]
        return [
            one
            for one in proposals
            if one.confidence >= min(self.near, self.anchor)
            and any(abs(one.position - anchor) <= self.radius for anchor in anchors)
        ]
