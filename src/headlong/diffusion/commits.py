"""Commit rules that use only the confidences of one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from headlong.core.method import Guarantee, count_option, number_option
from headlong.diffusion.rules import OnePassCommitRule
from headlong.diffusion.state import Proposal

FAST_DLLM = (
    "Wu et al. (2025), Fast-dLLM: Training-free Acceleration of Diffusion LLM by Enabling KV Cache "
    "and Parallel Decoding"
)


def above_threshold(threshold: float, proposals: Sequence[Proposal]) -> list[Proposal]:
    """If none is, the first."""
    return [one for one in proposals if one.confidence >= threshold] or list(proposals[:1])


@dataclass(frozen=True)
class Stepwise(OnePassCommitRule):
    name = "stepwise"
    guarantee = Guarantee.SAME_TOKENS
    summary = "The reference: each pass fills the block's most confident mask."

    def choose(self, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
        return proposals[:1]


@dataclass(frozen=True)
class TopK(OnePassCommitRule):
    name = "top-k"
    summary = "Each pass fills the k most confident masks, however low their confidence."

    k: int = count_option(4, 1, 2**16, "The masks that each pass fills.")

    def choose(self, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
        return proposals[: self.k]


@dataclass(frozen=True)
class Threshold(OnePassCommitRule):
    name = "threshold"
    summary = "Fills every mask whose confidence reaches a threshold."
    paper = FAST_DLLM

    confidence: float = number_option(0.9, 0, 1, "The lowest confidence that is filled.")

    def choose(self, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
        return above_threshold(self.confidence, proposals)


@dataclass(frozen=True)
class Factor(OnePassCommitRule):
    name = "factor"
    summary = "Fills the most masks n for which (n + 1)(1 - lowest confidence) is below f."
    paper = FAST_DLLM

    f: float = number_option(1.0, 0, 1e6, "The bound; a larger one fills more.")

    def choose(self, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
        counted = enumerate(proposals, 1)
        return [one for count, one in counted if (count + 1) * (1 - one.confidence) < self.f]


@dataclass(frozen=True)
class Frechet(OnePassCommitRule):
    name = "frechet"
    summary = (
        "Fills the most masks for which Fréchet's lower bound on all being right exceeds 1 minus "
        "their lowest confidence by delta."
    )
    paper = "Fast-dLLM++ (2026)"

    delta: float = number_option(0.25, -1, 1, "The least lead; a smaller one fills more.")

    def choose(self, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
        errors = [1 - one.confidence for one in proposals]
        leads = (
            max(0, 1 - total) - last for total, last in zip(accumulate(errors), errors, strict=True)
        )
        return proposals[: sum(lead > self.delta for lead in leads)]


@dataclass(frozen=True)
class LocalLeap(OnePassCommitRule):
    name = "local-leap"
    summary = "Fills the very confident masks, and the fairly confident ones near them."
    paper = (
        "Kong et al. (2025), Accelerating Diffusion LLM Inference via Local Determinism Propagation"
    )

    anchor: float = number_option(0.9, 0, 1, "The confidence that makes an anchor.")
    near: float = number_option(0.75, 0, 1, "The confidence that is enough near one.")
    radius: int = count_option(4, 0, 2**16, "The positions that count as near an anchor.")

    def choose(self, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
        anchors = [one.position for one in proposals if one.confidence >= self.anchor]
        return [
            one
            for one in proposals
            if one.confidence >= min(self.near, self.anchor)
            and any(abs(one.position - anchor) <= self.radius for anchor in anchors)
        ]
