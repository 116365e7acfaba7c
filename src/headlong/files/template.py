"""Fills `{column}` from a row. Braces around anything but a name, and those in data, stay text."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Any

from headlong.core.errors import HeadlongError, brief
from headlong.files.records import cell_text

# What is in double braces, or else what is in single ones.
_BRACED = re.compile(r"\{\{([^{}\n]+)\}\}|\{([^{}\n]+)\}")
_NAME = re.compile(r"[^\W\d][\w -]*")
_MAX_LISTED = 20


def column_key(name: str) -> str:
    """Names match in any case, with any white space, and however their accents are stored."""
    return unicodedata.normalize("NFC", " ".join(name.split()).casefold())


def listed(columns: Iterable[str]) -> str:
    return ", ".join(" ".join(name.split())[:80] for name in islice(columns, _MAX_LISTED))


def braced_names(text: str) -> set[str]:
    return {double or single for double, single in _BRACED.findall(text)}


class Template:
    def __init__(self, text: str, columns: Collection[str], flag: str) -> None:
        """`columns` are those of the whole file, and `flag` is what messages call the template."""
        self._text = text
        self._known = known = {column_key(column) for column in columns}
        self._names = {name for name in braced_names(text) if column_key(name) in known}
        if not self._names:
            raise HeadlongError(
                f"{flag} {brief(text)} names none of the input's columns. Put one of these in "
                f"braces: {listed(columns)}."
            )
        for _, name in _BRACED.findall(text):
            if name and name not in self._names and _is_meant_as_column(name, known):
                raise HeadlongError(
                    f"{flag} has {{{name}}}, but the input's columns are: {listed(columns)}. If "
                    f"the braces are text, write {{{{{name}}}}}."
                )

    def fill(self, row: Mapping[str, Any]) -> str | list[Any]:
        """A template that is just one column passes on a list, such as chat messages, whole."""
        if (alone := _BRACED.fullmatch(self._text)) and alone[2]:
            value = _value(row, alone[2])
            return value if isinstance(value, list) else cell_text(value)

        def filled(found: re.Match[str]) -> str:
            double, single = found.groups()
            if single:
                return cell_text(_value(row, single)) if single in self._names else found[0]
            if double in self._names:
                return f"{{{cell_text(_value(row, double))}}}"
            return f"{{{double}}}" if _is_meant_as_column(double, self._known) else found[0]

        return _BRACED.sub(filled, self._text)

    def values(self, row: Mapping[str, Any]) -> list[str]:
        """What `fill` takes from the row."""
        return [cell_text(_value(row, name)) for name in sorted(self._names)]


def _is_meant_as_column(name: str, known: set[str]) -> bool:
    return bool(_NAME.fullmatch(name) or get_close_matches(column_key(name), known, cutoff=0.8))


def _value(row: Mapping[str, Any], name: str) -> Any:
    columns = [name] if name in row else [key for key in row if column_key(key) == column_key(name)]
    if len(columns) > 1:
        raise HeadlongError(f"{{{name}}} could mean the column {columns[0]!r} or {columns[1]!r}.")
    if not columns or row[columns[0]] is None:
        raise HeadlongError(f"The row has no value for {{{name}}}.")
    return row[columns[0]]
