"""Plain text, whose paragraphs, lists and code are guessed from its layout."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from headlong.editing.blocks import Excerpt, ProseBlock, Span, apart
from headlong.editing.formats.base import Format
from headlong.editing.formats.directives import TIMESTAMP, are_directives
from headlong.editing.words import LINE_END, MarkupRole, split_lines

_FRONT_MATTER = re.compile(
    r"(---|\+\+\+)[ \t]*(?:\r\n|\r|\n)(?=\s*(?:[\w\"'][\w\"' .-]{0,80}[:=]|[#\[{]|- |\1))"
    r"(?![\r\n]+(?![\r\n]|[\w-]+ ?[:=]))"
    r".*?(?<=[\r\n])(?:\1|\.\.\.)[ \t]*(?=[\r\n]|\Z)",
    re.DOTALL,
)
FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,}(?!.*~))")
_BULLET = re.compile(
    rf"[\s>]*(?P<bullet>(?:[-*+\u2022]|\d{{1,3}}[.)]|[a-z]\)|#{{1,6}})\s+|{TIMESTAMP}\s*)?"
)
_WORDS = re.compile(
    r"(?<!\w)[^\W\d_]{1,40}(?:,? [^\W\d_]{1,40}){2,60}[.!?]?|[\u3040-\u30ff\u3400-\u9fff]{6,200}"
)
# A line this short, before one that starts with a capital, was ended on purpose.
_SHORT_LINE = 45
# Formulas and paths, whose backslashes Markdown takes for escapes.
_BACKSLASHED = r"\\\(.{1,400}?\\\)|\\\[.{1,400}?\\\]|\b[A-Za-z]:\\[\w.\\-]{0,200}\w"
BACKSLASHED = re.compile(_BACKSLASHED, re.DOTALL)
# Markup that has strayed into plain text.
_STRAY_MARKUP = re.compile(
    _BACKSLASHED + r"|<(code|kbd|samp|var|tt|script|style)\b.{0,2000}?</\1>"
    r"|(?<!<)</?[A-Za-z][^<>\n]{0,200}>|&\#?\w{1,20};|(?<!\w)\\[A-Za-z]{1,40}\*?",
    re.DOTALL,
)


class PlainText(Format):
    has_structure = False

    def read(self, text: str) -> Iterator[ProseBlock]:
        return plain_blocks(text, *body_lines(text))

    def stray_prose(self, span: tuple[int, int]) -> tuple[int, int] | None:
        return _first_words(self.text, span)


def plain_blocks(text: str, lines: list[str], starts: list[int]) -> Iterator[ProseBlock]:
    spans: list[tuple[int, int]] = []
    listed = False
    lines = [*lines, ""]
    for line, start, in_code in zip(lines, starts, _are_code(lines), strict=True):
        lead = _BULLET.match(line)
        assert lead is not None
        prose = "" if in_code else line[lead.end() :].rstrip()
        if not any(map(str.isalnum, prose)):
            prose = ""
        short = bool(spans) and spans[-1][1] - spans[-1][0] < _SHORT_LINE
        if spans and (not prose or lead["bullet"] or (short and not prose[0].islower())):
            yield plain_block(text, spans, listed or (short and len(spans) == 1))
            spans = []
        if prose:
            listed = listed if spans else bool(lead["bullet"])
            spans.append((start + lead.end(), start + lead.end() + len(prose)))


def plain_block(text: str, lines: Sequence[tuple[int, int]], fragment: bool) -> ProseBlock:
    excerpt = Excerpt.of_lines(text, lines)
    spans = [*fixed_spans(_STRAY_MARKUP, excerpt.text), *hard_breaks(text, lines)]
    return ProseBlock(excerpt, apart(spans), fragment)


def fixed_spans(pattern: re.Pattern[str], text: str) -> list[Span]:
    return [Span(*found.span(), MarkupRole.FIXED, found[0]) for found in pattern.finditer(text)]


def hard_breaks(text: str, lines: Sequence[tuple[int, int]]) -> Iterator[Span]:
    """Two spaces at the end of a line show that it was ended on purpose."""
    offset = -1
    for (start, end), (following, _) in pairwise(lines):
        offset += end - start + 1
        if (line_end := LINE_END.search(text, end, following)) and line_end.start() >= end + 2:
            yield Span(offset, offset + 1, MarkupRole.BREAK)


def _first_words(text: str, span: tuple[int, int]) -> tuple[int, int] | None:
    """The first few words in a row, wherever they stand but between two fences."""
    start, fence, first = span[0], "", None
    for line in split_lines(text[span[0] : span[1]]):
        if opening := FENCE.match(line):
            closes = fence and opening[1].startswith(fence)
            fence, first = ("", None) if closes else (fence or opening[1], first)
        elif first is None and (found := _WORDS.search(line)):
            first = start + found.start(), start + found.end()
            if not fence:
                break
        start += len(line)
    return first


def _is_sentence(line: str) -> bool:
    prose = line.strip()
    return prose[0].isupper() and bool((found := _WORDS.match(prose)) and found.end() > 15)


def _are_code(lines: list[str]) -> Iterator[bool]:
    """In plain text, code is fenced, or indented after a colon and a blank line."""
    fence, last, literal = "", "", False
    last_tildes = max((at for at, line in enumerate(lines) if "~~~" in line), default=0)
    for number, (line, directive) in enumerate(zip(lines, are_directives(lines), strict=True)):
        opening = FENCE.match(line)
        # Tildes also underline a heading, or part one section from the next.
        if opening and not fence and opening[1][0] == "~":
            underlines = number and lines[number - 1].strip()[-1:] not in ("", ":")
            if (underlines and not line.strip().strip("~")) or number == last_tildes:
                opening = None
        if line.strip():
            announced = last.endswith(":") and not lines[number - 1].strip()
            listing = bool((lead := _BULLET.match(line)) and lead["bullet"])
            literal = line.startswith(("  ", "\t")) and (
                literal or (announced and not listing and not _is_sentence(line))
            )
            last = line.rstrip()
        yield bool(fence or opening or literal or directive)
        if opening and not fence:
            fence = opening[1]
        elif opening and opening[1].startswith(fence) and not line[opening.end() :].strip():
            fence = ""


def body_lines(text: str) -> tuple[list[str], list[int]]:
    """The lines after any front matter, and where each starts and the last one ends."""
    front = _FRONT_MATTER.match(text)
    first = front.end() if front else 0
    lines = split_lines(text[first:])
    return lines, list(accumulate(map(len, lines), initial=first))
