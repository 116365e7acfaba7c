"""Signs that a window holds no speech, or that its text has gone wrong."""

import zlib

import numpy as np

from headlong.core.batch import Floats

# Both are from Whisper's paper.
MIN_MEAN_LOGPROB = -1.0
MAX_COMPRESSION_RATIO = 2.4
FALLBACK_TEMPERATURES = 0.2, 0.4, 0.6, 0.8, 1.0
# After a window that was sampled at this temperature, the next one does not see its text.
FORGETTING_TEMPERATURE = 0.5

# A syllable lasts about so many frames, and raises some band of so many bins.
_SYLLABLE, _BAND = 10, 16
# Features count in steps of 40 decibels. The weakest speech that Whisper follows rises by more.
_MIN_RISE = 4 / 40


def is_steady(features: Floats) -> bool:
    """Whether [frames, mel bins] sound the same throughout, as silence, hiss and hum do."""
    times, bands = len(features) // _SYLLABLE, features.shape[1] // _BAND
    if times < 2 or not bands:
        return True
    tiles = features[: times * _SYLLABLE, : bands * _BAND].reshape(times, _SYLLABLE, bands, _BAND)
    levels = tiles.mean(axis=(1, 3))
    return bool((levels.max(axis=0) - np.quantile(levels, 0.25, axis=0)).max() < _MIN_RISE)


def compression_ratio(text: str) -> float:
    return len(encoded := text.encode()) / len(zlib.compress(encoded))
