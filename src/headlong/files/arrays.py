"""The rows of a file that is one JSON array, read without holding all of it.

ijson cannot do this job. It gives up at a NaN, which Python and pandas write, turns half of a
surrogate pair into another character, and tells neither a row's line nor a number's digits.
"""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from headlong.core.errors import HeadlongError
from headlong.files.encoding import MAX_TEXT_LENGTH
from headlong.files.records import MAX_NESTING, Record, parse_json

_BLOCK_CHARACTERS = 2**16
_TOKEN = re.compile("[^\\s\N{BYTE ORDER MARK}\x1a]")
# This only finds where an item ends, so no number can be too large for it.
_END_FINDER = json.JSONDecoder(parse_int=len, parse_float=len)


def read_array(file: TextIO, name: str) -> Iterator[Record]:
    """An item is an object, or a string for {input}. Past broken JSON, no row can be found."""
    text = _Scanner(file, name)
    if not text.takes("["):
        raise text.error(
            f"it starts with {text.next_character()!r}, but must be an array of rows, such as "
            '[{"input": "..."}]. To take each line as it stands, pass --format lines'
        )
    while not text.takes("]"):
        line, item = text.item()
        yield parse_json(line, f'{{"input": {item}}}' if item.startswith('"') else item)
        if not text.takes(",") and text.next_character() != "]":
            raise text.error("a comma or the closing bracket is missing")
    if text.next_character():
        raise text.error("there is more after the array")


class _Scanner:
    def __init__(self, file: TextIO, name: str) -> None:
        file.seek(0)
        self._file, self._name = file, name
        self._text, self._place, self._line = "", 0, 1

    def error(self, problem: str) -> HeadlongError:
        return HeadlongError(f"Cannot read line {self._line} of {self._name} as JSON: {problem}.")

    def next_character(self) -> str:
        """Skips white space. At the file's end, this is empty."""
        while not (found := _TOKEN.search(self._text, self._place)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def takes(self, character: str) -> bool:
        if found := self.next_character() == character:
            self._place += 1
        return found

    def item(self) -> tuple[int, str]:
        self.next_character()
        line = self._line
        while True:
            try:
                _, end = _END_FINDER.raw_decode(self._text, self._place)
                # A number may go on in the next block.
                if end < len(self._text) or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                if len(self._text) - self._place > MAX_TEXT_LENGTH:
                    problem = f"the row is broken, or has more than {MAX_TEXT_LENGTH} characters"
                    raise self.error(problem) from None
                if not self._read_more():
                    self._move_to(error.pos)
                    raise self.error(error.msg) from None
            except RecursionError:
                raise self.error(f"the row is nested more than {MAX_NESTING} deep") from None
        item = self._text[self._place : end]
        self._move_to(end)
        return line, item

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._place, place)
        self._place = place

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a long item is parsed only a few times."""
        if block := self._file.read(max(_BLOCK_CHARACTERS, len(self._text) - self._place)):
            self._text, self._place = self._text[self._place :] + block, 0
        return bool(block)
