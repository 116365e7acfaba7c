"""The words of a piece and of its answer, and which are facts: numbers, units, names, quotes."""

from collections.abc import Sequence
from dataclasses import dataclass

from headlong.editing import function_words, spelling
from headlong.editing.house_style import HouseStyle
from headlong.editing.lexicon import Lexicon
from headlong.editing.words import SENTENCE_ENDS, Word, straightened

# Units that are also English words. Others are too short to change, or in no dictionary.
_UNITS = {"a", "am", "in", "bar", "min", "sec", "mol", "rad", "cal", "gal", "amp", "ton", "hrs"}
# A term that a contract defines, as "the Bank", is capitalised far more often than once in so many.
_USUAL_CASE = 5


@dataclass(frozen=True)
class WordChange:
    """Replaces the old words at `old` by `words`, which the answer has at `new`."""

    old: range
    new: range
    words: tuple[Word, ...]
    # Why it is dropped, if it is.
    objection: str = ""
    # A correction that holds whatever becomes of its neighbours, or a dropped change that no
    # neighbour depends on.
    independent: bool = False


@dataclass(frozen=True)
class Alignment:
    """The words of a piece and of its answer. Positions named i are old ones, and j new ones."""

    old: Sequence[Word]
    new: Sequence[Word]
    # For each old word, the lexicon of its sentence's language.
    lexicons: Sequence[Lexicon]
    sentence_starts: frozenset[int]
    style: HouseStyle
    # Whether it is a heading, an item or the like, which is no sentence.
    fragment: bool

    def lexicon(self, i: int) -> Lexicon:
        return self.lexicons[min(i, len(self.old) - 1)]

    def is_function_word(self, word: Word, i: int) -> bool:
        return not word.fixed and function_words.is_function_word(
            word.shown, self.lexicon(i).language
        )

    def is_fact(self, i: int) -> bool:
        """Whether the old word is a number, a unit, a name, or in some other way not language."""
        if not 0 <= i < len(self.old):
            return False
        return self.old[i].protected or self._is_name(i) or self._is_unit(i)

    def is_number(self, i: int) -> bool:
        text = self.old[i].shown.lower() if 0 <= i < len(self.old) else ""
        return any(map(str.isdigit, text)) or bool(spelling.NUMERAL.fullmatch(text))

    def is_fact_or_number(self, i: int) -> bool:
        return self.is_fact(i) or self.is_number(i)

    def _is_name(self, i: int) -> bool:
        word, lexicon = self.old[i], self.lexicon(i)
        text = straightened(word.shown).removesuffix("'s")
        if text == text.lower() or function_words.expanded([text])[0] == "i":
            return False
        if not text.istitle() and "'" not in text:
            return True
        if lexicon.capitalises_nouns and i not in self.sentence_starts:
            # As in "Herr Bauer" and "Anna Koch".
            second = i - 1 not in self.sentence_starts and self.old[i - 1].shown[0].isupper()
            titled = self.old[i - 1].shown in ("Herr", "Herrn", "Frau")
            return second or titled or not lexicon.lemma(text)
        if i not in self.sentence_starts and not self._is_title():
            ordinary = self.is_function_word(word, i) or self._has_stray_capital(i)
            return not ordinary or lexicon.has_name(text)
        if self.is_function_word(word, i) or lexicon.capitalises_nouns:
            return text in ("May", "Will") or (lexicon.has_name(text) and not lexicon.knows(text))
        return (text in self.style.usage.names and not self._is_title()) or lexicon.has_name(text)

    def _is_title(self) -> bool:
        """In title case, a capital tells nothing."""
        if not self.fragment:
            return False
        words = [w for w in self.old if w.shown.isalpha() and not self.is_function_word(w, 0)]
        return len(words) > 2 and all(word.shown[0].isupper() for word in words)

    def _has_stray_capital(self, i: int) -> bool:
        """Whether the document nearly always writes it in lower case, and no name is beside it."""
        text, counts = self.old[i].shown, self.style.usage.vocabulary
        beside = {at for at in (i - 1, i + 1) if at < len(self.old)} - self.sentence_starts
        alone = not any(self.old[at].shown[0].isupper() for at in beside)
        return alone and counts[text.lower()] >= _USUAL_CASE * counts[text] > 0

    def _is_unit(self, i: int) -> bool:
        word = self.old[i]
        if word.shown in ("am", "pm") and self.is_number(i - 1):
            return True
        if not i or not self.old[i - 1].text[-1].isdigit() or not word.text.isalpha():
            return False
        if word.shown in _UNITS:
            return True
        shortest = 3 if self.lexicon(i).lemma(word.shown) else 5
        return len(word.shown) < shortest and not self.is_function_word(word, i)

    def starts_sentence(self, j: int) -> bool:
        """Whether the new word does."""
        if j and self.new[j - 1].text in "(\u00bf\u00a1":
            j -= 1
        return not j or self.new[j - 1].text in SENTENCE_ENDS

    def splits_facts(self, start: int, end: int) -> bool:
        """Whether the place is inside a quotation, a name, a date or a measure."""
        if not (start and end < len(self.old)):
            return False
        before, after = self.old[start - 1], self.old[end]
        if before.quoted and after.quoted:
            return True
        return self.is_fact_or_number(start - 1) and (
            self.is_number(end) or (self.is_fact(end) and (start == end or before.protected))
        )
