"""Seeded sampling that drafts cannot change.

The token is the argmax of the logits plus Gumbel noise, and the noise is a function of the seed,
the position in the answer and the token's id. No generator state is used up, so it does not matter
how many rows were scored, or in which order.
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from headlong.core.batch import Floats, Tokens

Doubles = npt.NDArray[np.float64]

_GOLDEN = 0x9E3779B97F4A7C15
_WORD = 2**64
# A nucleus is usually this small, which saves sorting the whole vocabulary.
_LIKELY_NUCLEUS = 512


def _scramble(words: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """SplitMix64's output function."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def gumbel_noise(seed: int, position: int, tokens: Tokens) -> Doubles:
    key = _scramble(np.array([(seed + _GOLDEN) % _WORD], np.uint64))
    key = _scramble(key + np.uint64((position + 1) * _GOLDEN % _WORD))
    words = _scramble(key + (tokens.astype(np.uint64) + np.uint64(1)) * np.uint64(_GOLDEN))
    uniform = ((words >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52
    noise: Doubles = -np.log(-np.log(uniform))
    return noise


def likeliest(values: Doubles | Floats, count: int) -> Tokens:
    """The indices of the `count` highest values, highest first; among equals the lowest index."""
    threshold = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    indices = np.flatnonzero(values >= threshold)
    return indices[np.argsort(-values[indices], kind="stable")[:count]]


def log_softmax(logits: Doubles | Floats) -> Doubles:
    """One of them must be finite."""
    shifted = logits.astype(np.float64) - logits.max()
    normalised: Doubles = shifted - np.log(np.exp(shifted).sum())
    return normalised


def softmax(logits: Doubles | Floats) -> Doubles:
    weights = np.exp(logits.astype(np.float64) - logits.max())
    probs: Doubles = weights / weights.sum()
    return probs


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int

    def sample(self, logits: Floats, position: int) -> int:
        tokens, scaled = self.candidates(logits)
        return int(tokens[np.argmax(scaled + gumbel_noise(self.seed, position, tokens))])

    def candidates(self, logits: Floats) -> tuple[Tokens, Doubles]:
        """The tokens that pass the filters, with their log-probabilities up to a constant."""
        with np.errstate(over="ignore"):
            scaled = (logits.astype(np.float64) - logits.max()) / self.temperature
        tokens = np.arange(len(scaled))
        if self.top_k:
            tokens = likeliest(scaled, self.top_k)
            scaled = scaled[tokens]
        if self.top_p < 1:
            kept = self._nucleus(scaled)
            tokens, scaled = tokens[kept], scaled[kept]
        if self.min_p:
            kept = np.flatnonzero(scaled >= np.log(self.min_p))
            tokens, scaled = tokens[kept], scaled[kept]
        return tokens, scaled

    def _nucleus(self, scaled: Doubles) -> Tokens:
        weights = np.exp(scaled)
        wanted = self.top_p * weights.sum()
        for count in (_LIKELY_NUCLEUS, len(scaled)):
            indices = likeliest(scaled, count)
            mass = np.cumsum(weights[indices])
            if mass[-1] >= wanted:
                break
        return indices[: np.searchsorted(mass, wanted) + 1]
