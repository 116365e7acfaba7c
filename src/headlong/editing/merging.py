"""Works an answer into the words that it answers. It changes words, and nothing around them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import NamedTuple

from rapidfuzz.distance import Indel

from headlong.editing.blocks import Syntax
from headlong.editing.house_style import HouseStyle
from headlong.editing.inline import same_markup
from headlong.editing.piece import EMPTY, MARKUP, UnusableError
from headlong.editing.words import PUNCTUATION, WORD, Word, as_written, split_words, straightened

# How alike a few words must be to a stand-in, to be taken for the model's spelling of it.
_RECOGNISABLE = 0.7
# What each word more or less takes from that likeness.
_SIZE_COST = 0.05
# A line end moves at most this many words on, to find a space.
_LINE_END_REACH = 3


class Replacement(NamedTuple):
    """A run of old words, and the new words that take its place."""

    equal: bool
    old: range
    new: range


def differences(old: Sequence[Word], new: Sequence[Word]) -> list[Replacement]:
    return _steps(_keys(old), _keys(new))


def merge(
    old: Sequence[Word], words: Sequence[Word], steps: Sequence[Replacement], style: HouseStyle
) -> str:
    """The new words, with the marks, gaps and typography of the old ones."""
    new = list(words)
    # For each old word, the first and the last of the new words that take its place.
    places: list[tuple[int, int]] = []
    spaced_as_before: set[int] = set()
    for equal, was, now in steps:
        count, new_count = len(was), len(now)
        if not equal:
            gone = old[was.start : was.stop]
            if _loses_emphasis(gone, new_count) or any(map(_has_marks_inside, gone)):
                raise UnusableError("The answer has lost words that have markup.")
            come = style.usage.typography.restyle(gone, new[now.start : now.stop])
            new[now.start : now.stop] = spelt_like(old, come, style.syntax)
        for step, index in enumerate(was):
            first, last = step * new_count // count, -(-(step + 1) * new_count // count) - 1
            places.append((now.start + first, now.start + last))
            if equal:
                word, at = old[index], now.start + step
                special = word.gap not in ("", " ")
                stays = index and at and (special or (step and _keeps_gap(old[index - 1], word)))
                gap = word.gap if stays else new[at].gap
                new[at] = replace(new[at], text=word.text, source=word.source, gap=gap)
                spaced_as_before.update([index] if stays else [])

    if not new:
        raise UnusableError(EMPTY)
    for index, (word, (first, last)) in enumerate(zip(old, places, strict=True)):
        opens, closes = min(first, len(new) - 1), max(last, 0)
        new[opens] = replace(new[opens], opening=new[opens].opening + word.opening)
        new[closes] = replace(new[closes], closing=new[closes].closing + word.closing)
        if index and index not in spaced_as_before and word.gap not in ("", " "):
            _place_gap(word.gap, new, first)
    if not same_markup(old, new, style.syntax):
        raise UnusableError(MARKUP)
    return as_written([replace(new[0], gap=""), *new[1:]])


def spelt_like(old: Sequence[Word], new: Sequence[Word], syntax: Syntax) -> list[Word]:
    """With the format's escapes. A word that the old ones spell in their own way keeps that."""
    own = {word.text: word.source for word in old if word.source and not word.marks}
    spellings = (
        word.spelt if word.fixed else own.get(word.text) or syntax.escape(word.text) for word in new
    )
    return [
        word if spelling == word.spelt else replace(word, source=spelling)
        for word, spelling in zip(new, spellings, strict=True)
    ]


def _loses_emphasis(words: Sequence[Word], new_count: int) -> bool:
    """Whether marks open and close within words that go, with no telling which take their place."""
    first = next((at for at, word in enumerate(words) if word.opening), len(words))
    last = max((at for at, word in enumerate(words) if word.closing), default=-1)
    all_of_them = last - first + 1 == len(words) and new_count > 0
    return first <= last and new_count != len(words) and not all_of_them


def _has_marks_inside(word: Word) -> bool:
    around = len(word.opening) + len(word.closing)
    return not word.fixed and sum(len(mark.text) for mark in word.marks) > around


def _steps(old: Sequence[str], new: Sequence[str]) -> list[Replacement]:
    opcodes = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [Replacement(tag == "equal", range(i, j), range(k, m)) for tag, i, j, k, m in opcodes]


def _keys(words: Sequence[Word]) -> list[str]:
    return [f"\0{word.start}" if word.fixed else straightened(word.shown) for word in words]


def _keeps_gap(before: Word, word: Word) -> bool:
    """Between two words that both stay, a model may only mend the spaces around punctuation."""
    beside_punctuation = word.text in PUNCTUATION or (before.text in PUNCTUATION and not word.fixed)
    return not beside_punctuation


def _place_gap(gap: str, words: list[Word], first: int) -> None:
    """A text that has grown shorter may lose a line end that only wrapped it."""
    for at in range(max(first, 1), min(first + _LINE_END_REACH, len(words))):
        if words[at].gap == " ":
            words[at] = replace(words[at], gap=gap)
            return
    if gap.strip(" ").startswith("\t"):
        raise UnusableError("The answer leaves no place for a tab.")


def words_of(answer: str, old: Sequence[Word]) -> list[Word]:
    """With each fixed word where the answer has its stand-in, if it has it."""
    new = split_words(answer)
    if not any(word.fixed for word in old):
        return new
    new = _with_clitics_apart(new, old)
    owners, parts = [], []
    for index, word in enumerate(old):
        for part in WORD.findall(word.shown) if word.fixed else [word.shown]:
            owners.append(index)
            parts.append(straightened(part).casefold())
    # For each new word, the old one of which it is an unchanged part.
    claims: list[int | None] = [None] * len(new)
    for equal, was, now in _steps(parts, [key.casefold() for key in _keys(new)]):
        if equal:
            claims[now.start : now.stop] = owners[was.start : was.stop]
    # Half a match, such as the braces of another placeholder, is none.
    for index, word in enumerate(old):
        if word.fixed and not _is_whole(word, index, claims):
            claims = [None if claim == index else claim for claim in claims]
    runs: dict[int, tuple[int, Word]] = {}
    # A short one may also be a part of a longer one.
    for index, word in sorted(enumerate(old), key=lambda pair: -len(pair[1].stand_in or "")):
        if word.fixed and (
            run := _find(word, index, new, claims, owners.index(index) / len(owners))
        ):
            start, end = run
            claims = [-1 if start <= at < end else claim for at, claim in enumerate(claims)]
            runs[start] = end, replace(word, gap=new[start].gap, opening="", closing="")
    for start, (end, word) in sorted(runs.items(), reverse=True):
        new[start:end] = [word]
    return new


def _with_clitics_apart(new: list[Word], old: Sequence[Word]) -> list[Word]:
    """In "Z1's" and "l'Z1", only a part of the word is the stand-in."""
    fixed = {part.casefold() for word in old if word.fixed for part in WORD.findall(word.shown)}
    words = []
    for word in new:
        parts = re.split("(['\u2019])", word.text)
        if (
            len(parts) > 1
            and word.text.casefold() not in fixed
            and all(parts)
            and fixed.intersection(map(str.casefold, parts[::2]))
        ):
            words += [
                replace(word, text=parts[0]),
                *(Word(part, start=word.start + 1) for part in parts[1:]),
            ]
        else:
            words.append(word)
    return words


def _is_whole(word: Word, index: int, claims: list[int | None]) -> bool:
    own = [at for at, claim in enumerate(claims) if claim == index]
    return bool(own) and len(own) == len(WORD.findall(word.shown)) == own[-1] - own[0] + 1


def _find(
    word: Word, index: int, new: list[Word], claims: list[int | None], share: float
) -> tuple[int, int] | None:
    """The run of new words that is most like its stand-in, of those that no other word claims.

    Of equal ones, it is the nearest to that `share` of the answer.
    """
    wanted, size = _normalised(word.shown), len(WORD.findall(word.shown))
    if _is_whole(word, index, claims):
        return claims.index(index), claims.index(index) + size
    best, run = (_RECOGNISABLE, -1.0), None
    for start in range(len(new)):
        for end in range(start + 1, min(start + size + 2, len(new)) + 1):
            if claims[end - 1] not in (None, index):
                break
            found = _normalised("".join(part.text for part in new[start:end]))
            likeness = Indel.normalized_similarity(wanted, found)
            score = likeness - _SIZE_COST * abs(end - start - size), -abs(start / len(new) - share)
            if score > best:
                best, run = score, (start, end)
    return run


def _normalised(text: str) -> str:
    return "".join(straightened(text).casefold().replace("`", "").split())
