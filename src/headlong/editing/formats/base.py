"""What a document format must do, and what it may."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from headlong.core.errors import HeadlongError
from headlong.editing.blocks import ProseBlock
from headlong.editing.words import LINE_END, line_starts, split_lines
from headlong.files.document import Document

# Of lists, quotations, groups and tags, where a parser recurses.
MAX_NESTING = 64


class Splice(NamedTuple):
    """Replaces a part of a document's text."""

    start: int
    end: int
    text: str


class Position(NamedTuple):
    line: int
    column: int
    # In an office document: a cell, or a part such as the footnotes.
    part: str = ""


class Saved(NamedTuple):
    text: str
    content: bytes


@dataclass(frozen=True)
class Purpose:
    """What a document is opened for."""

    # The columns of a table that hold prose.
    columns: Sequence[str] = ()
    # To translate it: the target language, as a tag of BCP 47.
    language: str | None = None


class Format(ABC):
    """A document, as one format reads it."""

    # Whether the blocks are the format's own structure, so that a changed text must have the same
    # ones. Where they are guessed from the words, `outline` is the only check.
    has_structure: ClassVar[bool] = True
    # Whether `save` flags what is not translated, so that the text needs no mark.
    flags_unfinished: ClassVar[bool] = False

    def __init__(self, document: Document, purpose: Purpose) -> None:
        self.document, self.purpose = document, purpose
        # All offsets are into this.
        self.text = document.text

    @abstractmethod
    def read(self, text: str) -> Iterator[ProseBlock]:
        """The prose of this document's text, or of a changed one. A block may lie in an anchor."""

    def outline(self, text: str) -> object:
        """What the format's parser finds besides prose. No change may alter it."""
        return None

    def companions(self, splices: Sequence[Splice]) -> Iterable[Splice]:
        """Further changes that these need, such as a longer line under a longer heading."""
        return ()

    def completed(self, splices: Sequence[Splice]) -> list[Splice]:
        """With their companions, in order. At one place, padding comes last."""
        return in_order(
            sorted([*self.companions(splices), *splices], key=lambda one: one.text.isspace())
        )

    def save(self, splices: Sequence[Splice], unfinished: Sequence[int] = ()) -> Saved:
        """`unfinished` has the offset of each sentence that was not translated."""
        text = spliced(self.text, self.completed(splices))
        try:
            return Saved(text, self.document.encoded(text))
        except UnicodeEncodeError:
            # Only a translation gets here, and it is a new file.
            return Saved(text, text.encode("utf-8-sig"))

    def stray_prose(self, span: tuple[int, int]) -> tuple[int, int] | None:
        """Where a document without blocks seems to have prose all the same."""
        return None

    def visible(self, text: str) -> str:
        """A part of the text, as users are shown it."""
        return text

    def position(self, offset: int) -> Position:
        line = bisect_right(self.line_starts, offset, hi=max(1, len(self.line_starts) - 1))
        return Position(line, offset - self.line_starts[line - 1] + 1)

    def by_line(self, splices: Iterable[Splice]) -> dict[int, list[Splice]]:
        """By the line in which each starts, from 0."""
        lines: dict[int, list[Splice]] = {}
        for splice in splices:
            lines.setdefault(self.position(splice.start).line - 1, []).append(splice)
        return lines

    @cached_property
    def line_end(self) -> str:
        return found[0] if (found := LINE_END.search(self.text)) else "\n"

    @cached_property
    def blocks(self) -> list[ProseBlock]:
        return sorted(self.read(self.text), key=lambda block: block.start)

    @cached_property
    def line_starts(self) -> list[int]:
        return line_starts(self.text)


class SourceFile(Format):
    """Code that an instruction rewrites as a whole."""

    has_structure = False

    def read(self, text: str) -> Iterator[ProseBlock]:
        return iter(())


def in_order(splices: Iterable[Splice]) -> list[Splice]:
    """Insertions at one place keep their order."""
    return sorted(splices, key=lambda splice: splice[:2])


def spliced(text: str, splices: Iterable[Splice], start: int = 0, end: int | None = None) -> str:
    """The part from `start` to `end`, which holds all the splices."""
    parts = []
    for splice in in_order(splices):
        parts += [text[start : splice.start], splice.text]
        start = splice.end
    return "".join(parts) + text[start:end]


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def too_deep(text: str, offset: int) -> HeadlongError:
    line = len(split_lines(text[: offset + 1]))
    return HeadlongError(f"Line {line} is nested more than {MAX_NESTING} deep.")


def with_line_feeds(text: str) -> str:
    """The same length, for a parser that knows no carriage return."""
    return text.replace("\r\n", " \n").replace("\r", "\n")
