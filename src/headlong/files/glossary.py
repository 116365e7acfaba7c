"""A glossary as people keep it: a table of two columns, or a JSON object."""

import csv
import io
import json
import re
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from headlong.core.errors import HeadlongError
from headlong.files.encoding import STANDARD_INPUT, open_text

Rows: TypeAlias = dict[int, list[str]]

_MOST_CHARACTERS = 2**22
_DELIMITERS = "\t;,|"
_MOST_TITLE_ROWS = 30
_FROM = re.compile(r"source( (term|text|language))?|terms?", re.IGNORECASE)
_TO = re.compile(r"target( (term|text|language))?|translations?", re.IGNORECASE)
_HEADER = re.compile(
    rf"{_FROM.pattern}|{_TO.pattern}|english"
    r"|(en|de|fr|es|it|pt|nl|ro|ru|zh|ja|ko)([-_][a-z]{2})?"
    r"|german|french|spanish|italian|portuguese|dutch|romanian|russian|chinese|japanese|korean"
    r"|deutsch|englisch|français|español",
    re.IGNORECASE,
)


def read_glossary(path: str) -> object:
    """A row whose cells each name a language, or what their column is for, is a header."""
    if path == STANDARD_INPUT:
        raise HeadlongError("The glossary must be a file, and not standard input.")
    with open_text(path, remedy="save the glossary as UTF-8") as file:
        text = file.read(_MOST_CHARACTERS + 1)
    if len(text) > _MOST_CHARACTERS:
        raise HeadlongError(f"{path} has more than {_MOST_CHARACTERS} characters.")
    try:
        if Path(path).suffix.lower() == ".json":
            return json.loads(text)
        tables = [_rows(text, delimiter) for delimiter in _DELIMITERS]
    except (ValueError, RecursionError, csv.Error) as error:
        raise HeadlongError(f"Cannot read the glossary {path}: {error}.") from None
    rows = min(map(_below_header, tables), key=lambda rows: sum(len(r) != 2 for r in rows.values()))
    glossary: dict[str, str] = {}
    for line, cells in rows.items():
        if len(cells) != 2 or not cells[0]:
            raise HeadlongError(
                f"Line {line} of {path} must have a term and its translation. Any further column "
                "needs a header that names those two `source` and `target`."
            )
        if glossary.setdefault(*cells) != cells[1]:
            raise HeadlongError(f"Line {line} of {path} translates {cells[0]!r} a second time.")
    return glossary


def _below_header(rows: Rows) -> Rows:
    """A title may stand above a header, and only one that names the columns' roles orders them."""
    for line, cells in islice(rows.items(), _MOST_TITLE_ROWS):
        below = {later: row for later, row in rows.items() if later > line}
        roles = [
            [at for at, cell in enumerate(cells) if role.fullmatch(cell)] for role in (_FROM, _TO)
        ]
        if all(len(places) == 1 for places in roles):
            return {n: [row[at] for (at,) in roles if at < len(row)] for n, row in below.items()}
        if len(cells) == 2:
            return below if all(map(_HEADER.fullmatch, cells)) else rows
    return rows


def _rows(text: str, delimiter: str) -> Rows:
    """By their lines, without empty rows and without the empty cells at a row's end."""
    reader, rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), {}
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not (reader.line_num == 1 and cells[0].lower().startswith("sep=")):
            rows[reader.line_num] = cells
    return rows
