"""Splits delimited text into rows of cells. A row may span lines, and a bad one spoils no other."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TextIO

from headlong.files.encoding import MAX_TEXT_LENGTH
from headlong.files.records import numbered_lines, too_long

DELIMITERS = ",;\t|"
# Whichever program saved a single column, it left the other delimiters unquoted. Text has no NUL.
NO_DELIMITER = "\0"
# People type a space after these, and a quote behind it still opens the cell.
_TYPED = ",;"


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool = True


class DelimitedRow(NamedTuple):
    line: int
    # As they are in the file, with their ends.
    lines: list[str]
    cells: list[str]
    problem: str | None = None

    @property
    def last_line(self) -> int:
        return self.line + len(self.lines) - 1


def read_rows(file: TextIO, dialect: Dialect, after_line: int = 0) -> Iterator[DelimitedRow]:
    """A stray quote spoils its own line, and the lines that it swallowed are read again."""
    unread = islice(numbered_lines(file), after_line, None)
    reread: deque[tuple[int, str | None]] = deque()
    taken: list[tuple[int, str | None]] = []

    def lines() -> Iterator[str]:
        size = 0
        while entry := (reread.popleft() if reread else next(unread, None)):
            taken.append(entry)
            if entry[1] is None or size > MAX_TEXT_LENGTH:
                raise csv.Error
            size += len(entry[1])
            yield entry[1]

    while True:
        taken.clear()
        try:
            if (cells := split(lines(), dialect)) is None:
                return
            yield DelimitedRow(taken[0][0], [line or "" for _, line in taken], cells)
        except csv.Error:
            # A quote that any line before the last leaves open would end as badly as the first.
            if len(taken) > 1:
                reread.append(taken.pop())
            yield from (_line_alone(number, line, dialect) for number, line in taken)


def exact_cells(row: DelimitedRow, dialect: Dialect) -> list[str]:
    """With the spaces before each cell that has no quotes."""
    if any(line.startswith(" ") or f"{dialect.delimiter} " in line for line in row.lines):
        with suppress(csv.Error):
            spaced = split(row.lines, dialect, skip_spaces=False) or []
            if len(spaced) == len(row.cells):
                pairs = zip(spaced, row.cells, strict=True)
                return [whole if whole.lstrip(" ") == cell else cell for whole, cell in pairs]
    return row.cells


def split(
    lines: Iterable[str], dialect: Dialect, strict: bool = True, skip_spaces: bool = True
) -> list[str] | None:
    """The cells of the first row, if there is one."""
    if csv.field_size_limit() < MAX_TEXT_LENGTH:
        csv.field_size_limit(MAX_TEXT_LENGTH)
    reader = csv.reader(
        lines,
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        strict=strict,
        skipinitialspace=skip_spaces and dialect.delimiter in _TYPED,
    )
    return next(reader, None)


def _line_alone(number: int, line: str | None, dialect: Dialect) -> DelimitedRow:
    if line is None:
        return DelimitedRow(number, [""], [], too_long(number).problem)
    with suppress(csv.Error):
        return DelimitedRow(number, [line], split([line], dialect) or [])
    # Files with tabs, or with one column, are often written with no quoting at all.
    if dialect.delimiter in ("\t", NO_DELIMITER):
        return DelimitedRow(number, [line], line.rstrip("\r\n").split(dialect.delimiter))
    problem = 'A quoted cell does not end where it should. Inside quotes, write " as "".'
    return DelimitedRow(number, [line], [], problem)
