"""Takes the answer to an instruction, if it keeps what the instruction did not ask to change."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

from headlong.editing import function_words, spelling
from headlong.editing.briefs import Aspect, Brief
from headlong.editing.house_style import HouseStyle, capitalised, spelt_out
from headlong.editing.lexicon import Lexicon
from headlong.editing.merging import differences, merge, words_of
from headlong.editing.piece import UnusableError
from headlong.editing.protection import QUOTE_MARKS
from headlong.editing.words import Word, as_shown, straightened

_TIME = re.compile(r"\d+:\d\d[\d:.,]*")
_SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_IN_DIGITS = {word: str(number) for number, word in enumerate(_SMALL_NUMBERS.split())}
# A rewording in which the dictionary knows this much less is in another language.
_OTHER_LANGUAGE = 0.3
_MAX_UNIT_LETTERS = 4


def rewritten(old: Sequence[Word], answer: str, style: HouseStyle, brief: Brief) -> str:
    if Aspect.NUMBERS in brief.keeps:
        # As a fixed word, a time comes back whole from "10.30" and the like.
        old = [replace(w, stand_in=w.shown) if _TIME.fullmatch(w.text) else w for w in old]
    new = words_of(answer, old)
    _check_fixed_words(old, new)
    lexicon = style.lexicon_of(old)
    for complaint in _complaints(old, new, lexicon, brief):
        raise UnusableError(f"The answer {complaint}, and the instruction does not ask for that.")
    if Aspect.SPELLING in brief.keeps and lexicon.language == "en" and not brief.translates:
        new = _spelt_as_before(old, new)
    return merge(old, new, differences(old, new), style.typography)


def _check_fixed_words(old: Sequence[Word], new: Sequence[Word]) -> None:
    found = {word.start for word in new if word.fixed}
    for word in old:
        if word.fixed and word.start not in found:
            raise UnusableError(f"The answer has lost {word.text[:60]!r}.")
    made_up = {word.shown for word in old if word.fixed and word.shown.startswith("Z")}
    if made_up.difference(word.text for word in old).intersection(word.text for word in new):
        raise UnusableError("The answer repeats code, a link or characters that must stay.")


def _complaints(
    old: Sequence[Word], new: Sequence[Word], lexicon: Lexicon, brief: Brief
) -> Iterator[str]:
    whole = Aspect.EVERY_FACT in brief.keeps
    if Aspect.NUMBERS in brief.keeps:
        yield from _of_numbers(old, new, whole, brief.translates)
    if brief.translates:
        return
    was, now = ([word.shown for word in words if not word.fixed] for words in (old, new))
    known = [lexicon.known_share(spelt_out(words)) for words in (old, new)]
    if known[0] - known[1] > _OTHER_LANGUAGE:
        yield "is in another language"
    if Aspect.NUMBERS in brief.keeps:
        measures = _measures(old, lexicon), _measures(new, lexicon)
        for number, unit in sorted(measures[0] - measures[1]):
            if whole or number in now:
                yield f"changes the unit of {number} {unit}"
    if Aspect.NAMES in brief.keeps and not lexicon.capitalises_nouns:
        yield from (f"adds the name {name}" for name in _names_only_in(new, old, lexicon))
        yield from (f"leaves out {name}" for name in _names_only_in(old, new, lexicon) if whole)
    if Aspect.QUOTATIONS in brief.keeps and (whole or QUOTE_MARKS.intersection(now)):
        squeezed = _squeezed(new)
        for quoted, run in groupby(old, lambda word: word.quoted):
            words = list(run)
            if quoted and words[0].text in QUOTE_MARKS and _squeezed(words) not in squeezed:
                yield "changes a quotation"
    if Aspect.NEGATIONS in brief.keeps and lexicon.language == "en":
        had, has = map(function_words.negations, (was, now))
        if has > had or (whole and has < had):
            yield "adds or drops a negation"


def _of_numbers(
    old: Sequence[Word], new: Sequence[Word], whole: bool, translates: bool
) -> Iterator[str]:
    was, now = (_numbers(words, translates) for words in (old, new))
    written_out = [
        Counter(_IN_DIGITS.get(word.shown.lower(), "") for word in words) for words in (old, new)
    ]
    if whole:
        yield from (f"leaves out the number {number}" for number in was - now - written_out[1])
    for number in now - written_out[0]:
        if number not in was:
            yield f"adds the number {number}"


def _numbers(words: Sequence[Word], translated: bool) -> Counter[str]:
    """Languages differ in the signs between digits, and in the order of a date's parts."""
    text = as_shown([replace(word, stand_in="x") if word.fixed else word for word in words])
    if not translated:
        return Counter(re.findall(r"(?:(?<!\w)-)?\d+(?:[.,]\d+)*", straightened(text)))
    ungrouped = re.sub(r"(?<=\d)[., '](?=\d{3}(?!\d))", "", text)
    return Counter(str(int(digits)) for digits in re.findall(r"\d{1,100}", ungrouped))


def _measures(words: Sequence[Word], lexicon: Lexicon) -> set[tuple[str, str]]:
    """Each number with the symbol before or after it."""
    found = set()
    for first, second in pairwise(word.shown for word in words if not word.fixed):
        short = second.isalpha() and len(second) <= _MAX_UNIT_LETTERS
        symbol = short and (len(second) < 3 or not lexicon.lemma(second) or second == "bar")
        if first[-1].isdigit() and (symbol or second in "%°€£$¥"):
            if not function_words.is_function_word(second, lexicon.language):
                found.add((first, second))
        elif first in "€£$¥" and second[0].isdigit():
            found.add((second, first))
    return found


def _names_only_in(words: Sequence[Word], others: Sequence[Word], lexicon: Lexicon) -> list[str]:
    there = {straightened(word.shown).lower().removesuffix("'s") for word in others}
    proper = (one for one in spelt_out(words) if one.istitle() and not lexicon.lemma(one))
    return sorted(
        name
        for name in capitalised(words).union(proper)
        if name.lower() not in there
        and not function_words.is_function_word(name, lexicon.language)
        and (lexicon.has_name(name) or name in capitalised(words))
    )


def _squeezed(words: Sequence[Word]) -> str:
    return "".join(filter(str.isalnum, as_shown(words).lower()))


def _spelt_as_before(old: Sequence[Word], new: Sequence[Word]) -> list[Word]:
    own = set(map(str.lower, spelt_out(old)))
    theirs = {
        other: word
        for word in own
        for other, _ in spelling.variants(word)
        if other not in own and spelling.are_variants(word, other)
    }
    return [
        replace(word, text=word.text[0] + theirs[word.text.lower()][1:])
        if not word.fixed and word.text.lower() in theirs and not word.text.isupper()
        else word
        for word in new
    ]
