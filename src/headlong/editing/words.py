"""Prose as words, each with what the file has around it and the model never sees."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import accumulate, pairwise
from typing import NamedTuple
from unicodedata import normalize

import sentencex

# These scripts have no spaces, so each character counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# Some programs save a letter and its accents apart.
_ACCENTS = "[\u0300-\u036f\u3099\u309a]{0,4}"
# Soft hyphens, joiners, spaces without width and marks of direction.
INVISIBLE_SIGN = "[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff]"
_LETTER = rf"[^\W{_UNSPACED}]{_ACCENTS}"
_LETTERS = rf"{_LETTER}(?:{INVISIBLE_SIGN}{{0,4}}{_LETTER}){{0,63}}"
_NUMBER = r"\d{1,40}(?:[.,:]\d{1,40}){1,9}"
WORD = re.compile(rf"{_NUMBER}|{_LETTERS}(?:['\u2019]{_LETTERS})?|\.\.\.|\S{_ACCENTS}")
WORD_OR_SPACE = re.compile(rf"{WORD.pattern}|\s+")
INVISIBLE = re.compile(f"{INVISIBLE_SIGN}+")
PUNCTUATION = frozenset(",.;:!?")
SENTENCE_ENDS = frozenset(".!?")
LIGATURES = frozenset("\ufb00\ufb01\ufb02\ufb03\ufb04\ufb05\ufb06")
LINE_END = re.compile(r"\r\n|\r|\n")
_SYLLABIC = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3]")

_TO_ASCII = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bc", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-")
    | {"\u2026": "..."}
)
_STARTERS = frozenset(':"\u201c\u201e\u00ab\u2018')
_UNTIED = str.maketrans({ligature: normalize("NFKC", ligature) for ligature in LIGATURES})


class MarkupRole(Enum):
    """What a piece of markup is to its sentence."""

    # An escape or an entity, which stands for ordinary text.
    TEXT = auto()
    # Code, a formula or the like: a word that may move and never changes.
    FIXED = auto()
    # Marks, which a reader does not see. A point is one without a partner, such as a label.
    OPENING = auto()
    CLOSING = auto()
    POINT = auto()
    # No sentence runs across it.
    BREAK = auto()


class Mark(NamedTuple):
    text: str
    role: MarkupRole
    anchored: bool
    # Whether it stands before its word.
    leads: bool


class GapKind(Enum):
    SPACE = auto()
    # A line end that only wraps the text.
    WRAP = auto()
    ANCHOR = auto()


@dataclass(frozen=True, slots=True)
class Word:
    """A word or a symbol. The file has `gap`, `opening`, `text` and `closing`, in this order."""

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
    # Whether no correction may change it, and whether that is because quotes or brackets hold it.
    protected: bool = False
    quoted: bool = False
    # How the file spells `text`, if that is with escapes or with marks inside it.
    source: str | None = None
    # The marks of `opening`, `source` and `closing`, one by one.
    marks: tuple[Mark, ...] = ()
    gap_kind: GapKind = GapKind.SPACE

    @property
    def fixed(self) -> bool:
        return self.stand_in is not None

    @property
    def shown(self) -> str:
        return (legible(self.text) or self.text) if self.stand_in is None else self.stand_in

    @property
    def spelt(self) -> str:
        return self.text if self.source is None else self.source

    @property
    def marked(self) -> str:
        return self.opening + self.spelt + self.closing

    def joined(self, other: "Word") -> "Word":
        """One word for this and the next."""
        between = self.closing + other.gap + other.opening
        return replace(
            self,
            text=self.text + " " * bool(other.gap) + other.text,
            source=self.spelt + between + other.spelt,
            closing=other.closing,
            marks=self.marks + other.marks,
        )

    def fused(self, other: "Word") -> "Word":
        """As `joined`, for a fixed word. If a mark parts the two, all marks become part of it."""
        word = self.joined(other)
        if not (self.closing or other.opening):
            return word
        return replace(word, opening="", closing="", marks=(), source=word.marked)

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


def sentences(words: Sequence[Word]) -> list[range]:
    # A full stop within code or a link ends no sentence.
    texts = [" " * bool(word.gap) + ("Z" if word.fixed else word.text) for word in words]
    ends = list(accumulate(map(len, texts)))
    cuts, offset = {0, len(words)}, 0
    for sentence in sentencex.segment("en", "".join(texts)):
        at = bisect_left(ends, offset + len(sentence.rstrip())) + 1
        offset += len(sentence)
        if at < len(words) and (words[at].gap or not words[at - 1].text.isascii()):
            cuts.add(at)
    return [range(start, end) for start, end in pairwise(sorted(cuts))]


def first_words(words: Sequence[Word]) -> frozenset[int]:
    """Where a capital letter may be there only because a sentence or a quotation starts."""
    opened = [at + 1 for at, word in enumerate(words) if word.text in _STARTERS]
    starts = [span.start for span in sentences(words)] + opened
    return frozenset(
        next((at for at in range(start, len(words)) if words[at].shown[0].isalnum()), start)
        for start in starts
    )


def legible(text: str) -> str:
    """Without the typography that would keep a model or a dictionary from knowing a word."""
    return text if text.isascii() else normalize("NFC", INVISIBLE.sub("", text)).translate(_UNTIED)


def straightened(text: str) -> str:
    """Models swap curly quotes and dashes for typewriter ones and back, and mean nothing by it."""
    return text.translate(_TO_ASCII)


def written_length(text: str) -> int:
    """In letters. A character of Chinese, Japanese or Korean says about as much as three."""
    return len(text) + 2 * len(_SYLLABIC.findall(text))


def split_lines(text: str) -> list[str]:
    """The lines with their ends. Unlike str.splitlines, as editors and Markdown count them."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def line_starts(text: str) -> list[int]:
    """The offset of each line, and then the text's length."""
    return list(accumulate(map(len, split_lines(text)), initial=0))
