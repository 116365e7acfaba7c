"""Whisper's log-mel spectrogram of a whole recording. A long one waits in a temporary file."""

import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from headlong.core.batch import Floats, Tokens
from headlong.core.errors import HeadlongError
from headlong.speech.audio import SAMPLE_RATE

HOP = 160
FRAMES_A_SECOND = SAMPLE_RATE // HOP
_WINDOW = 400
_HANN = np.hanning(_WINDOW + 1)[:-1].astype(np.float32)
# Of the power's logarithm to base 10: its least value, and how far it may be below its highest.
_MIN_LOG, _RANGE = -10.0, 8.0
_MAX_BYTES_IN_MEMORY = 2**21


class Spectrogram:
    """Every frame depends on the loudest one, so all are computed before any is used."""

    def __init__(self, mel_bins: int, window_frames: int) -> None:
        self._bins, self.window_frames = mel_bins, window_frames
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        self._peak = _MIN_LOG
        self.samples = 0

    def fill(self, blocks: Iterable[Floats]) -> None:
        """Frames are centred, by reflection at both ends. A short clip is padded to one window."""
        half, pending, started = _WINDOW // 2, np.zeros(0, np.float32), False
        for block in blocks:
            self.samples += len(block)
            pending = np.concatenate([pending, block])
            if len(pending) > 2 * _WINDOW:
                pending = pending if started else np.pad(pending, (half, 0), "reflect")
                # Enough stays to be reflected.
                pending, started = self._add(pending, (len(pending) - _WINDOW) // HOP), True
        padding = max(0, self.window_frames * HOP - self.samples)
        pending = np.pad(np.pad(pending, (0, padding)), (half * (not started), half), "reflect")
        # The last frame is dropped.
        self._add(pending, (len(pending) - _WINDOW) // HOP)

    @property
    def frames(self) -> int:
        """Without the padding."""
        return self.samples // HOP

    @property
    def seconds(self) -> float:
        return self.samples / SAMPLE_RATE

    def window(self, first: int) -> Floats:
        """[frames, mel bins], with zeros after the last frame."""
        self._file.seek(first * self._bins * 4)
        stored = np.frombuffer(self._file.read(self.window_frames * self._bins * 4), np.float32)
        features = np.zeros((self.window_frames, self._bins), np.float32)
        features.ravel()[: len(stored)] = (np.maximum(stored, self._peak - _RANGE) + 4) / 4
        return features

    def close(self) -> None:
        with suppress(OSError):  # It tries a failed write again.
            self._file.close()

    def _add(self, samples: Floats, count: int) -> Floats:
        """Stores so many frames, and returns the samples from where the next starts."""
        logs = np.full((count, self._bins), _MIN_LOG, np.float32)
        # Most of a short clip's window is padding.
        sounding = min(count, -(-len(np.trim_zeros(samples, "b")) // HOP))
        frames = sliding_window_view(samples, _WINDOW)[::HOP][:sounding]
        spectrum = np.fft.rfft(frames * _HANN)
        power = np.square(spectrum.real) + np.square(spectrum.imag)
        # Not a product of matrices: the threads of BLAS would go on spinning beside ours.
        bins, weights, starts = _mel_filters(self._bins)
        mel = np.add.reduceat(power.T[bins] * weights[:, None], starts)
        logs[:sounding] = np.log10(np.maximum(mel, 10**_MIN_LOG)).T
        self._peak = max(self._peak, float(logs.max(initial=_MIN_LOG)))
        try:
            self._file.write(logs.tobytes())
            self._file.flush()
        except OSError as error:
            raise HeadlongError(
                f"Cannot keep the recording's spectrogram in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder with room for it."
            ) from None
        return samples[count * HOP :]


@cache
def _mel_filters(count: int) -> tuple[Tokens, Floats, Tokens]:
    """Slaney's triangles of equal area: their bins and weights end to end, and where each starts.

    His scale has 15 equal steps up to 1 kHz, and then 27 for each factor of 6.4.
    """
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / step, count + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))[:, None]
    low, middle, high = corners[:-2], corners[1:-1], corners[2:]
    hertz = np.fft.rfftfreq(_WINDOW, 1 / SAMPLE_RATE)
    slopes = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    filters = np.maximum(slopes, 0) * 2 / (high - low)
    # The first bin's weight is zero. With it no filter is empty, which reduceat cannot take.
    rows, bins = np.nonzero((filters > 0) | (hertz == 0))
    return bins, filters[rows, bins].astype(np.float32), np.searchsorted(rows, range(count))
