"""A document's language, spelling and typography, which its corrections must follow."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from headlong.editing.blocks import Syntax
from headlong.editing.lexicon import Lexicon, detect_lexicon
from headlong.editing.piece import UnusableError
from headlong.editing.spelling import Variety
from headlong.editing.typography import Typography
from headlong.editing.words import Word, first_words, straightened
from headlong.files.document import Document

# A document's language is judged by this many of its words.
_SAMPLE_WORDS = 2000
# A shorter sentence is taken to be in the document's language.
_MIN_SENTENCE_WORDS = 3


@dataclass(frozen=True)
class Usage:
    """How a whole document writes."""

    passages: Sequence[Sequence[Word]]

    @cached_property
    def typography(self) -> Typography:
        prose = (word.text for words in self.passages for word in words if not word.fixed)
        return Typography.of(" ".join(prose))

    @cached_property
    def vocabulary(self) -> Counter[str]:
        return Counter(word for words in self.passages for word in spelt_out(words))

    @cached_property
    def variety(self) -> Variety:
        return Variety({word.lower() for word in self.vocabulary})

    @cached_property
    def names(self) -> frozenset[str]:
        """The words that it capitalises within a sentence, and never writes in lower case."""
        found = {name for words in self.passages for name in capitalised(words)}
        return frozenset(name for name in found if name.lower() not in self.vocabulary)

    @cached_property
    def lexicon(self) -> Lexicon:
        words = [word for words in self.passages for word in spelt_out(words)]
        return detect_lexicon(words[:: len(words) // _SAMPLE_WORDS + 1])


@dataclass(frozen=True)
class HouseStyle:
    """That of one block."""

    usage: Usage
    syntax: Syntax
    document: Document

    def lexicon_of(self, sentence: Sequence[Word]) -> Lexicon:
        words = spelt_out(sentence)
        if len(words) < _MIN_SENTENCE_WORDS:
            return self.usage.lexicon
        return detect_lexicon(words, self.usage.lexicon)


def spelt_out(words: Sequence[Word]) -> list[str]:
    """The words that a dictionary might have."""
    return [word.shown for word in words if not word.fixed and word.shown.isalpha()]


def capitalised(words: Sequence[Word]) -> set[str]:
    """The words with a capital, other than at the start of a sentence."""
    starts = first_words(words)
    return {
        straightened(word.shown).removesuffix("'s")
        for at, word in enumerate(words)
        if at not in starts and not word.fixed and word.shown[0].isupper()
    }


def check_encodable(text: str, document: Document) -> None:
    try:
        text.encode(document.encoding)
    except UnicodeEncodeError as error:
        char = error.object[error.start]
        raise UnusableError(f"The answer has {char!r}, which {document.encoding} lacks.") from None
