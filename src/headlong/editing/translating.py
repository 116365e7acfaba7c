"""Takes an answer as the translation of a sentence, unless it plainly is none."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import py3langid

from headlong.editing import chatter
from headlong.editing.briefs import Aspect, Brief
from headlong.editing.house_style import spelt_out
from headlong.editing.inline import same_markup
from headlong.editing.languages import Language, parse_language
from headlong.editing.lexicon import lexicon_for
from headlong.editing.merging import words_of
from headlong.editing.piece import EMPTY, MARKUP, Piece, Revision, UnusableError
from headlong.editing.projection import projected
from headlong.editing.rewriting import check_fixed_words, number_faults, with_fixed_times
from headlong.editing.segments import Segment
from headlong.editing.stand_ins import fresh_names
from headlong.editing.words import Word, as_shown, written_length

# Of the references of WMT14 English-German and Multi30k, one in a thousand is shorter than this.
_MIN_LENGTH_SHARE, _MIN_JUDGED_LENGTH = 0.6, 25
_MAX_GROWTH, _FREE_GROWTH = 2, 16
# With this share of a sentence's words still there, the dictionaries are asked about them.
_KEPT_SHARE = 0.5
_MIN_CLASSIFIED_WORDS = 4


@dataclass(frozen=True)
class TranslationTask:
    source: Language
    target: Language
    brief: Brief
    is_chat_model: bool
    translation_of: Callable[[str], str]

    def prompt(self, text: str) -> object:
        return self.brief.chat(text) if self.is_chat_model else self.brief.prefix + text

    def piece(self, segment: Segment) -> Piece:
        words, shown = segment.words, as_shown(segment.words)
        place, rewrite = (words[0].start, words[-1].end), partial(self._rewrite, segment)
        return Piece(
            *place, shown, self.prompt(shown), rewrite, list, segment.block, segment.anchors
        )

    def _rewrite(self, segment: Segment, answer: str) -> Revision:
        old, shown = with_fixed_times(segment.words), as_shown(segment.words)
        text = chatter.prose_of(answer, shown, self.brief) if self.is_chat_model else answer
        if not (text := segment.with_own_ending(" ".join(text.split()))):
            raise UnusableError(EMPTY)
        new = words_of(text, old)
        if fault := next(self._faults(old, new), None):
            raise UnusableError(f"The answer {fault}.")
        check_fixed_words(old, new)
        # The marks are not on the new words yet, so the old ones are compared without theirs.
        bare = [replace(word, opening="", closing="") if word.marks else word for word in old]
        if not same_markup(bare, new, segment.style.syntax):
            raise UnusableError(MARKUP)
        return Revision(projected(old, new, self.translation_of, segment.style.syntax))

    def _faults(self, old: Sequence[Word], new: Sequence[Word]) -> Iterator[str]:
        if self._is_untranslated(spelt_out(old), spelt_out(new)):
            yield f"is not in {self.target.name}"
        was, now = (written_length(as_shown(words)) for words in (old, new))
        if was >= _MIN_JUDGED_LENGTH and now < _MIN_LENGTH_SHARE * was:
            yield "is much shorter than the sentence"
        if now > _MAX_GROWTH * was + _FREE_GROWTH:
            yield "is much longer than the sentence"
        if any(map(_has_digit, (*old, *new))):
            yield from number_faults(old, new, lexicon_for(self.source.code), set(Aspect), True)

    def _is_untranslated(self, old: Sequence[str], new: Sequence[str]) -> bool:
        """Names, and words that both languages have, rightly come back as they were."""
        there = {word.lower() for word in new}
        kept = [word for word in old if word.lower() in there]
        if len(kept) >= _KEPT_SHARE * len(old):
            source, target = lexicon_for(self.source.code), lexicon_for(self.target.code)
            # Within a sentence, a capital shows a name. In a title it shows nothing.
            is_title = len(kept) == len(old)
            common = [
                word
                for word in kept
                if source.knows(word) and (is_title or word.islower() or source.capitalises_nouns)
            ]
            foreign = [word for word in common if not target.knows(word)]
            if len(foreign) > (0 if is_title else max(1, len(new) // 4)):
                return not (is_title and target.known_share(old) > source.known_share(old))
        return self.is_chat_model and self._is_in_another_language(new)

    def _is_in_another_language(self, words: Sequence[str]) -> bool:
        """A chat model may paraphrase the text, or answer it."""
        if len(words) < _MIN_CLASSIFIED_WORDS:
            return False
        found = parse_language(py3langid.classify(" ".join(words))[0])
        if found is None or found.code == self.target.code:
            return False
        return lexicon_for(found.code).known_share(words) > lexicon_for(
            self.target.code
        ).known_share(words)


def with_names(segment: Segment) -> Segment:
    """With a made-up name for each fixed word and number, which a model cannot but copy."""
    names = fresh_names(" ".join(word.text for word in segment.words))
    words: list[Word] = []
    for word in segment.words:
        hides = word.fixed or _has_digit(word)
        if hides and words and words[-1].fixed and not word.gap:
            words[-1] = words[-1].fused(word)
        else:
            words.append(replace(word, stand_in=next(names)) if hides else word)
    return segment._replace(words=words)


def _has_digit(word: Word) -> bool:
    return not word.text.isalpha() and any(map(str.isdigit, word.text))
