"""Jupyter notebooks: the Markdown cells, changed inside their strings of JSON."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from headlong.core.errors import HeadlongError
from headlong.editing.blocks import Excerpt, ProseBlock, Span
from headlong.editing.formats.base import Format
from headlong.editing.formats.markdown import markdown_blocks
from headlong.editing.words import MarkupRole

_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_TOKEN = re.compile(rf"({_STRING})(\s*:)?|[][{{}}]")
# The last is what stands between two strings of a list.
_ESCAPE = re.compile(r'\\u[dD][89abAB]..\\u....|\\u....|\\.|"\s*,\s*"')
# In the notebook, its list of cells, and a cell.
_CELL_DEPTH = 3


@dataclass
class _Cell:
    is_markdown: bool = False
    strings: list[tuple[int, int]] = field(default_factory=list)


class Notebook(Format):
    def read(self, text: str) -> Iterator[ProseBlock]:
        _check(text)
        for cell in _cells(text):
            if cell.is_markdown and cell.strings:
                raw = Excerpt.of(text, cell.strings[0][0] + 1, cell.strings[-1][1] - 1)
                source = raw.decoded(
                    Span(
                        *one.span(), MarkupRole.TEXT, "" if one[0][0] == '"' else _unescaped(one[0])
                    )
                    for one in _ESCAPE.finditer(raw.text)
                )
                for block in markdown_blocks(source.text):
                    yield block.within(source, self._escaped)

    def _escaped(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=self._keeps_to_ascii)[1:-1]

    @cached_property
    def _keeps_to_ascii(self) -> bool:
        return self.text.isascii() and bool(re.search(r"\\u(?!00[01])", self.text))


def _unescaped(escape: str) -> str:
    """Half of a surrogate pair is no character that a tokenizer takes."""
    return str(json.loads(f'"{escape}"')).encode(errors="replace").decode()


def _check(text: str) -> None:
    try:
        notebook = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise HeadlongError(f"It is not JSON: {error}.") from None
    if not isinstance(notebook, dict) or not isinstance(notebook.get("cells"), list):
        raise HeadlongError("It is no notebook of version 4. Save it with a current Jupyter.")


def _cells(text: str) -> Iterator[_Cell]:
    """json keeps no places, so the valid text is read once more, for its strings and brackets."""
    # For each open bracket, the last key inside it.
    keys: list[str] = []
    cell = _Cell()
    for token in _TOKEN.finditer(text):
        in_cell = len(keys) >= _CELL_DEPTH and keys[0] == '"cells"'
        if token[2]:
            keys[-1] = token[1]
        elif token[1]:
            if in_cell and keys[2] == '"source"':
                cell.strings.append(token.span())
            elif in_cell and keys[2] == '"cell_type"':
                cell.is_markdown = token[1] == '"markdown"'
        elif token[0] in "[{":
            keys.append("")
        else:
            if in_cell and len(keys) == _CELL_DEPTH:
                yield cell
                cell = _Cell()
            keys.pop()
