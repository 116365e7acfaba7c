"""What a pass costs on this machine, as learned from the passes themselves."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Rows that a pass carries for free, for each byte of a weight. It is the ratio of a core's
# multiply-adds to its memory bandwidth, which is much the same on laptops and servers.
_FREE_ROWS_PER_BYTE = 4.0
# Variances of logarithms: of one timing, and of the drift in speed from one pass to the next.
_TIMING_NOISE = 0.1**2
_COMMON_DRIFT = 0.03**2
_OWN_DRIFT = 0.005**2
# One pass that stalls on a page fault or a busy neighbour says little about the next.
_MAX_INNOVATION = 0.3
# Passes of up to this many rows each learn their own departure from the curve, at this rate.
_STEPPED_ROWS = 32
_STEP_RATE = 0.2
_STEP_KEPT = 0.9
_FADE_PASSES = 64
# Neighbouring tokens choose many of the same experts: n rows count as n to about this power.
_USUAL_DIVERSITY, _DIVERSITY_RATE = 0.8, 0.1


class ExpertCosts:
    """A mixture's pass reads each expert that any of its rows chose."""

    def __init__(self, experts: int, active: int, share: float) -> None:
        """`share` is the experts' share of the bytes that one row reads."""
        self._missed = 1 - active / experts
        self._shared, self._all = 1 - share, share * experts / active
        self._diversity = _USUAL_DIVERSITY

    def touched(self, rows: float) -> float:
        """The share of a layer's experts."""
        return float(1 - self._missed ** (max(rows, 1) ** self._diversity))

    def reading(self, rows: float) -> float:
        """The bytes that so many rows read, over those of one."""
        return self._shared + self._all * self.touched(rows)

    def observe(self, rows: int, touched: float) -> None:
        if rows > 1 and touched < 1 and self._missed:
            independent = max(math.log(1 - touched, self._missed), 1)
            diversity = min(math.log(independent, rows), 1)
            self._diversity += (diversity - self._diversity) * _DIVERSITY_RATE


class KeyCosts(NamedTuple):
    """What one more key costs: as shares of the weights' bytes, and of a row's multiply-adds."""

    reading: float = 0.0
    computing: float = 0.0


NO_KEY_COSTS = KeyCosts()


@dataclass
class _Lengths:
    """Of the sequences in a pass."""

    count: int = 1
    mean: float = 0.0


class CostCurve:
    """A pass takes the longer of streaming the weights and computing its rows.

    The curve is a smooth maximum of those two. A Kalman filter tracks their logarithms, and takes
    most changes for a change in the machine's speed, which moves both alike. Kernels work in
    tiles of rows, so the real cost has steps: small passes also learn a factor for each row count.
    In a mixture, more rows also stream more experts. Both terms grow with the keys that the pass
    attends to.
    """

    def __init__(
        self,
        bytes_per_weight: float,
        head_share: float,
        free_rows: float | None = None,
        experts: ExpertCosts | None = None,
        keys: KeyCosts = NO_KEY_COSTS,
    ) -> None:
        self.experts = experts
        self._keys, self._lengths, self._max_keys = keys, _Lengths(), math.inf
        self._context_row = 1.0 - head_share
        self._streaming = 1.0
        self._per_row = 1.0 / (free_rows or _FREE_ROWS_PER_BYTE * bytes_per_weight)
        self._variances = (0.01, 0.0, 0.25)  # Streaming, their covariance, computing.
        self._passes = 0
        self._steps = dict.fromkeys(range(2, _STEPPED_ROWS + 1), 1.0)
        self._excluded = 0.0

    def scaled(
        self,
        streaming: float,
        per_row: float,
        experts: ExpertCosts | None = None,
        max_keys: float | None = None,
    ) -> "CostCurve":
        """A prior for the curve of a cheaper model, whose costs are these shares of ours.

        With `max_keys` it attends as dearly as we do, to no more keys than that.
        """
        curve = CostCurve(1.0, 1.0 - self._context_row, experts=experts, keys=self._keys)
        curve._streaming, curve._per_row = self._streaming * streaming, self._per_row * per_row
        curve._lengths = self._lengths
        if max_keys is not None:
            curve._keys = KeyCosts(self._keys.reading / streaming, self._keys.computing / per_row)
            curve._max_keys = max_keys
        return curve

    def attend(self, sequences: int, mean_length: float) -> None:
        """From now on it prices passes over such sequences, and so do the curves made from it."""
        self._lengths.count, self._lengths.mean = sequences, mean_length

    @property
    def timed(self) -> bool:
        """Whether its seconds are the clock's."""
        return self._passes > 0

    def excuse(self, seconds: float) -> None:
        """This much of the pass that is being timed went to something else."""
        self._excluded += seconds

    def seconds(self, scored_rows: int, context_rows: int = 0) -> float:
        """Until a pass has been timed, only the ratios between these mean anything."""
        step = 1.0 if context_rows else self._steps.get(scored_rows, 1.0)
        return self.smooth_seconds(scored_rows, context_rows) * step

    def smooth_seconds(self, scored_rows: int, context_rows: int = 0) -> float:
        rows = scored_rows + context_rows
        weighed = scored_rows + context_rows * self._context_row + rows * self._attending()
        return math.hypot(self._reading(rows), self._per_row * weighed)

    def _attending(self) -> float:
        return self._keys.computing * min(self._lengths.mean, self._max_keys)

    def _reading(self, rows: int) -> float:
        keys = min(self._lengths.mean, self._max_keys) * min(self._lengths.count, rows)
        weights = self.experts.reading(rows) if self.experts else 1.0
        return self._streaming * (weights + self._keys.reading * keys)

    def terms(
        self, requests: int, most_rows: int, scale: float = 1.0
    ) -> tuple[Sequence[float], float]:
        """`smooth_seconds` for n rows of each request is hypot(first[n - 1], n * second).

        The last entry of `first` also serves any further rows.
        """
        counts = range(1, most_rows + 1 if self.experts else 2)
        per_row = self._per_row * (1 + self._attending())
        return [scale * self._reading(n * requests) for n in counts], scale * per_row * requests

    def start_timing(self) -> float:
        self._excluded = 0.0
        return time.perf_counter()

    def observe(self, scored_rows: int, context_rows: int, seconds: float, passes: int = 1) -> None:
        """So many passes, each of about these rows, took this long together."""
        expected = self.seconds(scored_rows, context_rows)
        ratio = max(seconds - self._excluded, 1e-9) / passes / expected
        if not self._passes:
            self._streaming *= ratio
            self._per_row *= ratio
            self._passes = 1
            # The first pass is slow for reasons of its own, so the scale is still uncertain.
            self._drift(common=1.0, own=0.0)
            return
        self._drift(_COMMON_DRIFT, _OWN_DRIFT)
        streaming, both, computing = self._variances
        reading = self._reading(scored_rows + context_rows)
        share = (reading / self.smooth_seconds(scored_rows, context_rows)) ** 2
        cov_streaming = streaming * share + both * (1 - share)
        cov_computing = both * share + computing * (1 - share)
        variance = cov_streaming * share + cov_computing * (1 - share) + _TIMING_NOISE
        largest = max(_MAX_INNOVATION, 2 * math.sqrt(variance))
        innovation = min(max(math.log(ratio), -largest), largest)
        self._streaming *= math.exp(innovation * cov_streaming / variance)
        self._per_row *= math.exp(innovation * cov_computing / variance)
        if not context_rows and scored_rows in self._steps:
            unexplained = innovation * _TIMING_NOISE / variance
            self._steps[scored_rows] *= math.exp(_STEP_RATE * unexplained)
        self._passes += 1
        if self._passes % _FADE_PASSES == 0:
            # Factors fade, so that a row count that was once unlucky is tried again.
            self._steps = {rows: step**_STEP_KEPT for rows, step in self._steps.items()}
        self._variances = (
            streaming - cov_streaming**2 / variance,
            both - cov_streaming * cov_computing / variance,
            min(computing - cov_computing**2 / variance, 1.0),
        )

    def _drift(self, common: float, own: float) -> None:
        streaming, both, computing = self._variances
        self._variances = (streaming + common + own, both + common, computing + common + own)
