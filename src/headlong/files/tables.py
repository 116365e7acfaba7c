"""The rows of a CSV or TSV file."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import TextIO

from headlong.core.errors import HeadlongError
from headlong.files.delimited import NO_DELIMITER, DelimitedRow, Dialect, exact_cells, read_rows
from headlong.files.headers import Header
from headlong.files.records import Record

_FENCE = "```"
_CHOOSE_FORMAT = (
    "Pass --format unquoted if quotes are only text in this file, or --format csv if that is one "
    "cell."
)


def read_table(file: TextIO, header: Header) -> Iterator[Record]:
    """Empty rows and repeats of the header are no rows."""
    names = distinct_names(header.cells)
    # A table that was copied from Markdown may have its fence around it.
    file.seek(0)
    fence = [_FENCE] if file.read(len(_FENCE)) == _FENCE else None

    def named(cells: list[str]) -> dict[str, str | None]:
        row = zip_longest(names, header.cells, cells[: len(names)])
        # Spreadsheets pad their rows with columns that have neither a name nor a value.
        return {name: cell for name, given, cell in row if given or cell}

    for row in read_rows(file, header.dialect, header.last_line):
        trimmed = [cell.strip() for cell in row.cells]
        if row.problem:
            yield Record(row.line, problem=row.problem)
        elif any(trimmed[len(names) :]):
            yield Record(
                row.line,
                problem=f"The row has {len(trimmed)} cells, and the header {len(names)}. A cell "
                f"that holds {header.dialect.delimiter!r} needs quotes around it.",
            )
        elif any(trimmed) and trimmed != fence and (len(names) == 1 or trimmed != header.cells):
            columns = named([cell.replace("\r\n", "\n").replace("\r", "\n") for cell in row.cells])
            exact = named(row.cells if header.padded else exact_cells(row, header.dialect))
            yield Record(row.line, columns, exact={name: exact[name] for name in columns})


def choose_quoting(
    file: TextIO, name: str, header: Header, is_tsv: bool, advice: str = _CHOOSE_FORMAT
) -> Header:
    """Many programs write tabs and no quoting, so a cell may just happen to start with a quote."""
    delimiter, width = header.dialect.delimiter, len(header.cells)
    tabs = delimiter == "\t" or (is_tsv and delimiter == NO_DELIMITER)
    if delimiter == NO_DELIMITER and not tabs:
        return header
    doubtful, quoted, unquoted = None, header.has_quotes, False
    for row in read_rows(file, header.dialect, header.last_line):
        text = "".join(row.lines)
        if _holds_rows(row, delimiter, width, tabs):
            doubtful = doubtful or row
        elif '"' in text and not row.problem:
            # A program that quotes doubles every quote in a cell, and so the count differs.
            inside = sum(cell.count('"') for cell in row.cells)
            unquoted |= inside == text.count('"')
            quoted |= len(row.lines) > 1 or (0 < inside < text.count('"') and '""' in text)
            quoted |= any(delimiter in cell for cell in row.cells)
    if tabs and unquoted != quoted:
        return header._replace(dialect=Dialect(delimiter, quoted))
    if doubtful:
        raise HeadlongError(
            f'A quote (") opens a cell in line {doubtful.line} of {name} and closes it in line '
            f"{doubtful.last_line}, but those lines look like rows of their own. {advice}"
        )
    return header


def _holds_rows(row: DelimitedRow, delimiter: str, width: int, tabs: bool) -> bool:
    if len(row.lines) == 1:
        return False
    lines = [line.split(delimiter) for line in row.lines if line.strip()]
    starts = [cells[0] for cells in lines if len(cells) >= width and cells[0].strip()]
    if tabs:
        return len(starts) > 1
    # Text has commas in it, and only lines that are all numbered look like rows.
    return len(starts) == len(lines) and all(map(str.isdigit, starts))


def distinct_names(cells: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for place, cell in enumerate(cells, 1):
        name = cell or f"column {place}"
        while name in names:
            name = f"{name} ({place})"
        names[name] = None
    return list(names)
