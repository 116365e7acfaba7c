"""The times of words, by dynamic time warping of the decoder's cross-attention, as in Whisper."""

import unicodedata
from codecs import getincrementaldecoder
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from headlong.core.batch import Floats, Tokens
from headlong.speech.transcript import TimedWord

# These are written without spaces, so each character is a word.
_UNSPACED = {"ja", "lo", "my", "th", "yue", "zh"}
_MEDIAN_WIDTH = 7
# A word that seems more than twice as long as a usual one has taken in the pause before it.
_MAX_USUAL_SECONDS = 0.7


class AlignedToken(NamedTuple):
    text: bytes
    start: float
    end: float
    probability: float


def first_positions(logits: Floats, rows: slice) -> Tokens:
    """Where the attention of each of these rows begins, from [heads, rows, positions] of logits."""
    total = np.zeros_like(logits[0, rows])
    for head in logits:
        weights = np.exp(head - head.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        spread = np.maximum(weights.std(axis=0), np.finfo(np.float32).tiny)
        total += _median_filtered((weights[rows] - weights.mean(axis=0)) / spread)
    return _warp(-total)


def _median_filtered(values: Floats) -> Floats:
    """Along the rows. Each round of a bubble sort takes out the largest of what is left."""
    half, count = _MEDIAN_WIDTH // 2, values.shape[1]
    if count <= half:
        return values
    padded = np.pad(values, ((0, 0), (half, half)), "reflect")
    left = [padded[:, at : at + count] for at in range(_MEDIAN_WIDTH)]
    for _ in range(half + 1):
        largest = left.pop()
        for at, other in enumerate(left):
            left[at], largest = np.minimum(other, largest), np.maximum(other, largest)
    return largest


def _warp(costs: Floats) -> Tokens:
    """For each row, the first column of the cheapest path that goes right, down, or both."""
    rows, columns = costs.shape
    # A path enters a row at some column and runs along it, so a running minimum finds the best.
    totals = np.full((rows + 1, columns + 1), np.inf)
    totals[0, 0] = 0
    for row, own in enumerate(costs):
        sums = np.cumsum(own, dtype=np.float64)
        entering = np.minimum(totals[row, :-1], totals[row, 1:])
        totals[row + 1, 1:] = sums + np.minimum.accumulate(entering - (sums - own))
    firsts, row, column = np.zeros(rows, np.intp), rows, columns
    while row and column:
        firsts[row - 1] = column - 1
        both, down, right = (
            totals[row - 1, column - 1],
            totals[row - 1, column],
            totals[row, column - 1],
        )
        if right <= min(both, down):
            column -= 1
        else:
            row, column = row - 1, column - int(both <= down)
    return firsts


def timed_words(tokens: Sequence[AlignedToken], language: str) -> list[TimedWord]:
    """Of one segment. Punctuation joins its word, and its time, which is a pause, does not."""
    words = []
    for parts in _grouped(list(_characters(tokens)), language in _UNSPACED):
        spoken = [token for text, run in parts if not _is_mark(text) for token in run]
        spoken = spoken or [token for _, run in parts for token in run]
        text, probability = "".join(t for t, _ in parts), fmean(t.probability for t in spoken)
        words.append((text, spoken[0].start, spoken[-1].end, probability))
    lengths = [end - start for _, start, end, _ in words if end > start]
    longest = 2 * min(median(lengths or [0]), _MAX_USUAL_SECONDS)
    if len(lengths) < 3:
        longest = 2 * _MAX_USUAL_SECONDS
    return [
        TimedWord(
            text=text,
            start=round(max(start, end - longest) if at == 0 else start, 2),
            end=round(end, 2),
            probability=probability,
        )
        for at, (text, start, end, probability) in enumerate(words)
    ]


_Part = tuple[str, list[AlignedToken]]


def _characters(tokens: Sequence[AlignedToken]) -> Iterator[_Part]:
    """The shortest runs of tokens that hold whole characters."""
    decoder, text, run = getincrementaldecoder("utf-8")("replace"), "", []
    for at, token in enumerate(tokens, 1):
        text += decoder.decode(token.text, final=at == len(tokens))
        run.append(token)
        if not decoder.getstate()[0]:
            yield text, run
            text, run = "", []


def _grouped(parts: Sequence[_Part], unspaced: bool) -> list[list[_Part]]:
    words: list[list[_Part]] = []
    for part in parts:
        text = part[0]
        before = words[-1][-1][0] if words else ""
        in_latin = text[:1].isascii() and before[-1:].isascii()
        starts = text[:1].isspace() or (unspaced and not in_latin and not _is_mark(text))
        if not words or (starts and not all(_is_mark(one) for one, _ in words[-1])):
            words.append([])
        words[-1].append(part)
    # A mark after a space, as in French, has no word to open.
    if len(words) > 1 and all(_is_mark(text) for text, _ in words[-1]):
        words[-2:] = [words[-2] + words[-1]]
    return words


def _is_mark(text: str) -> bool:
    return all(one.isspace() or unicodedata.category(one).startswith("P") for one in text)
