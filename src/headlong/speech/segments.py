"""Cuts a window's tokens into segments at their timestamps, as Whisper's long form does."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from headlong.models.whisper import FRAMES_PER_POSITION


class TokenRun(NamedTuple):
    """A segment's tokens, and its times in frames from the start of its window."""

    tokens: list[int]
    start: int
    end: int


def split_window(
    tokens: Sequence[int], first_timestamp: int, frames: int
) -> tuple[list[TokenRun], int]:
    """The segments, and how many of the window's `frames` they cover.

    What follows the last whole segment is dropped, to be heard again in the next window.
    """

    def frame_of(token: int) -> int:
        return (token - first_timestamp) * FRAMES_PER_POSITION

    stamps = [token >= first_timestamp for token in tokens]
    cuts = [at for at in range(1, len(tokens)) if stamps[at - 1] and stamps[at]]
    if not cuts:
        times = [frame_of(token) for token in tokens if token >= first_timestamp]
        return [TokenRun(list(tokens), 0, (times and times[-1]) or frames)] * bool(tokens), frames
    # A last timestamp without its pair says that nobody speaks after it.
    is_whole = stamps[-2:] == [False, True]
    runs = [
        TokenRun(list(tokens[first:last]), frame_of(tokens[first]), frame_of(tokens[last - 1]))
        for first, last in pairwise([0, *cuts, *[len(tokens)] * is_whole])
    ]
    if not is_whole:
        runs[-1].tokens.append(tokens[cuts[-1]])
    return runs, frames if is_whole else runs[-1].end
