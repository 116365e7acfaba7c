"""The JSON Lines that a run writes."""

import json
import re
from dataclasses import asdict, fields
from typing import Any

from headlong.core.errors import HeadlongError
from headlong.core.result import Result
from headlong.files.records import Record

FORMAT_VERSION = 1

_OWN_FIELDS = {"format_version", "line", "error", *(field.name for field in fields(Result))}
# Lone surrogates cannot be written as UTF-8, and some readers end a line at the others.
_KEPT_ESCAPED = re.compile("[\ud800-\udfff\x7f-\x9f\u2028\u2029]")


def json_line(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return _KEPT_ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"


def result_row(record: Record, outcome: Result | HeadlongError) -> dict[str, Any]:
    """The input's columns, then ours. A column with one of our names gets `input_` before it."""
    row = {}
    for column, value in record.columns.items():
        name = column
        while name in _OWN_FIELDS or name in row or (name != column and name in record.columns):
            name = f"input_{name}"
        row[name] = value
    answer = asdict(outcome) if isinstance(outcome, Result) else {"error": str(outcome)}
    return {**row, **answer, "line": record.line, "format_version": FORMAT_VERSION}
