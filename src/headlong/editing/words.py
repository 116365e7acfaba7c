"""Prose as words, each with what the file has around it and the model never sees."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from unicodedata import normalize

# These scripts have no spaces, so each character counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# Some programs save a letter and its accents apart.
_ACCENTS = "[\u0300-\u036f\u3099\u309a]{0,4}"
_LETTERS = rf"(?:[^\W{_UNSPACED}]{_ACCENTS}){{1,40}}"
_NUMBER = r"\d{1,40}(?:[.,:]\d{1,40}){1,9}"
WORD = re.compile(rf"{_NUMBER}|{_LETTERS}(?:['\u2019]{_LETTERS})?|\S{_ACCENTS}")
LINE_END = re.compile(r"\r\n|\r|\n")

_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


@dataclass(frozen=True, slots=True)
class Word:
    """A word or a sign. The file has `gap`, `opening`, `text` and `closing`, in this order."""

    text: str
    # White space, with the next line's indentation and quote marks if it holds a line end.
    gap: str = ""
    # Marks of emphasis and HTML tags.
    opening: str = ""
    closing: str = ""
    # Where `opening` starts in the file.
    start: int = 0
    # Code, links and the like may move but never change. The model sees this in their place.
    stand_in: str | None = None

    @property
    def fixed(self) -> bool:
        return self.stand_in is not None

    @property
    def shown(self) -> str:
        return normalize("NFC", self.text) if self.stand_in is None else self.stand_in

    @property
    def marked(self) -> str:
        return self.opening + self.text + self.closing

    @property
    def end(self) -> int:
        return self.start + len(self.marked)


def split_words(text: str) -> list[Word]:
    words, end = [], 0
    for found in WORD.finditer(text):
        words.append(Word(found[0], " " * (found.start() > end), start=found.start()))
        end = found.end()
    return words


def as_shown(words: Sequence[Word]) -> str:
    return "".join(" " * bool(word.gap) + word.shown for word in words).lstrip(" ")


def as_written(words: Sequence[Word]) -> str:
    return "".join(word.gap + word.marked for word in words)[len(words[0].gap) :]


def straightened(text: str) -> str:
    """Models swap curly quotes for straight ones and back, and mean nothing by it."""
    return text.translate(_STRAIGHT_QUOTES)


def split_lines(text: str) -> list[str]:
    """With their ends. Unlike str.splitlines, as editors and Markdown count them."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)
