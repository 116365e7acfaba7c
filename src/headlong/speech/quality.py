"""Signs that a window holds no speech, or that its text has gone wrong."""

import zlib

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from headlong.core.batch import Floats

# Both are from Whisper's paper.
MIN_MEAN_LOGPROB = -1.0
MAX_COMPRESSION_RATIO = 2.4
FALLBACK_TEMPERATURES = 0.2, 0.4, 0.6, 0.8, 1.0
# A language that is less likely is detected again in the next window.
MIN_LANGUAGE_PROBABILITY = 0.5
# After a window that was sampled at this temperature, the next one does not see its text.
FORGETTING_TEMPERATURE = 0.5

# A syllable raises some band of so many mel bins for so many frames, which a click does not.
_BAND, _SYLLABLE = 16, 10
# No syllable lasts so many times as long, and a noise that sets in or swells does.
_BACKGROUND = 12
# Features count in steps of 40 decibels. Hiss and hum rise by about 4. Speech that is 10 below
# white noise, which no Whisper up to small can follow, still rises by over 5.
_MIN_RISE = 5 / 40


def first_syllable(features: Floats) -> int | None:
    """The first of [frames, mel bins] at which something rises and falls as a syllable does."""
    times, bands = len(features) // _SYLLABLE, features.shape[1] // _BAND
    if not bands:
        return 0
    if times < 2:
        return None
    tiles = features[: times * _SYLLABLE, : bands * _BAND].reshape(times, _SYLLABLE, bands, _BAND)
    levels, span = np.median(tiles.mean(axis=3), axis=1), min(times, _BACKGROUND)
    # A morphological opening: the highest floor of any span that includes this time.
    floors = sliding_window_view(levels, span, axis=0).min(axis=2)
    padded = np.pad(floors, ((span - 1, span - 1), (0, 0)), "edge")
    background = sliding_window_view(padded, span, axis=0).max(axis=2)
    rising = np.flatnonzero((levels - background).max(axis=1) >= _MIN_RISE)
    return int(rising[0]) * _SYLLABLE if len(rising) else None


def max_tokens(frames: int) -> int:
    """More than any speech of so many frames takes: 50 a second."""
    return 20 + frames // 2


def compression_ratio(text: str) -> float:
    return len(encoded := text.encode()) / len(zlib.compress(encoded))
