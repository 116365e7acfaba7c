"""A glossary as people keep it: a table of two columns, or a JSON object."""

import json
import re
from itertools import islice
from typing import TextIO, TypeAlias

from headlong.core.errors import HeadlongError
from headlong.files.compression import format_suffix
from headlong.files.delimited import Dialect, read_rows
from headlong.files.encoding import STANDARD_INPUT
from headlong.files.sources import open_text

Rows: TypeAlias = dict[int, list[str]]

_MAX_CHARACTERS = 2**22
_DELIMITERS = "\t;,|"
_MAX_TITLE_ROWS = 30
_OBJECT_START = re.compile(r'\s*\{\s*"')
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
    with open_text(path, 4 * _MAX_CHARACTERS, remedy="save the glossary as UTF-8") as file:
        text = file.read(_MAX_CHARACTERS + 1)
        if len(text) > _MAX_CHARACTERS:
            raise HeadlongError(f"{path} has more than {_MAX_CHARACTERS} characters.")
        if format_suffix(path) == ".json" or _OBJECT_START.match(text):
            return _from_json(text, path)
        tables = [_rows(file, Dialect(delimiter)) for delimiter in _DELIMITERS]
    rows = min(map(_below_header, tables), key=lambda rows: sum(len(r) != 2 for r in rows.values()))
    glossary: dict[str, str] = {}
    for line, cells in rows.items():
        if not cells or any("\n" in cell for cell in cells):
            raise HeadlongError(
                f'A quote (") in line {line} of {path} does not end where it should. Put quotes '
                'around such a cell, and write each of its own as "".'
            )
        if len(cells) != 2 or not cells[0]:
            raise HeadlongError(
                f"Line {line} of {path} must have a term and its translation. Any further column "
                "needs a header that names those two `source` and `target`."
            )
        if glossary.setdefault(*cells) != cells[1]:
            raise HeadlongError(f"Line {line} of {path} translates {cells[0]!r} a second time.")
    return glossary


def _from_json(text: str, path: str) -> object:
    def each_once(pairs: list[tuple[str, object]]) -> dict[str, object]:
        members: dict[str, object] = {}
        for term, translation in pairs:
            if members.setdefault(term, translation) != translation:
                raise HeadlongError(f"{path} translates {term!r} a second time.")
        return members

    try:
        return json.loads(text, object_pairs_hook=each_once)
    except (ValueError, RecursionError) as error:
        raise HeadlongError(f"Cannot read the glossary {path}: {error}.") from None


def _below_header(rows: Rows) -> Rows:
    """A title may stand above a header, and only one that names the columns' roles orders them."""
    for line, cells in islice(rows.items(), _MAX_TITLE_ROWS):
        below = {later: row for later, row in rows.items() if later > line}
        roles = [
            [at for at, cell in enumerate(cells) if role.fullmatch(cell)] for role in (_FROM, _TO)
        ]
        if all(len(places) == 1 for places in roles):
            return {n: [row[at] for (at,) in roles if at < len(row)] for n, row in below.items()}
        if len(cells) == 2:
            return below if all(map(_HEADER.fullmatch, cells)) else rows
    return rows


def _rows(file: TextIO, dialect: Dialect) -> Rows:
    """By their lines, without empty rows or empty cells at a row's end. A bad row has no cells."""
    rows = {}
    for row in read_rows(file, dialect):
        cells = [cell.strip() for cell in row.cells]
        while cells and not cells[-1]:
            cells.pop()
        if row.problem or (cells and not (row.line == 1 and cells[0].lower().startswith("sep="))):
            rows[row.line] = cells
    return rows
