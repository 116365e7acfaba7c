"""Takes the answer to an instruction, if it keeps what the instruction did not ask to change."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby

from headlong.editing import function_words, quantities, spelling
from headlong.editing.briefs import Aspect, Brief
from headlong.editing.house_style import HouseStyle, capitalised, spelt_out
from headlong.editing.inline import PLACEHOLDER
from headlong.editing.lexicon import Lexicon, lexicon_for
from headlong.editing.merging import differences, merge, words_of
from headlong.editing.piece import UnusableError
from headlong.editing.protection import QUOTE_MARKS, protected
from headlong.editing.words import Word, as_shown, straightened

_TIME = re.compile(r"\d+:\d\d[\d:.,]*")
# A program fills these in from left to right.
_POSITIONAL = re.compile(r"%(?!\d+\$|\d+$|[({<])[^%]*")
# A rewording in which the dictionary knows this much less is in another language.
_OTHER_LANGUAGE = 0.3
# A negation bears on a word that is at most this far behind it.
_NEGATION_REACH = 3


def rewritten(old: Sequence[Word], answer: str, style: HouseStyle, brief: Brief) -> str:
    if Aspect.NUMBERS in brief.keeps:
        old = with_fixed_times(old)
    new = words_of(answer, old)
    check_fixed_words(old, new)
    lexicon = style.lexicon_of(old)
    known = [lexicon.known_share(spelt_out(words)) for words in (old, new)]
    foreign = known[0] - known[1] > _OTHER_LANGUAGE
    translated = brief.translates or (foreign and brief.names_language)
    faults = chain(
        ["is in another language"] * (foreign and not translated),
        number_faults(old, new, lexicon, brief.keeps, translated),
        () if translated else _wording_faults(old, new, lexicon, brief),
    )
    if fault := next(faults, None):
        raise UnusableError(f"The answer {fault}, and the instruction does not ask for that.")
    if Aspect.SPELLING in brief.keeps and lexicon.language == "en" and not translated:
        new = _spelt_as_before(old, new)
    return merge(old, new, differences(old, new), style)


def with_fixed_times(words: Sequence[Word]) -> Sequence[Word]:
    """As a fixed word, a time comes back whole from "10.30" and the like."""
    if not any(_TIME.fullmatch(word.text) for word in words) or quantities.afternoon_hours(words):
        return words
    return [replace(w, stand_in=w.shown) if _TIME.fullmatch(w.text) else w for w in words]


def check_fixed_words(old: Sequence[Word], new: Sequence[Word]) -> None:
    found = {word.start for word in new if word.fixed}
    for word in old:
        if word.fixed and word.start not in found:
            raise UnusableError(f"The answer has lost {word.text[:60]!r}.")
    made_up = {word.shown for word in old if word.fixed and word.shown.startswith("Z")}
    if made_up.difference(word.text for word in old).intersection(word.text for word in new):
        raise UnusableError("The answer repeats code, a link or characters that must stay.")
    free = [
        PLACEHOLDER.findall(as_shown([word for word in words if not word.fixed]))
        for words in (old, new)
    ]
    if len(free[1]) > len(free[0]):
        raise UnusableError("The answer adds a placeholder.")
    for kind in (_POSITIONAL, _TIME):
        places = [word.start for word in new if word.fixed and kind.fullmatch(word.text)]
        if places != sorted(places):
            raise UnusableError("The answer changes the order of placeholders or times.")


def number_faults(
    old: Sequence[Word],
    new: Sequence[Word],
    lexicon: Lexicon,
    keeps: Collection[Aspect],
    translated: bool,
) -> Iterator[str]:
    if Aspect.NUMBERS not in keeps:
        return
    whole = Aspect.EVERY_FACT in keeps
    was, now = (quantities.in_digits(words, translated) for words in (old, new))
    for written, other in quantities.afternoon_hours(old) if translated else ():
        if now[other] > was[other]:
            was.update({written: -1, other: 1})
    was_spelt, now_spelt = (quantities.in_words(words, translated) for words in (old, new))
    # Our table has few of other languages' numerals, and "one" is also a pronoun.
    sure = [
        Counter() if translated else spelt - Counter(["1"] * 99) for spelt in (was_spelt, now_spelt)
    ]
    if whole:
        yield from (f"leaves out the number {n}" for n in was + sure[0] - now - now_spelt)
    yield from (f"adds the number {n}" for n in now + sure[1] if n not in was + was_spelt)
    squeezed = "".join(word.shown for word in new)
    kept = quantities.measures(new, lexicon, translated)
    for digits, unit in sorted(quantities.measures(old, lexicon, translated) - kept):
        # A translation may put a currency's sign behind the number, or a word before the unit.
        moved = translated and (
            unit in [word.shown for word in new] or (not unit.isalpha() and unit in squeezed)
        )
        if not moved and (whole or digits in re.sub(r"\D", "", squeezed)):
            yield f"changes the unit {unit}"


def _wording_faults(
    old: Sequence[Word], new: Sequence[Word], lexicon: Lexicon, brief: Brief
) -> Iterator[str]:
    whole = Aspect.EVERY_FACT in brief.keeps
    if Aspect.NAMES in brief.keeps and not lexicon.capitalises_nouns:
        yield from (f"adds the name {name}" for name in _names_only_in(new, old, lexicon))
        yield from (f"leaves out {name}" for name in _names_only_in(old, new, lexicon) if whole)
    if Aspect.QUOTATIONS in brief.keeps:
        was, now = _quotations(old), _quotations(protected(new))
        if (whole and was - now) or (was and now - was):
            yield "changes a quotation"
    if Aspect.NEGATIONS in brief.keeps and _changes_polarity(old, new, lexicon, whole):
        yield "adds, drops or moves a negation"


def _names_only_in(words: Sequence[Word], others: Sequence[Word], lexicon: Lexicon) -> list[str]:
    there = {straightened(word.shown).lower().removesuffix("'s") for word in others}
    first = (one for one in spelt_out(words) if one.istitle() and len(one) > 2)
    named = (one for one in first if lexicon.has_name(one) or not lexicon.knows(one))
    return sorted(
        name
        for name in capitalised(words).union(named)
        if name.lower() not in there
        and (name == "May" or not function_words.is_function_word(name, lexicon.language))
        # At the start of a sentence, it may be a typo that was mended.
        and not any(spelling.is_respelling(name.lower(), one, lexicon, near=True) for one in there)
    )


def _quotations(words: Sequence[Word]) -> set[str]:
    runs = (list(run) for quoted, run in groupby(words, lambda word: word.quoted) if quoted)
    return {
        "".join(filter(str.isalnum, as_shown(run).lower()))
        for run in runs
        if run[0].shown in QUOTE_MARKS
    }


def _changes_polarity(
    old: Sequence[Word], new: Sequence[Word], lexicon: Lexicon, whole: bool
) -> bool:
    was, now = (function_words.expanded([w.shown for w in words]) for words in (old, new))
    had, has = (function_words.negations(words, lexicon.language) for words in (was, now))
    # "Unable" may become "not able" or "cannot", and the other way round.
    hidden = [
        [stem for word in words if word not in others and (stem := _negated_stem(word, lexicon))]
        for words, others in ((was, now), (now, was))
    ]
    if has > had + len(hidden[0]) or (whole and had > has + len(hidden[1])):
        return True
    if (has <= had and set(hidden[0]) & set(now) - set(was)) or (
        had <= has and set(hidden[1]) & set(was) - set(now)
    ):
        return True
    before, after = _negated_words(was, lexicon), _negated_words(now, lexicon)
    dropped = any(word in now and word not in after for word in before)
    return dropped and not hidden[1] and (has < had or any(word in was for word in after - before))


def _negated_stem(word: str, lexicon: Lexicon) -> str | None:
    if word == "without":
        return "with"
    stems = (word.removeprefix(prefix) for prefix in spelling.NEGATIVE_PREFIXES[:-3])
    return next((one for one in stems if word != one and len(one) > 3 and lexicon.lemma(one)), None)


def _negated_words(words: Sequence[str], lexicon: Lexicon) -> set[str]:
    """For each negation, the first word after it that is no function word."""
    language = lexicon.language
    scopes = (
        words[at + 1 : at + 1 + _NEGATION_REACH]
        for at, word in enumerate(words)
        if function_words.negations([word], language)
    )
    return {
        next((one for one in scope if not function_words.is_function_word(one, language)), "")
        for scope in scopes
    }


def _spelt_as_before(old: Sequence[Word], new: Sequence[Word]) -> list[Word]:
    own = set(map(str.lower, spelt_out(old)))
    lemma = lexicon_for("en").lemma
    lemmas = {lemma(word) for word in own}

    def respelt(word: Word) -> Word:
        text = word.text.lower()
        if word.fixed or text in own or word.text.isupper() or not lemma(text):
            return word
        for other, _ in spelling.variants(text):
            if lemma(other) and lemma(other) in lemmas and lemma(text) not in lemmas:
                return replace(word, text=word.text[0] + other[1:])
        return word

    return list(map(respelt, new))
