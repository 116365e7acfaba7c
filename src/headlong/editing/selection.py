"""Which of a document's lines and words may be edited."""

import re
from bisect import bisect_right
from collections.abc import Container
from dataclasses import dataclass

from headlong.editing.formats.base import Format
from headlong.editing.words import split_lines
from headlong.files.matching import Matcher


@dataclass(frozen=True)
class Selection:
    opened: Format
    # Nothing outside this is shown to the model.
    span: tuple[int, int] | None = None
    # A sentence that runs over these lines is shown whole. They count from 1.
    changed_lines: Container[int] | None = None
    ignored_lines: Container[int] = frozenset()
    ignored_words: re.Pattern[str] | None = None

    def touches(self, start: int, end: int) -> bool:
        return any(self._is_wanted(line) for line in self._lines(start, end))

    def allows(self, start: int, end: int) -> bool:
        ignored = any(line in self.ignored_lines for line in self._lines(start, end))
        return not ignored and self.touches(start, end)

    def _is_wanted(self, line: int) -> bool:
        changed = self.changed_lines is None or line in self.changed_lines
        return changed and line not in self.ignored_lines

    def _lines(self, start: int, end: int) -> range:
        starts = self.opened.line_starts
        first, last = (bisect_right(starts, at, hi=len(starts) - 1) for at in (start, end - 1))
        return range(first, max(first, last) + 1)


def lines_that_differ(old: Format | None, new: Format) -> set[int]:
    was, now = (_lines_of(one) if one else [] for one in (old, new))
    steps = Matcher(was, now).get_opcodes()
    return {
        at + 1 for tag, _, _, first, last in steps if tag != "equal" for at in range(first, last)
    }


def lines_that_match(opened: Format, patterns: list[re.Pattern[str]]) -> set[int]:
    lines = enumerate(_lines_of(opened) if patterns else (), 1)
    return {number for number, line in lines if any(one.search(line) for one in patterns)}


def _lines_of(opened: Format) -> list[str]:
    """Without their ends, which git may have converted."""
    return [opened.visible(line).rstrip("\r\n") for line in split_lines(opened.text)]
