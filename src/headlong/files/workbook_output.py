"""A run's results as a workbook, which is written once all of them are there."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from headlong.core.atomic import rewrite_file
from headlong.core.errors import HeadlongError
from headlong.files.records import Record, cell_text
from headlong.files.results import TABLE_FIELDS, ResultLayout
from headlong.files.workbook import MAX_CELL_LENGTH, MAX_SHEET_ROWS, workbook_of

_TOO_LONG = f"The answer has more than a cell's {MAX_CELL_LENGTH} characters, and is cut there."


def check_fits(records: Iterator[Record]) -> None:
    for count, record in enumerate(records, 2):
        longest = max((len(cell_text(value)) for value in record.columns.values()), default=0)
        if count > MAX_SHEET_ROWS or longest > MAX_CELL_LENGTH:
            raise HeadlongError(
                f"A workbook holds {MAX_SHEET_ROWS} rows, and a cell {MAX_CELL_LENGTH} characters. "
                f"Line {record.line} is past that: write a .jsonl or .csv file."
            )


def write_workbook(
    output: Path, rows: Path, layout: ResultLayout, records: Callable[[], Iterator[Record]]
) -> None:
    """`rows` has the results as JSON Lines. The input's cells come from the input itself."""

    def cells() -> Iterator[list[object]]:
        yield [*layout.names]
        with rows.open(encoding="utf-8") as lines:
            for record, line in zip(records(), filter(str.strip, lines), strict=True):
                given, own = (record.exact or record.columns) | record.formatted, json.loads(line)
                if len(own.get("text", "")) > MAX_CELL_LENGTH:
                    own["error"] = _TOO_LONG
                yield [*map(given.get, layout.columns), *map(own.get, TABLE_FIELDS)]

    rewrite_file(output, workbook_of(cells()))
