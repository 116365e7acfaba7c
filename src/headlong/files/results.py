"""The rows that a run writes: JSON Lines, or a table."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from headlong.core.errors import HeadlongError
from headlong.core.result import Result
from headlong.files.compression import Codec, codec_for, format_suffix
from headlong.files.delimited import Dialect, split
from headlong.files.formulas import guard_answer, guard_cell
from headlong.files.records import Record, cell_text, to_json

FORMAT_VERSION = 2

_OWN_FIELDS = {"format_version", "line", "error", *(one.name for one in fields(Result))} - {
    "parsed"
}
_ONLY_IN_JSON = {"reasoning", "tool_calls"}
# Lone surrogates cannot be written as UTF-8, and some readers end a line at the others.
_KEPT_ESCAPED = re.compile("[\ud800-\udfff\x7f-\x9f\u2028\u2029]")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
TABLE_FIELDS = ("text", "finish_reason", "error", "line", "format_version")
_NOT_WRITTEN = {".parquet", ".arrow", ".feather", ".xls", ".ods"}
_NOT_WRITTEN |= {".zip", ".7z", ".tar", ".tgz", ".lz4", ".br"}


class Ending(NamedTuple):
    """Whether a row failed, and whether its answer reached the token limit."""

    failed: bool
    cut_off: bool

    @classmethod
    def of(cls, outcome: Result | HeadlongError) -> "Ending":
        if isinstance(outcome, HeadlongError):
            return cls(failed=True, cut_off=False)
        return cls(failed=False, cut_off=outcome.finish_reason == "length")


@dataclass(frozen=True)
class ResultLayout:
    # Those of the whole input.
    columns: Collection[str]
    # None for JSON Lines.
    delimiter: str | None = None
    codec: Codec | None = None

    @classmethod
    def of(cls, output: Path | None, columns: Collection[str]) -> "ResultLayout":
        if output is None:
            return cls(columns)
        suffix = format_suffix(output)
        if suffix in _NOT_WRITTEN or (suffix == ".xlsx" and codec_for(output)):
            raise HeadlongError(f"Cannot write {output}: name a .jsonl, .csv, .tsv or .xlsx file.")
        return cls(columns, _DELIMITERS.get(suffix), codec_for(output))

    def row(self, record: Record, outcome: Result | HeadlongError, first: bool) -> bytes:
        """Before any compression. A table's first row comes with the header."""
        if self.delimiter is None:
            return json_line(result_row(record, outcome)).encode()
        given, own = record.exact or record.columns, result_row(Record(record.line), outcome)
        cells = [guard_cell(cell_text(given.get(name))) for name in self.columns]
        cells += [guard_answer(cell_text(own.get(name))) for name in TABLE_FIELDS]
        text = io.StringIO()
        # Without the mark, Excel does not take the file for UTF-8.
        text.write("\N{BYTE ORDER MARK}" * first)
        # Quotes keep a cell whole in a program that expects another delimiter.
        table = csv.writer(text, delimiter=self.delimiter, quoting=csv.QUOTE_ALL)
        table.writerows([map(guard_cell, self.names), cells] if first else [cells])
        return text.getvalue().encode(errors="backslashreplace")

    def read_back(self, lines: Iterable[str]) -> Iterator[tuple[int, Ending]]:
        """Each written row's line in the input. Anything but such a row raises a ValueError."""
        for row in self._objects(iter(lines)):
            if not (isinstance(row, dict) and {"line", "format_version"} <= row.keys()):
                raise ValueError(row)
            ending = Ending(bool(row.get("error")), row.get("finish_reason") == "length")
            yield int(str(row["line"])), ending

    def _objects(self, lines: Iterator[str]) -> Iterator[object]:
        if self.delimiter is None:
            yield from (json.loads(line) for line in lines if line.strip())
            return
        dialect = Dialect(self.delimiter)
        try:
            rows = filter(None, iter(lambda: split(lines, dialect), None))
            if (header := next(rows, None)) and header[len(self.columns) :] != [*TABLE_FIELDS]:
                raise ValueError(header)
            for cells in rows:
                yield dict(zip(TABLE_FIELDS, cells[len(self.columns) :], strict=True))
        except csv.Error as error:
            raise ValueError from error

    @property
    def names(self) -> list[str]:
        """Of a table's columns."""
        return [*_renamed(self.columns, _OWN_FIELDS - _ONLY_IN_JSON), *TABLE_FIELDS]


def json_line(value: object) -> str:
    return _KEPT_ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", to_json(value)) + "\n"


def result_row(record: Record, outcome: Result | HeadlongError) -> dict[str, Any]:
    """The input's columns, then ours."""
    given = record.exact or record.columns
    row = dict(zip(_renamed(given, _OWN_FIELDS), given.values(), strict=True))
    answer = asdict(outcome) if isinstance(outcome, Result) else {"error": str(outcome)}
    answer.pop("parsed", None)
    return {**row, **answer, "line": record.line, "format_version": FORMAT_VERSION}


def _renamed(columns: Collection[str], own: Collection[str]) -> list[str]:
    """A column with one of our names gets `input_` before it."""
    names: dict[str, None] = {}
    for column in columns:
        name = column
        while name in own or name in names or (name != column and name in columns):
            name = f"input_{name}"
        names[name] = None
    return list(names)
