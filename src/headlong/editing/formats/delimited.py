"""Chosen columns of a CSV or TSV file. The header and all other cells keep their bytes."""

import io
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from headlong.core.errors import HeadlongError
from headlong.editing.blocks import Excerpt, ProseBlock, Span
from headlong.editing.formats.base import Format, Splice, spliced
from headlong.editing.formats.strings import string_blocks
from headlong.editing.words import MarkupRole, line_starts
from headlong.files.columns import chosen_columns, no_such_columns
from headlong.files.delimited import DELIMITERS, NO_DELIMITER, read_rows
from headlong.files.formulas import guard_answer, guard_cell
from headlong.files.headers import Header, NoHeaderError, find_header
from headlong.files.tables import choose_quoting

_QUOTED = re.compile(r' *"((?:[^"]|"")*+)"')


class _CellPlace(NamedTuple):
    """Inside its quotes, if it has any."""

    start: int
    end: int
    quoted: bool


class DelimitedTable(Format):
    has_structure = False

    def read(self, text: str) -> Iterator[ProseBlock]:
        for start, end, quoted in self._cells:
            cell = Excerpt.of(text, start, end)
            if quoted:
                doubled = re.finditer('""', cell.text)
                cell = cell.decoded(Span(*found.span(), MarkupRole.TEXT, '"') for found in doubled)
            if not cell.text.lstrip().startswith("="):
                yield from string_blocks(cell, _doubled if quoted else str)

    def outline(self, text: str) -> object:
        rows = read_rows(io.StringIO(text, newline=""), self._header.dialect)
        return [(len(row.cells), row.problem) for row in rows]

    def completed(self, splices: Sequence[Splice]) -> list[Splice]:
        """Each changed cell as a whole, since it may now need quotes."""
        cells = []
        by_cell: dict[_CellPlace, list[Splice]] = {}
        for splice in splices:
            at = bisect_right(self._cells, splice.start, key=lambda cell: cell.start)
            by_cell.setdefault(self._cells[at - 1], []).append(splice)
        dialect = self._header.dialect
        # A single column is opened with whichever delimiter a program expects.
        signs = DELIMITERS if dialect.delimiter == NO_DELIMITER else dialect.delimiter
        for (start, end, quoted), own in by_cell.items():
            old, new = self.text[start:end], spliced(self.text, own, start, end)
            whole = _guarded(old, new)
            needs_quotes = any(sign in new and sign not in old for sign in signs)
            needs_quotes |= new.lstrip().startswith('"') and not old.lstrip().startswith('"')
            if dialect.quoted and not quoted and needs_quotes:
                whole = f'"{_doubled(whole)}"'
            cells.append(Splice(start, end, whole))
        return sorted(cells)

    @cached_property
    def _header(self) -> Header:
        file, columns = io.StringIO(self.text, newline=""), self.purpose.columns
        try:
            header = find_header(file, "the table", columns)
        except NoHeaderError as error:
            raise no_such_columns(columns, error.names) from None
        is_tsv = PurePath(self.document.path).suffix.lower() == ".tsv"
        return choose_quoting(file, "the table", header, is_tsv, "Save the table as XLSX.")

    @cached_property
    def _cells(self) -> list[_CellPlace]:
        header, starts, cells = self._header, line_starts(self.text), list[_CellPlace]()
        chosen = chosen_columns(header.cells, self.purpose.columns)
        file = io.StringIO(self.text, newline="")
        for row in read_rows(file, header.dialect, header.last_line):
            trimmed = [cell.strip() for cell in row.cells]
            if row.problem or any(trimmed[len(header.cells) :]):
                cause = row.problem or "The row has more cells than the header."
                raise HeadlongError(f"Line {row.line}: {cause}")
            if trimmed != header.cells:
                places = self._places(starts[row.line - 1], starts[row.last_line], row.cells)
                cells += [place for at, place in enumerate(places) if at in chosen]
        return cells

    def _places(self, at: int, end: int, cells: Sequence[str]) -> Iterator[_CellPlace]:
        """The reader gives no places, but each cell follows the last one's delimiter."""
        for cell in cells:
            quoted = _QUOTED.match(self.text, at, end)
            if quoted and quoted[1].replace('""', '"') == cell and self._header.dialect.quoted:
                yield _CellPlace(*quoted.span(1), quoted=True)
                at = quoted.end() + 1
            else:
                start = self.text.index(cell, at, end)
                yield _CellPlace(start, start + len(cell), quoted=False)
                at = self.text.find(self._header.dialect.delimiter, start + len(cell), end) + 1


def _doubled(text: str) -> str:
    return text.replace('"', '""')


def _guarded(old: str, new: str) -> str:
    """A spreadsheet must not take for a formula what was none."""
    return guard_cell(new) if guard_answer(old) != old else guard_answer(new)
