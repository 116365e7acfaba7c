"""Office documents as one text, in which noncharacters stand for formatting and for objects.

A mark of style may move with its words. An anchor, such as a picture or the end of a link, keeps
its order, so the anchors cut a paragraph into the same stretches before and after a change.
"""

import io
import re
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

from headlong.core.errors import HeadlongError
from headlong.editing.blocks import Excerpt, ProseBlock, Span
from headlong.editing.formats.base import Format, Position, Purpose, Saved, Splice, spliced
from headlong.editing.words import MarkupRole
from headlong.files.document import Document
from headlong.files.package import Element, Package

_STYLE, _PLAIN, _ANCHOR, _END = "\ufdd0\ufdd1\ufdd2\ufdd3"
_DIGITS = "".join(map(chr, range(0xFDE0, 0xFDF0)))
_TO_DIGITS = str.maketrans("0123456789abcdef", _DIGITS)
_FROM_DIGITS = str.maketrans(_DIGITS, "0123456789abcdef")
NONCHARACTERS = re.compile("[\ufdd0-\ufdef]")
_MARKS = re.compile(f"{_STYLE}([{_DIGITS}]+){_END}|{_PLAIN}|({_ANCHOR}[^{_END}]*{_END})")
# XML cannot hold these.
_CONTROLS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class Styled(NamedTuple):
    text: str
    # An index into the paragraph's styles. The first is the one that most of its text has.
    style: int


class Anchor(NamedTuple):
    role: MarkupRole
    plain: str = ""


@dataclass
class RichParagraph:
    """With `styles`, the element that formats each of its kinds of text, or None."""

    text: str
    spans: list[Span]
    styles: list[Element]
    position: Position
    fragment: bool = True


@dataclass
class ParagraphBuilder:
    _items: list[tuple[str, object] | Anchor] = field(default_factory=list)
    _styles: dict[object, Element] = field(default_factory=dict)
    last_text: str = ""

    def add_text(self, text: str, key: object, properties: Element) -> None:
        """Text with the same `key` looks the same."""
        self._styles.setdefault(key, properties)
        self._items.append((text, key))
        self.last_text = text

    def add_anchor(self, anchor: Anchor) -> None:
        self._items.append(anchor)
        self.last_text = ""

    def build(self, position: Position, fragment: bool = True) -> RichParagraph:
        lengths = Counter[object]()
        for item in self._items:
            if not isinstance(item, Anchor):
                lengths[item[1]] += len(item[0])
        numbers = {key: number for number, (key, _) in enumerate(lengths.most_common())}
        parts: list[tuple[str, Anchor | None, bool]] = []
        runs = groupby(
            self._items, lambda one: None if isinstance(one, Anchor) else numbers[one[1]]
        )
        anchors = 0
        for number, run in runs:
            if number is None:
                for anchor in map(Anchor._make, run):
                    plain = NONCHARACTERS.sub("", anchor.plain)
                    parts.append((f"{_ANCHOR}{_digits(anchors)}{plain}{_END}", anchor, True))
                    anchors += 1
                continue
            parts += [
                (f"{_STYLE}{_digits(number)}{_END}", Anchor(MarkupRole.OPENING), False)
            ] * bool(number)
            parts.append(("".join(str(text) for text, _ in run), None, False))
            parts += [(_PLAIN, Anchor(MarkupRole.CLOSING), False)] * bool(number)
        starts = accumulate((len(text) for text, *_ in parts), initial=0)
        spans = [
            Span(start, start + len(text), *mark, anchored)
            for start, (text, mark, anchored) in zip(starts, parts, strict=False)
            if mark
        ]
        styles = [self._styles[key] for key in numbers]
        return RichParagraph("".join(text for text, *_ in parts), spans, styles, position, fragment)


def stretches(text: str) -> list[list[Styled]]:
    """What a paragraph has before, between and after its anchors."""
    result: list[list[Styled]] = [[]]
    style = done = 0
    for found in (*_MARKS.finditer(text), None):
        if part := _CONTROLS.sub("", text[done : found.start() if found else None]):
            result[-1].append(Styled(part, style))
        if found and found[2]:
            result.append([])
        elif found:
            style = int(found[1].translate(_FROM_DIGITS), 16) if found[1] else 0
        done = found.end() if found else done
    return result


class OfficeDocument(Format):
    has_structure = False

    def __init__(self, document: Document, purpose: Purpose) -> None:
        super().__init__(document, purpose)
        if document.archive is None:
            raise HeadlongError("It is no office document.")
        self.package = Package(io.BytesIO(document.archive))
        self.paragraphs = list(self.read_paragraphs())
        self.text = "".join(f"{paragraph.text}\n" for paragraph in self.paragraphs)
        self._starts = list(accumulate((len(one.text) + 1 for one in self.paragraphs), initial=0))

    @abstractmethod
    def read_paragraphs(self) -> Iterator[RichParagraph]: ...

    @abstractmethod
    def rewritten(self, texts: dict[int, str]) -> dict[str, Element]:
        """The parts that change if the paragraphs with these indices get these texts."""

    def read(self, text: str) -> Iterator[ProseBlock]:
        for paragraph, start in zip(self.paragraphs, self._starts, strict=False):
            excerpt = Excerpt.of(text, start, start + len(paragraph.text))
            yield from self.blocks_of(paragraph, excerpt)

    def blocks_of(self, paragraph: RichParagraph, excerpt: Excerpt) -> Iterator[ProseBlock]:
        yield ProseBlock(excerpt, paragraph.spans, paragraph.fragment)

    def outline(self, text: str) -> object:
        return [found[2] for found in _MARKS.finditer(text) if found[2]]

    def save(self, splices: Sequence[Splice], unfinished: Sequence[int] = ()) -> Saved:
        own: dict[int, list[Splice]] = {}
        for splice in splices:
            own.setdefault(bisect_right(self._starts, splice.start) - 1, []).append(splice)
        texts = {
            at: spliced(self.text, some, self._starts[at], self._starts[at + 1] - 1)
            for at, some in own.items()
        }
        content = self.package.with_parts(self.rewritten(texts)) if texts else self.document.content
        return Saved(self.visible(spliced(self.text, splices)), content)

    def visible(self, text: str) -> str:
        return NONCHARACTERS.sub("", text)

    def position(self, offset: int) -> Position:
        at = bisect_right(self._starts, offset) - 1
        first, last = (bisect_left(self._hidden, one) for one in (self._starts[at], offset))
        column = offset - self._starts[at] - (last - first) + 1
        return self.paragraphs[at].position._replace(column=column)

    def text_at(self, part: str, line: int) -> str:
        return self.visible(self._by_position[Position(line, 1, part)].text)

    @cached_property
    def _hidden(self) -> list[int]:
        return [found.start() for found in NONCHARACTERS.finditer(self.text)]

    @cached_property
    def _by_position(self) -> dict[Position, RichParagraph]:
        return {paragraph.position: paragraph for paragraph in self.paragraphs}


def _digits(number: int) -> str:
    return f"{number:x}".translate(_TO_DIGITS)
