"""Subtitles in SRT and WebVTT."""

import html
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

# Broadcasters allow two lines of this length, for at most so long.
_LINE, _MAX_SECONDS = 42, 7.0
_CLAUSE_ENDS = tuple(".,;:?!。、，；：？！،؟।")  # noqa: RUF001
# Players skip a cue that lasts no time.
_MIN_MILLISECONDS = 20
# SRT has no escapes. A word joiner, which is invisible, keeps these from being read as markup.
_JOINER = "\N{WORD JOINER}"
_SRT_MARKUP = {"<": f"<{_JOINER}", "{": f"{{{_JOINER}", "\\": f"\\{_JOINER}", "->": f"-{_JOINER}>"}


class Cue(NamedTuple):
    text: str
    start: float
    end: float


def cues_of_words(words: Sequence[Cue]) -> Iterator[Cue]:
    """Halves a segment until each part can be read, near its middle and at a clause if it can."""
    text, start, end = "".join(word.text for word in words), words[0].start, words[-1].end
    # Scripts without spaces have wide characters, and come as one line.
    fits = len(lines := _lines(text)) <= 2 and all(len(line) <= _LINE for line in lines)
    if len(words) == 1 or (fits and end - start <= _MAX_SECONDS):
        yield Cue(text, start, end)
        return

    def badness(cut: int) -> float:
        return abs(cut / len(words) - 0.5) - 0.3 * words[cut - 1].text.endswith(_CLAUSE_ENDS)

    cut = min(range(1, len(words)), key=badness)
    yield from cues_of_words(words[:cut])
    yield from cues_of_words(words[cut:])


def as_srt(cues: Iterable[Cue]) -> str:
    blocks = []
    for number, (times, text) in enumerate(_timed(cues, ","), 1):
        for markup, plain in _SRT_MARKUP.items():
            text = text.replace(markup, plain)  # noqa: PLW2901
        blocks.append(f"{number}\n{times}\n{text}\n\n")
    return "".join(blocks)


def as_vtt(cues: Iterable[Cue]) -> str:
    blocks = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _timed(cues, "."))
    return "WEBVTT\n\n" + "".join(blocks)


def _timed(cues: Iterable[Cue], decimal: str) -> Iterator[tuple[str, str]]:
    """Each one's line of times, and its lines of text. No two overlap."""
    end = 0
    for cue in cues:
        if lines := _lines(cue.text):
            start = max(end, round(cue.start * 1000))
            end = max(start + _MIN_MILLISECONDS, round(cue.end * 1000))
            yield f"{_clock(start, decimal)} --> {_clock(end, decimal)}", "\n".join(lines)


def _lines(text: str) -> list[str]:
    """A blank line would end the cue. Without spaces, only the player knows where to break."""
    plain = " ".join(text.replace("\0", "").split())
    return textwrap.wrap(plain, _LINE, break_long_words=False, break_on_hyphens=False)


def _clock(milliseconds: int, decimal: str) -> str:
    seconds = milliseconds // 1000
    whole = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{whole}{decimal}{milliseconds % 1000:03}"
