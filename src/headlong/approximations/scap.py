"""The pruned model of SCAP in the target's place."""

from dataclasses import dataclass
from functools import partial

from headlong.approximations.base import ApproximatePasses, Approximation, StartPasses
from headlong.core.batch import ModelRunner, SequenceRows, Steps
from headlong.core.checks import MAX_COUNT
from headlong.core.request import Request
from headlong.kvcache.sequence import CachedSequence
from headlong.speculative.baselines.pruned import SCAP, Calibration, PruningOptions
from headlong.speculative.target import Target


@dataclass(frozen=True)
class Scap(PruningOptions, Approximation):
    name = "scap"
    summary = (
        "After the prompt, the feed-forward layers skip their inputs below calibrated thresholds. "
        "Inputs that follow a GELU are first centred on their median."
    )
    paper = SCAP

    def prepare(self, request: Request, target: Target) -> StartPasses:
        return partial(_Pruned, calibration=Calibration(self.name, self, request, target))


class _Pruned(ApproximatePasses):
    def __init__(self, sequence: CachedSequence, calibration: Calibration) -> None:
        super().__init__(sequence)
        self._calibration, sequence.serves_feature_drafters = calibration, False
        self._runner: ModelRunner | None = None

    def begin(self, answered: int) -> Steps[int]:
        if answered and self._runner is None:
            self._runner = yield from self._calibration.runner(self.sequence)
        return (yield from super().begin(answered))

    def advance(self, answered: int) -> int:
        return MAX_COUNT

    def altered(self, rows: SequenceRows) -> SequenceRows:
        if self._runner:
            rows.runner, rows.takes_turns = self._runner, True
        return rows
