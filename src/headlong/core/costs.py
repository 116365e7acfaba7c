"""What a pass costs on this machine, as learned from the passes themselves."""

import math

# Rows that a pass carries for free, for each byte of a weight. It is the ratio of a core's
# multiply-adds to its memory bandwidth, which is much the same on laptops and servers.
_FREE_ROWS_PER_BYTE = 4.0
# How sharply the cost turns from flat to rising.
_SHARPNESS = 2.5
# Variances of logarithms: of one timing, and of the drift in speed from one pass to the next.
_TIMING_NOISE = 0.1**2
_COMMON_DRIFT = 0.03**2
_OWN_DRIFT = 0.005**2
# One pass that stalls on a page fault or a busy neighbour says little about the next.
_LARGEST_SURPRISE = 0.3


class CostCurve:
    """A pass takes the longer of streaming the weights and computing its rows.

    The curve is a smooth maximum of those two. A Kalman filter tracks their logarithms, and takes
    most changes for a change in the machine's speed, which moves both alike.
    """

    def __init__(self, bytes_per_weight: float, head_share: float) -> None:
        self._context_row = 1.0 - head_share
        self._streaming = 1.0
        self._per_row = 1.0 / (_FREE_ROWS_PER_BYTE * bytes_per_weight)
        self._variances = (0.01, 0.0, 0.25)  # Streaming, their covariance, computing.
        self._timed = False

    def seconds(self, scored_rows: float, context_rows: float = 0) -> float:
        """Until a pass has been timed, only the ratios between these mean anything."""
        computing = self._per_row * (scored_rows + context_rows * self._context_row)
        return math.pow(self._streaming**_SHARPNESS + computing**_SHARPNESS, 1 / _SHARPNESS)

    def observe(self, scored_rows: int, context_rows: int, seconds: float) -> None:
        expected = self.seconds(scored_rows, context_rows)
        ratio = max(seconds, 1e-9) / expected
        if not self._timed:
            self._streaming *= ratio
            self._per_row *= ratio
            self._timed = True
            # The first pass is slow for reasons of its own, so the scale is still in doubt.
            self._drift(common=1.0, own=0.0)
            return
        self._drift(_COMMON_DRIFT, _OWN_DRIFT)
        streaming, both, computing = self._variances
        share = (self._streaming / expected) ** _SHARPNESS
        pull_streaming = streaming * share + both * (1 - share)
        pull_computing = both * share + computing * (1 - share)
        doubt = pull_streaming * share + pull_computing * (1 - share) + _TIMING_NOISE
        largest = max(_LARGEST_SURPRISE, 2 * math.sqrt(doubt))
        surprise = min(max(math.log(ratio), -largest), largest)
        self._streaming *= math.exp(surprise * pull_streaming / doubt)
        self._per_row *= math.exp(surprise * pull_computing / doubt)
        self._variances = (
            streaming - pull_streaming**2 / doubt,
            both - pull_streaming * pull_computing / doubt,
            min(computing - pull_computing**2 / doubt, 1.0),
        )

    def _drift(self, common: float, own: float) -> None:
        streaming, both, computing = self._variances
        self._variances = (streaming + common + own, both + common, computing + common + own)
