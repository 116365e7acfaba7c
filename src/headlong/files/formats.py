"""Opens a file of rows, in whichever format it has."""

import io
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import BinaryIO, TextIO, TypeAlias

from headlong.core.errors import HeadlongError, unknown_name
from headlong.files import parquet
from headlong.files.arrays import read_array
from headlong.files.compression import format_suffix
from headlong.files.encoding import as_text, display_name
from headlong.files.headers import find_header
from headlong.files.records import JSON_LINES, Record, read_records
from headlong.files.sources import MAX_PACKAGE_BYTES, open_binary, open_unpacked
from headlong.files.tables import choose_quoting, read_table
from headlong.files.template import column_key

FORMATS = ["lines", "jsonl", "json", "csv", "tsv", "unquoted", "parquet", "xlsx"]
# Each call reads the rows anew, from the first.
Reader: TypeAlias = Callable[[], Iterator[Record]]

_SNIFFED_LINES, _SNIFFED_CHARACTERS = 20, 4096
_ARRAY_START = re.compile(r'\s*\[\s*[{"]')
_OBJECT_START = re.compile(r'\s*\{\s*"')
_OTHER_SPREADSHEETS = {".xls", ".ods"}


@contextmanager
def open_rows(
    path: str, asked: str | None, encoding: str | None, wanted: Collection[str]
) -> Iterator[Reader]:
    """`wanted` are names of which a table's header has at least one."""
    name, suffix = display_name(path), format_suffix(path)
    if asked is not None and asked not in FORMATS:
        raise unknown_name("format", asked, FORMATS)
    if asked is None and suffix in _OTHER_SPREADSHEETS:
        raise HeadlongError(f"{name} is a spreadsheet's own file. Save it as XLSX or CSV.")
    if asked == "xlsx" or (asked is None and suffix in (".xlsx", ".xlsm")):
        # openpyxl takes a tenth of a second to import.
        from headlong.files.workbook import read_workbook

        with open_binary(path, MAX_PACKAGE_BYTES) as binary:
            yield partial(read_workbook, binary, name, wanted)
        return
    with open_unpacked(path) as binary:
        if asked == "parquet" or (asked is None and (suffix == ".parquet" or _is_parquet(binary))):
            yield partial(parquet.read_parquet, binary, name)
            return
        file = as_text(binary, name, encoding)
        match asked or _text_format(suffix, file, wanted):
            case "json":
                yield partial(read_array, file, name)
            case "lines" | "jsonl" as by_line:
                yield partial(read_records, file, by_line)
            case table:
                yield _table_reader(file, name, wanted, table)


def _table_reader(
    file: io.TextIOWrapper, name: str, wanted: Collection[str], file_format: str
) -> Reader:
    # A cell keeps its own line ends.
    file.seek(0)
    file.reconfigure(newline="")
    header = find_header(file, name, wanted, quoted=file_format != "unquoted")
    if file_format not in ("csv", "unquoted"):
        header = choose_quoting(file, name, header, file_format == "tsv")
    return partial(read_table, file, header)


def _is_parquet(file: BinaryIO) -> bool:
    """A line of text may start as Parquet does, but hardly end so too."""
    start = file.read(len(parquet.MAGIC))
    if start == parquet.MAGIC:
        file.seek(-len(parquet.MAGIC), 2)
    found = start == parquet.MAGIC and file.read() == parquet.MAGIC
    file.seek(0)
    return found


def _text_format(suffix: str, file: TextIO, wanted: Collection[str]) -> str:
    if suffix in (".csv", ".tsv"):
        return "tsv" if suffix == ".tsv" else "table"
    start = file.read(_SNIFFED_CHARACTERS)
    if _ARRAY_START.match(start):
        return "json"
    rows = list(islice(read_records(file, "jsonl"), _SNIFFED_LINES))
    if suffix in JSON_LINES or 2 * sum(row.problem is None for row in rows) >= len(rows):
        return "jsonl"
    if suffix == ".json" or _OBJECT_START.match(start):
        return "json"
    return "table" if _is_table(suffix, file, wanted) else "lines"


def _is_table(suffix: str, file: TextIO, wanted: Collection[str]) -> bool:
    # Lines of text have no other column.
    if wanted and "input" not in map(column_key, wanted):
        return True
    try:
        header = find_header(file, "", wanted)
    except HeadlongError:
        return False
    rows = list(islice(read_table(file, header), _SNIFFED_LINES))
    if len(header.cells) == 1:
        # Under a name such as words.txt, a first line "input" is a line like any other.
        return header.line == 1 and not suffix and bool(rows)
    # A sentence may have the word between commas, but then the other lines do not fit it.
    fitting = sum(row.problem is None and None not in row.columns.values() for row in rows)
    if header.padded:
        return header.line == 1 and 2 * fitting > len(rows)
    return fitting > 0 if header.line == 1 else 2 * fitting > len(rows)
