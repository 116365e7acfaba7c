"""Stand-ins: what a model sees in place of text that it must not change or cannot tokenise."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import count

from headlong.editing.words import Word
from headlong.tokenizer.base import Tokenizer

_MAX_STAND_IN_LENGTH = 80
_REMEMBERED_WORDS = 2**14


def fresh_names(text: str) -> Iterator[str]:
    """Short words that any tokenizer can spell, and that the text lacks."""
    taken = set(re.findall(r"Z[0-9]+", text))
    return (name for number in count(1) if (name := f"Z{number}") not in taken)


class StandIns:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.can_write = lru_cache(_REMEMBERED_WORDS)(self._round_trips)

    def _round_trips(self, text: str) -> bool:
        """Unknown characters, those that are normalised and special tokens' names do not."""
        tokens = self._tokenizer.encode(text, special=False)
        return self._tokenizer.decode(tokens).strip() == text.strip()

    def supply(self, words: list[Word]) -> list[Word]:
        """Gives each word that needs one a stand-in that the model can read and write."""
        joined: list[Word] = []
        for word in map(self._with_stand_in, words):
            if joined and _run_together(before := joined[-1], word):
                readable = before.shown and word.shown
                stand_in = before.shown + word.shown if readable else ""
                joined[-1] = replace(before.fused(word), stand_in=stand_in)
            else:
                joined.append(word)
        names = fresh_names(" ".join(word.shown for word in joined))
        return [word if word.shown else replace(word, stand_in=next(names)) for word in joined]

    def _with_stand_in(self, word: Word) -> Word:
        """The stand-in is empty where only a made-up name will do."""
        if not word.fixed and self.can_write(word.shown):
            return word
        plain = " ".join(word.shown.split())
        # Backticks tell a model to leave the code alone.
        code = [f"`{plain}`"] if word.text.startswith("`") else []
        decomposed = unicodedata.normalize("NFKD", plain)
        bare = "".join(char for char in decomposed if not unicodedata.combining(char)).strip()
        usable = (
            candidate
            for candidate in (*code, plain, bare)
            if len(candidate) <= _MAX_STAND_IN_LENGTH and self.can_write(candidate)
        )
        return replace(word, stand_in=next(usable, ""))


def _run_together(first: Word, second: Word) -> bool:
    """Whether a stand-in would be read as one word with its neighbour."""
    if second.gap or not (first.fixed or second.fixed):
        return False
    edges = (first.shown[-1:] or "Z") + (second.shown[:1] or "Z")
    return edges.replace("_", "a").isalnum()
