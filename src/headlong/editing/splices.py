"""The smallest changes to a document that turn a piece into its revision."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

from headlong.editing.formats.base import Splice
from headlong.editing.piece import Piece, UnusableError
from headlong.editing.words import PUNCTUATION, WORD_OR_SPACE
from headlong.files.matching import Matcher

_CHUNK = re.compile(r"\s+|\S+")
# Within so many characters, what one splice removes and another adds has moved.
_MOVE_REACH = 80


class Suggestion(NamedTuple):
    """Splices that only make sense together."""

    piece: Piece
    splices: list[Splice]


def between_anchors(text: str, piece: Piece, revised: str) -> list[Splice]:
    """An anchor may hold the pieces of another block, so no splice covers one."""
    parts, start, done = [], piece.start, 0
    for first, last in piece.anchors:
        if (at := revised.find(text[first:last], done)) < 0:
            raise UnusableError("The answer has no place for a footnote, a cue or the like.")
        parts.append(Splice(start, first, revised[done:at]))
        start, done = last, at + last - first
    return [*parts, Splice(start, piece.end, revised[done:])]


def suggestions(text: str, piece: Piece, revised: str, by_word: bool) -> list[Suggestion]:
    """Corrections can be taken one by one. A rewriting is one suggestion."""
    parts = [one for one in between_anchors(text, piece, revised) if _differs(text, one)]
    if not by_word:
        return [Suggestion(piece, [_trimmed(text, part) for part in parts])] if parts else []
    groups: list[list[Splice]] = []
    for splice in (_trimmed(text, hunk) for part in parts for hunk in _hunks(text, part)):
        first = next(
            (at for at, group in enumerate(groups) if _shares_a_move(text, group, splice)),
            len(groups),
        )
        groups[first:] = [[*(one for group in groups[first:] for one in group), splice]]
    return [Suggestion(piece, group) for group in groups]


def _differs(text: str, splice: Splice) -> bool:
    return text[splice.start : splice.end] != splice.text


def _hunks(text: str, part: Splice) -> list[Splice]:
    """Neighbouring words that both change are one hunk."""
    old, new = _CHUNK.findall(text, part.start, part.end), _CHUNK.findall(part.text)
    places = list(accumulate(map(len, old), initial=part.start))
    hunks: list[Splice] = []
    for tag, i, j, k, m in Matcher(old, new).get_opcodes():
        if tag != "equal":
            hunk = Splice(places[i], places[j], "".join(new[k:m]))
            if hunks and text[hunks[-1].end : hunk.start] == " ":
                last = hunks.pop()
                hunk = Splice(last.start, hunk.end, f"{last.text} {hunk.text}")
            hunks.append(hunk)
    return hunks


def _trimmed(text: str, splice: Splice) -> Splice:
    old, new = WORD_OR_SPACE.findall(text, *splice[:2]), WORD_OR_SPACE.findall(splice.text)
    lead = list(_common(old, new))
    tail = "".join(_common(old[len(lead) :][::-1], new[len(lead) :][::-1]))
    cut = sum(map(len, lead))
    kept = splice.text[cut : len(splice.text) - len(tail)]
    return Splice(splice.start + cut, splice.end - len(tail), kept)


def _common(old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    return (
        one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))
    )


def _shares_a_move(text: str, group: Sequence[Splice], later: Splice) -> bool:
    """Of a word, a mark or a line end."""

    def balance(splice: Splice) -> tuple[set[str], set[str]]:
        old, new = (
            set(WORD_OR_SPACE.findall(one.lower())) - PUNCTUATION - {" "}
            for one in (text[splice.start : splice.end], splice.text)
        )
        return old - new, new - old

    near = [balance(one) for one in group if later.start - one.end <= _MOVE_REACH]
    gone, come = balance(later)
    return any(gone & added or come & removed for removed, added in near)
