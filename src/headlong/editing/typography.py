"""Gives a model's words the typography of the document."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from unicodedata import is_normalized, normalize

from headlong.editing.words import INVISIBLE, LIGATURES, Word, legible

# Words that are less alike than this are different words, and share no soft hyphen.
_SAME_WORD = 0.5
_BETWEEN_WORDS = "\0"


@dataclass(frozen=True)
class Typography:
    curly_apostrophes: bool
    # None where the document has no such marks, and so no habit.
    curly_quotes: bool | None
    decomposed: bool

    @staticmethod
    def of(prose: str) -> "Typography":
        def count(signs: str) -> int:
            return sum(map(prose.count, signs))

        quotes = count("\u201c\u201d") - count('"')
        return Typography(
            (count("\u2019") - count("'") or quotes) > 0,
            quotes > 0 if quotes else None,
            not is_normalized("NFC", prose) and is_normalized("NFD", prose),
        )

    def restyle(self, old: Sequence[Word], new: Sequence[Word]) -> list[Word]:
        """`new` takes the place of `old`."""
        was = "".join(word.text for word in old if not word.fixed)
        now = _BETWEEN_WORDS.join("" if word.fixed else word.text for word in new)
        if INVISIBLE.search(was):
            now = _with_invisibles(was, now)
        for ligature in set(was) & LIGATURES:
            now = now.replace(legible(ligature), ligature)
        if self.decomposed or not is_normalized("NFC", was):
            now = normalize("NFD", now)
        curly = "\u2019" in was or ("'" not in was and self.curly_apostrophes)
        now = re.sub(r"(?<=\w)['\u2019](?=\w)", "\u2019" if curly else "'", now)
        return [
            word if word.fixed else replace(word, text=self._quote_mark(text, word))
            for word, text in zip(new, now.split(_BETWEEN_WORDS), strict=False)
        ]

    def _quote_mark(self, text: str, word: Word) -> str:
        opens = bool(word.gap) or not word.start
        if text == "'" and self.curly_apostrophes:
            return "\u2018" if opens else "\u2019"
        if text == '"' and self.curly_quotes:
            return "\u201c" if opens else "\u201d"
        return text


def _with_invisibles(old: str, new: str) -> str:
    """Each goes after the letter that it followed, or after what replaced that letter."""
    new = INVISIBLE.sub("", new)
    matcher = SequenceMatcher(None, legible(old).lower(), new.lower(), autojunk=False)
    if matcher.ratio() < _SAME_WORD:
        return new
    steps = matcher.get_opcodes()
    for found in reversed(list(INVISIBLE.finditer(old))):
        place = len(legible(old[: found.start()]))
        _, start, end, new_start, new_end = next(step for step in steps[::-1] if step[1] <= place)
        at = new_start if start == end else min(new_start + place - start, new_end)
        new = new[:at] + found[0] + new[at:]
    return new
