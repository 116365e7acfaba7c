"""From a block of the document to runs of words."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from headlong.editing.blocks import Excerpt, ProseBlock, Span
from headlong.editing.inline import special_spans
from headlong.editing.words import WORD, GapKind, Mark, MarkupRole, Word, sentences

_WORD_OR_SPACE = re.compile(rf"(\s+)|{WORD.pattern}")
_SENTENCE_ENDS = (".", "!", "?", "\u3002")
_MARKS = (MarkupRole.OPENING, MarkupRole.CLOSING, MarkupRole.POINT)
# As many as an abbreviation has, with its full stops.
_WORDS_OF_CONTEXT = 6


def passages(
    text: str, block: ProseBlock, ignored: re.Pattern[str] | None = None
) -> Iterator[list[Word]]:
    """A passage runs on over the line ends that only wrap it."""
    reader = _WordReader(text, block, ignored)
    words: list[Word] = []
    # The marks and the spaces since the last word.
    between: list[Span] = []
    for token in reader.tokens():
        if token.role in _MARKS or (token.role is MarkupRole.TEXT and token.plain):
            between.append(token)
        elif token.role is MarkupRole.BREAK:
            if words:
                yield [*words[:-1], reader.closed(words[-1], between)]
            words, between = [], []
        else:
            word = reader.word(token, between, words)
            between = []
            if words and _is_one_word(words[-1], word):
                words[-1] = replace(words[-1].joined(word), protected=True)
                continue
            if words and word.gap_kind is not GapKind.SPACE and _ends_sentence(words, word):
                yield words
                words = []
            words.append(word)


class _WordReader:
    def __init__(self, text: str, block: ProseBlock, ignored: re.Pattern[str] | None) -> None:
        self._text = text
        self._excerpt, spans = _without_escapes(block)
        self._spans = special_spans(self._excerpt.text, spans, ignored)
        self._anchored = {start for start, _ in block.anchors_within(block.start, block.end)}

    def tokens(self) -> Iterator[Span]:
        """The spans, the words and the spaces, and then a break. Only a space has `plain` text."""
        content, end = self._excerpt.text, 0
        for span in [*self._spans, Span(len(content), len(content), MarkupRole.BREAK)]:
            for found in _WORD_OR_SPACE.finditer(content, end, span.start):
                yield Span(*found.span(), MarkupRole.TEXT, found[1] or "")
            yield span
            end = span.end

    def word(self, token: Span, between: list[Span], before: list[Word]) -> Word:
        """Gives the last word of `before` its closing marks."""
        content, places = self._excerpt
        opens = _first_opening(between) if before else _first_mark(between)
        gap, kind, leading = "", GapKind.SPACE, between[opens:]
        if before and opens:
            closing = between[:opens]
            if closing[-1].role is MarkupRole.TEXT:
                space = closing.pop()
                gap, kind = self._source(space.start, space.end), self._kind(space)
            before[-1] = self.closed(before[-1], closing)
        start = leading[0].start if leading else token.start
        text, source = content[token.start : token.end], self._source(token.start, token.end)
        return Word(
            text,
            gap,
            self._source(start, token.start),
            start=places[start],
            stand_in=token.plain if token.role is MarkupRole.FIXED else None,
            source=None if source == text else source,
            marks=self._marks(leading, leads=True),
            gap_kind=kind,
        )

    def closed(self, word: Word, between: Sequence[Span]) -> Word:
        last = max((at for at, one in enumerate(between) if one.role in _MARKS), default=-1)
        if last < 0:
            return word
        marks = self._marks(between[: last + 1], leads=False)
        closing = self._source(between[0].start, between[last].end)
        return replace(word, closing=closing, marks=word.marks + marks)

    def _marks(self, tokens: Sequence[Span], leads: bool) -> tuple[Mark, ...]:
        """A space among them goes with the mark on its far side from the word."""
        marks = []
        for at, (start, end, role, _, anchored, _) in enumerate(tokens):
            if role in _MARKS:
                beside = tokens[at + 1 : at + 2] if leads else tokens[max(at - 1, 0) : at]
                spaces = [one for one in beside if one.role is MarkupRole.TEXT]
                first = min([start, *(one.start for one in spaces)])
                last = max([end, *(one.end for one in spaces)])
                marks.append(Mark(self._source(first, last), role, anchored, leads))
        return tuple(marks)

    def _source(self, start: int, end: int) -> str:
        places = self._excerpt.places
        return self._text[places[start] : places[end]]

    def _kind(self, space: Span) -> GapKind:
        if self._anchored and self._anchored & set(self._excerpt.places[space.start : space.end]):
            return GapKind.ANCHOR
        return GapKind.WRAP if "\n" in space.plain or "\r" in space.plain else GapKind.SPACE


def _without_escapes(block: ProseBlock) -> tuple[Excerpt, Sequence[Span]]:
    escapes = [span for span in block.spans if span.role is MarkupRole.TEXT]
    if not escapes:
        return block.excerpt, block.spans
    ends = [span.end for span in escapes]
    saved = list(accumulate((s.end - s.start - len(s.plain) for s in escapes), initial=0))
    spans = [
        span._replace(start=span.start - by, end=span.end - by)
        for span in block.spans
        if span.role is not MarkupRole.TEXT
        for by in [saved[bisect_right(ends, span.start)]]
    ]
    return block.excerpt.decoded(escapes), spans


def _first_mark(between: Sequence[Span]) -> int:
    return next((at for at, one in enumerate(between) if one.role in _MARKS), len(between))


def _first_opening(between: Sequence[Span]) -> int:
    """Where the second word's marks start. The space before that place is the gap."""
    if len(between) < 2 and all(one.role is not MarkupRole.OPENING for one in between):
        return len(between)
    spaces = [at for at, one in enumerate(between) if one.role is MarkupRole.TEXT]
    if not spaces:
        opening = (at for at, one in enumerate(between) if one.role is MarkupRole.OPENING)
        return next(opening, len(between))
    closed = max(
        (at for at, one in enumerate(between) if one.role is MarkupRole.CLOSING), default=-1
    )
    return next((at for at in spaces if at > closed), spaces[-1]) + 1


def _is_one_word(before: Word, word: Word) -> bool:
    """Whether only marks part the two, as in <b>H</b>ello."""
    if word.gap or before.fixed or word.fixed or not (before.closing or word.opening):
        return False
    return bool(WORD.fullmatch(before.text + word.text)) and word.text != "."


def _ends_sentence(words: Sequence[Word], following: Word) -> bool:
    """A writer who ends each sentence's line keeps that layout."""
    if not words[-1].text.endswith(_SENTENCE_ENDS):
        return False
    last = words[-_WORDS_OF_CONTEXT:]
    return sentences([*last, replace(following, gap=" ")])[-1].start == len(last)
