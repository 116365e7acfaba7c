"""From a block of the document to runs of words."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from headlong.editing.blocks import ProseBlock
from headlong.editing.inline import Span, special_spans
from headlong.editing.words import LINE_END, WORD, Word

_SPACE = re.compile(r"\s(?:.*\s)?", re.DOTALL)
_LINE_BREAK_TAG = re.compile(r"<br\b", re.IGNORECASE)
_SENTENCE_ENDS = (".", "!", "?", "\u3002")


def passages(text: str, block: ProseBlock) -> Iterator[list[Word]]:
    """A passage runs on over the line ends that only wrap it."""
    lines = [text[start:end] for start, end in block.lines]
    content = "\n".join(lines)
    line_starts = list(accumulate((len(line) + 1 for line in lines), initial=0))

    def place(offset: int) -> int:
        line = bisect_right(line_starts, offset) - 1
        return block.lines[line][0] + offset - line_starts[line]

    def between(start: int, end: int) -> str:
        return text[place(start) : place(end)]

    words: list[Word] = []
    previous_end = 0
    spans = [_apart(content, span) for span in special_spans(content, block.environment)]
    # A space within a tag is no gap between words.
    solid = list(content)
    for start, end, _ in spans:
        solid[start:end] = re.sub(r"\s", "_", content[start:end])
    unspaced = "".join(solid)
    last = Span(len(content), len(content), None)
    for start, end, stand_in in [*_words(content, [*spans, last]), last]:
        closed, opens = _divide(unspaced, previous_end, start)
        if words:
            words[-1] = replace(words[-1], closing=between(previous_end, closed))
        gap, opening = between(closed, opens), between(opens, start)
        if words and (start == end or _breaks(words[-1], gap, content[closed:opens], opening)):
            yield words
            words = []
        words.append(Word(between(start, end), gap, opening, "", place(opens), stand_in))
        previous_end = end


def _apart(content: str, span: Span) -> Span:
    """A tag with a space on each side, such as an icon, is a word of its sentence."""
    start, end, plain = span
    stands_alone = (content[start - 1 : start] + content[end : end + 1]) in ("  ", " \n", "\n ")
    is_tag = plain is None and content[start] == "<" and not _LINE_BREAK_TAG.match(content, start)
    return span._replace(plain="") if is_tag and stands_alone else span


def _words(content: str, spans: list[Span]) -> Iterator[Span]:
    end = 0
    for span in spans:
        yield from (Span(*found.span(), None) for found in WORD.finditer(content, end, span.start))
        if span.plain is not None:
            yield span
        end = span.end


def _divide(content: str, start: int, end: int) -> tuple[int, int]:
    """Of what stands between two words, where the first one's marks end and the second's start."""
    if space := _SPACE.search(content, start, end):
        return space.span()
    opens = content[end : end + 1].isalnum() or not start
    return (start, start) if opens else (end, end)


def _breaks(before: Word, gap: str, inner: str, opening: str) -> bool:
    """`inner` is the gap without what Markdown puts at the start and the end of a line."""
    if inner.strip() or _LINE_BREAK_TAG.search(before.closing + opening):
        return True
    if (line_end := LINE_END.search(gap)) is None:
        return False
    hard = line_end.start() >= 2 or before.closing.endswith("\\")
    return hard or before.text.endswith(_SENTENCE_ENDS)
