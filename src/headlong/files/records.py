"""A row of an input file, and the files that have one on each line."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TextIO

from headlong.core.errors import first_line
from headlong.files.encoding import MAX_TEXT_LENGTH

JSON_LINES = {".jsonl", ".ndjson"}
MAX_NESTING = 64


class FormattedValue(NamedTuple):
    """A workbook's number, date or time."""

    value: object
    number_format: str


@dataclass(frozen=True)
class Record:
    line: int
    columns: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    # A table's cells as they were saved. `columns` has them tidied for a prompt: with "\n" for each
    # line end, and without spaces after a comma.
    exact: dict[str, Any] | None = None
    formatted: dict[str, FormattedValue] = field(default_factory=dict)


class Number(float):
    """A number of JSON that keeps its digits: a float alone would turn 7.40 into 7.4."""

    digits: str


def to_json(value: object) -> str:
    """As json.dumps, which has no way to write a number's own digits."""
    if isinstance(value, Number):
        return value.digits
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(to_json, value))}]"
    if isinstance(value, dict):
        members = (f"{to_json(str(key))}: {to_json(member)}" for key, member in value.items())
        return f"{{{', '.join(members)}}}"
    return json.dumps(value, ensure_ascii=False)


def cell_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else to_json(value)


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str | None]]:
    """From the file's start, with their ends. A line that is too long is None."""
    file.seek(0)
    number = 0
    while line := file.readline(MAX_TEXT_LENGTH + len("\r\n")):
        number += 1
        if len(line.rstrip("\r\n")) > MAX_TEXT_LENGTH:
            while line and not line.endswith(("\r", "\n")):
                line = file.readline(MAX_TEXT_LENGTH)
            yield number, None
        else:
            # Joining files leaves byte order marks inside; old editors end a file with Ctrl-Z.
            yield number, line.lstrip("\N{BYTE ORDER MARK}").rstrip("\x1a")


def too_long(number: int) -> Record:
    return Record(number, problem=f"The line has more than {MAX_TEXT_LENGTH} characters.")


def read_records(file: TextIO, file_format: str) -> Iterator[Record]:
    """Blank lines are no rows; a bad line is a row with a problem."""
    for number, line in numbered_lines(file):
        if line is None:
            yield too_long(number)
        elif text := line.rstrip().rstrip("\x1a"):
            yield (
                parse_json(number, text)
                if file_format == "jsonl"
                else Record(number, {"input": text})
            )


def parse_json(number: int, line: str) -> Record:
    too_deep = Record(number, problem=f"The line is nested more than {MAX_NESTING} deep.")
    try:
        # Python and pandas write a missing number as NaN, which JSON lacks.
        value = json.loads(line, parse_constant=lambda _: None, parse_float=_finite)
    except json.JSONDecodeError as error:
        return Record(number, problem=f"The line is not JSON: {error.msg} (column {error.colno}).")
    except ValueError as error:
        return Record(number, problem=f"The line has too large a number: {first_line(error)}.")
    except RecursionError:
        return too_deep
    if not isinstance(value, dict):
        return Record(number, problem='The line must be a JSON object, such as {"input": "..."}.')
    return Record(number, value) if nested_within(value, MAX_NESTING) else too_deep


def _finite(digits: str) -> Number:
    if math.isinf(number := Number(digits)):
        raise ValueError(digits[:40])
    number.digits = digits
    return number


def nested_within(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    members = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(nested_within(member, depth - 1) for member in members)
