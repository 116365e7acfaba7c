"""Commit rules that try several fillings in one pass, and go on from the most promising."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from headlong.core.batch import Steps
from headlong.core.method import count_option, number_option
from headlong.diffusion.commits import surer_than
from headlong.diffusion.rules import CommitRule, Filling, Proposal, Reading
from headlong.diffusion.state import DenoisingState
from headlong.search.context import RequestContext

# What a position further right counts for, in confidence, when one is chosen to explore.
_LATER_BONUS = 0.001


@dataclass(frozen=True)
class Lopa(CommitRule):
    name = "lopa"
    summary = (
        "Beside the filling by threshold, tries others that each fill one more of the next surest "
        "masks. The one whose other masks are then surest on average stays, and its pass is reused."
    )
    paper = "Xu et al. (2025), LoPA: Scaling dLLM Inference via Lookahead Parallel Decoding"
    has_branches = True

    confidence: float = number_option(0.9, 0, 1, "The threshold.")
    branches: int = count_option(4, 1, 64, "The fillings in a pass.")

    def states(self) -> int:
        return self.branches

    def start(self, context: RequestContext) -> Filling:
        return self._fill

    def _fill(self, denoising: DenoisingState) -> Steps[None]:
        reading: Reading = {}
        while not denoising.done:
            if not denoising.ranked(reading):
                (reading,) = yield from denoising.look()
            block, proposals = denoising.block, denoising.ranked(reading)
            sure = surer_than(self.confidence, proposals)
            rest = proposals[len(sure) :]
            denoising.fill(sure, reading)
            reading = {}
            if (
                len(rest) > 1
                and not denoising.done
                and denoising.masks(span=block) == sorted(p.position for p in rest)
            ):
                extras = [[], *([one] for one in rest[: self.branches - 1])]
                readings = yield from denoising.look([denoising.plus(extra) for extra in extras])
                sureness = [fmean(p.confidence for p in denoising.ranked(one)) for one in readings]
                best = sureness.index(max(sureness))
                denoising.put(extras[best])
                denoising.publish()
                reading = readings[best]


@dataclass(frozen=True)
class ExploreThenExploit(CommitRule):
    name = "ete"
    summary = (
        "Explore, then exploit: fills by threshold in all open blocks, and opens the next block "
        "after a few steps. Where a block is unsure, it tries the masks of middling confidence in "
        "one pass, and keeps the one that makes the most others sure. The defaults are ours."
    )
    paper = (
        "Fu et al. (2025), From Bits to Rounds: Parallel Decoding with Exploration for Diffusion "
        "Language Models"
    )
    needs_exact_keys = has_branches = True

    confidence: float = number_option(0.9, 0, 1, "The threshold.")
    steps: int = count_option(4, 1, 2**16, "The steps after which the next block opens.")
    unsure: float = number_option(0.5, 0, 1, "It explores below this mean confidence.")
    masks: int = count_option(
        4, 1, 2**16, "It explores only with more masks than this in the block."
    )
    trials: int = count_option(3, 1, 64, "The masks that it tries.")
    aim: float = number_option(0.2, 0, 1, "The confidence of a mask that is most worth trying.")
    alpha: float = number_option(1.0, 0, 1e6, "The weight of a trial's own log-confidence.")

    def states(self) -> int:
        return self.trials

    def start(self, context: RequestContext) -> Filling:
        return self._fill

    def _fill(self, denoising: DenoisingState) -> Steps[None]:
        newest, opened_at, reading = range(0), 0, None
        while not denoising.done:
            spent = denoising.steps - opened_at >= self.steps and newest.stop < denoising.end
            if spent or denoising.block.start >= newest.stop:
                first = max(newest.stop, denoising.block.start)
                newest, opened_at = range(first, first + denoising.block_length), denoising.steps
                reading = None
            span = range(denoising.block.start, min(newest.stop, denoising.end))
            if reading is None or not denoising.ranked(reading, span):
                (reading,) = yield from denoising.look(span=span)
            firsts = range(span.start, span.stop, denoising.block_length)
            blocks = [
                denoising.ranked(reading, range(at, at + denoising.block_length)) for at in firsts
            ]
            denoising.fill(
                [one for block in blocks for one in surer_than(self.confidence, block)], reading
            )
            reading, still_open = None, set(denoising.masks())
            rest = [one for one in blocks[-1] if one.position in still_open]
            if (
                len(rest) > self.masks
                and not denoising.done
                and fmean(p.confidence for p in rest) < self.unsure
            ):
                reading = yield from self._explore(
                    denoising, rest, range(denoising.block.start, span.stop)
                )

    def _explore(
        self, denoising: DenoisingState, rest: Sequence[Proposal], span: range
    ) -> Steps[Reading]:
        tried = sorted(rest, key=lambda p: abs(p.confidence - self.aim) - _LATER_BONUS * p.position)
        readings = yield from denoising.look(
            [denoising.plus([one]) for one in tried[: self.trials]], span
        )
        worths = [
            self.alpha * math.log(max(one.confidence, 1e-30))
            + math.log1p(
                sum(
                    p.confidence
                    for p in denoising.ranked(after, span)
                    if p.confidence >= self.confidence
                )
            )
            for one, after in zip(tried, readings, strict=False)
        ]
        best = worths.index(max(worths))
        denoising.put([tried[best]])
        denoising.publish()
        return readings[best]
