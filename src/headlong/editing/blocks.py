"""A block of prose, with its markup and its place in the file. Every format gives these."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from headlong.editing.words import MarkupRole, Word


class Span(NamedTuple):
    """A part of a block that is not simply words."""

    start: int
    end: int
    role: MarkupRole
    # How an escape or a fixed word reads.
    plain: str = ""
    # It keeps its order among the anchors and is never rewritten, since it holds another block or
    # the file's structure: a footnote, or the times between two subtitles.
    anchored: bool = False
    # It gives way to a placeholder or a name that overlaps it, as emphasis does in `__NAME__`.
    tentative: bool = False


class Excerpt(NamedTuple):
    """A text, with the offset in the file of each of its characters and of its end."""

    text: str
    places: Sequence[int]

    @staticmethod
    def of(text: str, start: int, end: int) -> "Excerpt":
        return Excerpt(text[start:end], range(start, end + 1))

    @staticmethod
    def of_lines(text: str, lines: Sequence[tuple[int, int]]) -> "Excerpt":
        """All that stands between two of the lines reads as one line end."""
        if len(lines) == 1:
            return Excerpt.of(text, *lines[0])
        places = array("I", (at for start, end in lines for at in range(start, end + 1)))
        return Excerpt("\n".join(text[start:end] for start, end in lines), places)

    def decoded(self, escapes: Iterable[Span]) -> "Excerpt":
        """With each of those spans as it reads. Empty ones join the character before them."""
        parts, places, done = [], array("I"), 0
        for start, end, _, plain, *_ in escapes:
            parts += [self.text[done:start], plain]
            places.extend(self.places[done:start])
            places.extend([self.places[start]] * len(plain))
            done = end
        if not parts:
            return self
        places.extend(self.places[done:])
        return Excerpt("".join(parts) + self.text[done:], places)


@dataclass(frozen=True, slots=True)
class Syntax:
    # Spells new words so that the format reads them as text.
    escape: Callable[[str], str] = str
    # Whether the new words, with the marks of the old ones, are still read in the same way.
    same_structure: Callable[[Sequence[Word], Sequence[Word]], bool] = lambda old, new: True
    # Whether markup counts only if no letter touches it from outside.
    needs_spaces: bool = False


@dataclass(frozen=True, slots=True)
class ProseBlock:
    """A paragraph, a heading, a table's cell or the like."""

    excerpt: Excerpt
    # Sorted and without overlaps, as offsets into the excerpt.
    spans: Sequence[Span] = ()
    # Whether it may do without a full stop, as headings and the items of a list do.
    fragment: bool = False
    syntax: Syntax = Syntax()

    @property
    def start(self) -> int:
        return self.excerpt.places[0]

    @property
    def end(self) -> int:
        return self.excerpt.places[-1]

    def anchors_within(self, start: int, end: int) -> list[tuple[int, int]]:
        places = self.excerpt.places
        first, last = (
            bisect_left(self.spans, offset, key=lambda span: places[span.start])
            for offset in (start, end)
        )
        spans = (span for span in self.spans[first:last] if span.anchored)
        return [(places[span.start], places[span.end]) for span in spans]

    def within(self, outer: Excerpt, escape: Callable[[str], str] | None = None) -> "ProseBlock":
        """For a block that was found in the text of `outer`, such as a string of JSON."""
        own, syntax = self.excerpt.places, self.syntax
        if isinstance(own, range):
            places = outer.places[own.start : own.stop]
        else:
            places = array("I", map(outer.places.__getitem__, own))
        if escape:
            syntax = replace(syntax, escape=lambda text: escape(self.syntax.escape(text)))
        return replace(self, excerpt=Excerpt(self.excerpt.text, places), syntax=syntax)


def apart(spans: Iterable[Span]) -> list[Span]:
    """Sorted, with each span that overlaps an earlier one joined to it."""
    result: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if not result or span.start >= result[-1].end:
            result.append(span)
        else:
            last = result[-1]
            anchored = last.anchored or span.anchored
            result[-1] = last._replace(end=max(last.end, span.end), anchored=anchored)
    return result


def shifted(spans: Iterable[Span], by: int) -> list[Span]:
    return [Span(span.start + by, span.end + by, *span[2:]) for span in spans]


def sliced(
    text: str, start: int, end: int, spans: Iterable[Span], fragment: bool, syntax: Syntax
) -> ProseBlock:
    """From spans that are offsets into the whole text."""
    return ProseBlock(Excerpt.of(text, start, end), shifted(spans, -start), fragment, syntax)


def raised_role(before: str) -> MarkupRole:
    """A superscript after a word or a full stop cites something. That of m² is part of its word."""
    end = before[-3:]
    cites = (len(end) == 3 and end.isalpha()) or end.endswith(tuple('.,;:)"\u201d'))
    return MarkupRole.POINT if cites else MarkupRole.FIXED
