"""Commit rules that try several branches in one pass, and go on from the most promising."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from headlong.core.batch import Steps
from headlong.core.method import count_option, number_option
from headlong.diffusion.commits import above_threshold
from headlong.diffusion.rules import CommitRule, Filling
from headlong.diffusion.state import DenoisingState, Proposal, Proposals
from headlong.search.context import RequestContext

# What a position further right counts for, in confidence, when one is chosen to explore.
_LATER_BONUS = 0.001


@dataclass(frozen=True)
class Lopa(CommitRule):
    name = "lopa"
    summary = (
        "Fills by threshold, then scores branches that each fill one more mask, in one pass. Keeps "
        "the branch whose remaining masks are most confident on average."
    )
    paper = "Xu et al. (2025), LoPA: Scaling dLLM Inference via Lookahead Parallel Decoding"
    has_branches = True

    confidence: float = number_option(0.9, 0, 1, "The lowest confidence that is filled.")
    branches: int = count_option(4, 1, 64, "The branches in a pass.")

    def states(self) -> int:
        return self.branches

    def start(self, context: RequestContext) -> Filling:
        return self._fill

    def _fill(self, canvas: DenoisingState) -> Steps[None]:
        predicted: Proposals = {}
        while not canvas.done:
            if not canvas.ranked(predicted):
                (predicted,) = yield from canvas.look()
            block, proposals = canvas.block, canvas.ranked(predicted)
            confident = above_threshold(self.confidence, proposals)
            rest = proposals[len(confident) :]
            canvas.fill(confident, predicted)
            predicted = {}
            # A stop rule may have filled or cut some of them.
            still_open = canvas.masks(span=block) == sorted(one.position for one in rest)
            if len(rest) > 1 and still_open and not canvas.done:
                extras = [[], *([one] for one in rest[: self.branches - 1])]
                outcomes = yield from canvas.look([canvas.with_filled(extra) for extra in extras])
                means = [fmean(p.confidence for p in canvas.ranked(one)) for one in outcomes]
                best = means.index(max(means))
                canvas.put(extras[best])
                canvas.publish()
                predicted = outcomes[best]


@dataclass(frozen=True)
class ExploreThenExploit(CommitRule):
    name = "ete"
    summary = (
        "Explore, then exploit: fills by threshold across several blocks. Where confidence is low, "
        "it tries a few masks in one pass and keeps the one that makes the most others confident. "
        "The defaults are ours."
    )
    paper = (
        "Fu et al. (2025), From Bits to Rounds: Parallel Decoding with Exploration for Diffusion "
        "Language Models"
    )
    needs_exact_keys = has_branches = True

    confidence: float = number_option(0.9, 0, 1, "The lowest confidence that is filled.")
    steps: int = count_option(4, 1, 2**16, "The steps after which the next block opens.")
    unsure: float = number_option(0.5, 0, 1, "It explores below this mean confidence.")
    masks: int = count_option(4, 1, 2**16, "It explores only in a block with more masks.")
    trials: int = count_option(3, 1, 64, "The masks that it tries.")
    aim: float = number_option(0.2, 0, 1, "The confidence of a mask that is most worth trying.")
    alpha: float = number_option(1.0, 0, 1e6, "The weight of a trial's own log-confidence.")

    def states(self) -> int:
        return self.trials

    def start(self, context: RequestContext) -> Filling:
        return self._fill

    def _fill(self, canvas: DenoisingState) -> Steps[None]:
        newest, opened_at, predicted, length = range(0), 0, None, canvas.block_length
        while not canvas.done:
            spent = canvas.steps - opened_at >= self.steps and newest.stop < canvas.end
            if spent or canvas.block.start >= newest.stop:
                first = max(newest.stop, canvas.block.start)
                newest, opened_at = range(first, first + length), canvas.steps
                predicted = None
            span = range(canvas.block.start, min(newest.stop, canvas.end))
            if predicted is None or not canvas.ranked(predicted, span):
                (predicted,) = yield from canvas.look(span=span)
            firsts = range(span.start, span.stop, length)
            blocks = [canvas.ranked(predicted, range(at, at + length)) for at in firsts]
            chosen = [one for block in blocks for one in above_threshold(self.confidence, block)]
            canvas.fill(chosen, predicted)
            predicted, still_open = None, set(canvas.masks())
            rest = [one for one in blocks[-1] if one.position in still_open]
            unsure = len(rest) > self.masks and fmean(p.confidence for p in rest) < self.unsure
            if unsure and not canvas.done:
                span = range(canvas.block.start, span.stop)
                predicted = yield from self._explore(canvas, rest, span)

    def _explore(
        self, canvas: DenoisingState, rest: Sequence[Proposal], span: range
    ) -> Steps[Proposals]:
        tried = sorted(rest, key=lambda p: abs(p.confidence - self.aim) - _LATER_BONUS * p.position)
        del tried[self.trials :]
        outcomes = yield from canvas.look([canvas.with_filled([one]) for one in tried], span)
        values = []
        for one, after in zip(tried, outcomes, strict=True):
            confidences = (p.confidence for p in canvas.ranked(after, span))
            gain = math.log1p(sum(c for c in confidences if c >= self.confidence))
            values.append(self.alpha * math.log(max(one.confidence, 1e-30)) + gain)
        best = values.index(max(values))
        canvas.put([tried[best]])
        canvas.publish()
        return outcomes[best]
