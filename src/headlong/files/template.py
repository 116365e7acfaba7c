"""Fills `{column}` from a row. All other braces, and those in the data, stay text."""

import json
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from headlong.core.errors import HeadlongError, HeadlongWarning, brief

_BRACED = re.compile(r"\{([^{}\n]+)\}")


def column_key(name: str) -> str:
    return name.strip().casefold()


def braced_names(text: str) -> set[str]:
    return set(_BRACED.findall(text))


class Template:
    def __init__(self, text: str, columns: Collection[str], flag: str) -> None:
        """`columns` are those of the whole file, and `flag` is what messages call the template."""
        self._text = text
        known = {column_key(column) for column in columns}
        braced = braced_names(text)
        self._names = {name for name in braced if column_key(name) in known}
        if not self._names:
            raise HeadlongError(
                f"{flag} {brief(text)} names none of the input's columns. Put one of these in "
                f"braces: {', '.join(sorted(columns)[:20])}."
            )
        if strangers := sorted(name for name in braced - self._names if name.isidentifier()):
            warnings.warn(
                f"The input has no column {strangers[0]!r}, so {{{strangers[0]}}} in {flag} stays "
                "as it is.",
                HeadlongWarning,
                stacklevel=2,
            )

    def fill(self, row: Mapping[str, Any]) -> str | list[Any]:
        """A template that is just one column passes on a list, such as chat messages, whole."""
        if alone := _BRACED.fullmatch(self._text):
            value = _value(row, alone[1])
            return value if isinstance(value, list) else _as_text(value)
        return _BRACED.sub(
            lambda found: _as_text(_value(row, found[1])) if found[1] in self._names else found[0],
            self._text,
        )

    def values(self, row: Mapping[str, Any]) -> list[str]:
        """What `fill` takes from the row."""
        return [_as_text(_value(row, name)) for name in sorted(self._names)]


def _value(row: Mapping[str, Any], name: str) -> Any:
    columns = [name] if name in row else [key for key in row if column_key(key) == column_key(name)]
    if len(columns) > 1:
        raise HeadlongError(f"{{{name}}} could mean the column {columns[0]!r} or {columns[1]!r}.")
    if not columns or row[columns[0]] is None:
        raise HeadlongError(f"The row has no value for {{{name}}}.")
    return row[columns[0]]


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
