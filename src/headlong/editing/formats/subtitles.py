"""SRT and WebVTT. A sentence may run over several cues, whose times stay between its words."""

import html
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pysubs2

from headlong.core.errors import HeadlongError
from headlong.editing.blocks import Excerpt, ProseBlock, Span, Syntax, apart
from headlong.editing.formats.base import Format
from headlong.editing.formats.html import entities
from headlong.editing.words import MarkupRole, line_starts, split_lines

_TIME = r"(?:(\d{1,4}):)?(\d\d?):(\d\d?)[.,:]\d{1,3}"
_TIMING = re.compile(rf"\s*{_TIME}\s*-+>\s*{_TIME}")
_MARKUP = re.compile(
    r"(?P<point>\{\\[^{}\n]{0,200}\}|<\d[\d:.]{0,20}>)|(?P<ruby><ruby>.{0,200}?</ruby>)"
    # A dash, a voice, or a name in capitals starts what another speaker says.
    r"|(?P<speaker></?v\b[^<>\n]{0,200}>|(?:^|(?<=[>}]))(?:[-\u2013\u2014](?!-)|>>|&gt;&gt;"
    r"|[A-Z][A-Z .]{1,30}:))|<(?P<closes>/?)[a-zA-Z][^<>\n]{0,200}>|(?P<music>[\u266a\u266b]+|\\N)",
    re.MULTILINE,
)
_ENDS_SENTENCE = re.compile(r"""(?<!\.\.)[.!?\])\u3002]["'\u201d]?(?:<[^<>]*>)*$""")
# After a longer silence a new sentence starts, also in captions that have no punctuation.
_MAX_PAUSE_SECONDS = 3


class _Cue(NamedTuple):
    start: int
    end: int
    lines: list[tuple[int, int]]


class Subtitles(Format):
    has_structure = False

    def read(self, text: str) -> Iterator[ProseBlock]:
        is_vtt = text.startswith("WEBVTT")
        syntax = Syntax(lambda new: html.escape(new, quote=False)) if is_vtt else Syntax()
        cues = _cues(text)
        if not cues and text.strip() and not is_vtt:
            raise HeadlongError("It has no cue: no line is like 00:00:01,000 --> 00:00:02,500.")
        run: list[_Cue] = []
        for cue in (cue for cue in cues if cue.lines):
            if run and (
                cue.start - run[-1].end > _MAX_PAUSE_SECONDS
                or _ENDS_SENTENCE.search(text, *run[-1].lines[-1])
            ):
                yield _block(text, run, syntax)
                run = []
            run.append(cue)
        if run:
            yield _block(text, run, syntax)

    def outline(self, text: str) -> object:
        kind = "vtt" if text.startswith("WEBVTT") else "srt"
        events = pysubs2.SSAFile.from_string("\n".join(text.splitlines()), kind)
        return [(event.start, event.end) for event in events], [bool(c.lines) for c in _cues(text)]


def _cues(text: str) -> list[_Cue]:
    cues: list[_Cue] = []
    lines, in_cue = split_lines(text), False
    for line, following, start in zip(lines, [*lines[1:], ""], line_starts(text), strict=False):
        if timing := _TIMING.match(line):
            times = timing.groups("0")
            cues.append(_Cue(_seconds(times[:3]), _seconds(times[3:]), []))
            in_cue = True
        elif not line.strip("\r\n") or (line.strip().isdigit() and _TIMING.match(following)):
            in_cue = False
        elif in_cue and line.strip():
            indent = len(line) - len(line.lstrip())
            cues[-1].lines.append((start + indent, start + len(line.rstrip())))
    return cues


def _seconds(time: Sequence[str]) -> int:
    hours, minutes, seconds = map(int, time)
    return 3600 * hours + 60 * minutes + seconds


def _block(text: str, cues: Sequence[_Cue], syntax: Syntax) -> ProseBlock:
    excerpt = Excerpt.of_lines(text, [line for cue in cues for line in cue.lines])
    spans = list(entities(excerpt.text, 0, len(excerpt.text)))
    for found in _MARKUP.finditer(excerpt.text):
        if found["speaker"] or found["music"]:
            role = MarkupRole.BREAK
        elif found["point"] or found["ruby"]:
            role = MarkupRole.POINT if found["point"] else MarkupRole.FIXED
        else:
            role = MarkupRole.CLOSING if found["closes"] else MarkupRole.OPENING
        spans.append(Span(*found.span(), role))
    offset = 0
    for cue in cues[:-1]:
        offset += sum(end - start + 1 for start, end in cue.lines)
        spans.append(Span(offset - 1, offset, MarkupRole.TEXT, "\n", anchored=True))
    return ProseBlock(excerpt, apart(spans), True, syntax)
