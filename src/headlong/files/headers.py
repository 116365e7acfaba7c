"""Finds a table's header and its delimiter, by the columns that are asked for."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TextIO, TypeAlias

from headlong.core.errors import HeadlongError
from headlong.files.delimited import (
    DELIMITERS,
    NO_DELIMITER,
    DelimitedRow,
    Dialect,
    exact_cells,
    read_rows,
    split,
)
from headlong.files.template import column_key, listed

# The first rows of a file, as each delimiter would divide them.
Parses: TypeAlias = dict[Dialect, list[DelimitedRow]]

MAX_ROWS_ABOVE = 30
_REMARK = re.compile(r"#|```|sep=", re.IGNORECASE)
# A number, a date, a sentence, or a label before a value.
_NO_NAME = re.compile(r"[\W\d]*|.*[.!:]", re.DOTALL)


class Header(NamedTuple):
    line: int
    last_line: int
    dialect: Dialect
    cells: list[str]
    # Whether a space follows each delimiter, and so belongs to no cell.
    padded: bool
    has_quotes: bool


class NoHeaderError(HeadlongError):
    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        # Those of the row that is most like a header.
        self.names = names


def find_header(file: TextIO, name: str, wanted: Collection[str], quoted: bool = True) -> Header:
    """The first row that has a wanted column, unless that row is data under another header."""
    keys = {column_key(column) for column in wanted}
    dialects = [Dialect(delimiter, quoted) for delimiter in NO_DELIMITER + DELIMITERS]
    parses = {dialect: _first_rows(file, dialect) for dialect in dialects}
    if not (found := list(_candidates(parses, keys))):
        raise _no_header(name, _widest(parses))
    header, *later = found
    if above := _header_above(header, parses):
        advice = f" If line {header.line} is the header, remove the lines above it."
        raise _no_header(name, above, advice)
    named = [column_key(cell) for cell in header.cells if cell]
    wider = next((one for one in later if sum(map(bool, one.cells)) > 1), None)
    if len(named) == 1 and wider:
        raise HeadlongError(
            f"Line {header.line} or line {wider.line} of {name} could be its header. Remove the "
            "title, or rename the column."
        )
    if doubled := [key for key in sorted(keys) if named.count(key) > 1]:
        raise HeadlongError(f"{name} has two columns named {doubled[0]!r}. Rename one of them.")
    return header


def _first_rows(file: TextIO, dialect: Dialect) -> list[DelimitedRow]:
    rows = list(islice(read_rows(file, dialect), MAX_ROWS_ABOVE))
    for place, row in enumerate(rows):
        # A header such as `"id" ,"text"` leaves no doubt about its names.
        if row.problem:
            with suppress(csv.Error):
                rows[place] = row._replace(cells=split(row.lines, dialect, strict=False) or [])
    return rows


def _candidates(parses: Parses, keys: set[str]) -> Iterator[Header]:
    """For each line, with the delimiter that gives the most wanted columns, then the most cells."""
    best: dict[int, tuple[tuple[int, int], Dialect, DelimitedRow]] = {}
    spans = [row for rows in parses.values() for row in rows if len(row.cells) > 1]
    for dialect, rows in parses.items():
        for row in rows:
            if any(other.line < row.line <= other.last_line for other in spans):
                continue
            fit = len(keys.intersection(map(column_key, row.cells))), len(row.cells)
            if fit[0] and (row.line not in best or fit > best[row.line][0]):
                best[row.line] = fit, dialect, row
    for line in sorted(best):
        _, dialect, row = best[line]
        text = "".join(row.lines)
        padded = exact_cells(row, dialect) != row.cells or f'{dialect.delimiter} "' in text
        cells = [cell.strip() for cell in row.cells]
        yield Header(line, row.last_line, dialect, cells, padded, text.startswith('"'))


def _header_above(header: Header, parses: Parses) -> DelimitedRow | None:
    """A row under which this one would fit as data. A title or a remark is narrower than that."""
    for rows in parses.values():
        row = next((row for row in rows if row.line == header.line), None)
        if row is None or len(row.cells) < 2:
            continue
        is_data = not _are_names(row)
        for above in _filled(rows, row.line):
            # pandas gives its first column no name.
            width = len(_texts(above)) + (not above.cells[0].strip())
            # Data may have a delimiter too many.
            if width >= max(2, len(_texts(row)) - is_data) and (is_data or _are_names(above)):
                return above
    if len(header.cells) > 1:
        return None
    rows = parses[header.dialect]
    if not (filled := _filled(rows, header.line)):
        return None
    # In a single column, only several words with an empty row below them look like a title.
    is_title = " " in _texts(filled[0])[0] and filled[-1].last_line + 1 < header.line
    return None if is_title else filled[0]


def _widest(parses: Parses) -> DelimitedRow | None:
    rows = [row for rows in parses.values() for row in _filled(rows)]
    return max(
        rows, key=lambda row: (len(_texts(row)) > 1, -row.line, len(row.cells)), default=None
    )


def _no_header(name: str, likely: DelimitedRow | None, advice: str = "") -> NoHeaderError:
    if likely is None:
        return NoHeaderError(f"{name} has no header in its first {MAX_ROWS_ABOVE} rows.")
    return NoHeaderError(
        f"{name} has no header with a column that the template names. Line {likely.line} has: "
        f"{listed(_texts(likely))}. Put a column's name in braces in --template, or pass --format "
        f"lines to take each line as {{input}}.{advice}",
        _texts(likely),
    )


def _filled(rows: list[DelimitedRow], before_line: int | None = None) -> list[DelimitedRow]:
    above = (row for row in rows if before_line is None or row.line < before_line)
    # A first column may be named "#".
    return [
        row
        for row in above
        if (texts := _texts(row)) and (texts[0] == "#" or not _REMARK.match(texts[0]))
    ]


def _texts(row: DelimitedRow) -> list[str]:
    return [text for cell in row.cells if (text := cell.strip())]


def _are_names(row: DelimitedRow) -> bool:
    return not any(text != "#" and _NO_NAME.fullmatch(text) for text in _texts(row))
