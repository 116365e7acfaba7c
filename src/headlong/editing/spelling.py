"""When two words are one word, spelt or inflected in two ways."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from os.path import commonprefix
from string import ascii_lowercase
from unicodedata import combining, normalize

from rapidfuzz.distance import OSA

from headlong.editing import function_words
from headlong.editing.lexicon import Lexicon, lexicon_for


def _groups(text: str) -> list[list[str]]:
    return [words.split("/") for words in text.split()]


# English words that writers take for each other, although they are spelt too differently for
# `_sound` to tell.
_CONFUSED = _groups(
    """
    then/than that/than their/there/they're to/too affect/effect affects/effects
    affected/effected lose/loose losing/loosing loses/looses accept/except weather/whether
    form/from quite/quiet were/where/we're of/have your/you're whose/who's right/write no/know
    new/knew hear/here peace/piece principal/principle complement/compliment stationary/stationery
    advice/advise passed/past brake/break buy/by hole/whole weak/week wait/weight sight/site/cite
    though/thought through/threw though/through chose/choose breath/breathe lead/led bare/bear
    desert/dessert allowed/aloud which/witch would/wood meat/meet sea/see our/are thing/think
    things/thinks live/life live/leave lives/life belief/believe prove/proof safe/save
    loss/lose/lost lie/lay rise/raise personal/personnel defiantly/definitely manger/manager
    trail/trial do/make does/makes did/made doing/making good/well fell/feel
    """
)
_SHORTHAND = dict(
    _groups("u/you ur/your thru/through tho/though coz/because pls/please esp/especially")
)
# The dictionary has one lemma for a form, and these forms are also words of their own.
_SECOND_LEMMAS = dict(
    _groups("""
    felt/feel left/leave leaves/leave thought/think thoughts/think won/win broke/break rose/rise
    bit/bite shot/shoot people/person lives/life
    """)
)
_SUFFIXES = {
    *("", "e", "s", "es", "d", "ed", "ing", "ings", "y", "ies", "ied", "ly", "ily", "ally", "le"),
    *("al", "ial", "ic", "ical", "ful", "fully", "ness", "iness", "ity", "ive", "ous", "ious"),
    *("t", "ce", "cy", "tly", "ion", "ions", "ation", "ations", "ment", "ments", "ance", "ence"),
    *("ility", "ition", "se", "sion", "tion", "ate", "ary", "able", "ably", "ant", "ent"),
}
_MIN_STEM = 4
_MAX_DISTANCE = 4
# A shorter unknown word is one edit away from some word by chance.
_MIN_GUESSED = 6
# Words of degree and number, whose endings change what they say.
_NO_DERIVATION = re.compile(r"(hard|bare|scarce|near|late|short|four|six|seven|eigh|nine)(ly|ty?)")
NUMERAL = re.compile(
    r"(zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|half|dozen|hundred|thousand"
    r"|\w+teen|(twen|thir|for|fif|six|seven|eigh|nine)ty|(m|b|tr)illion)(t?h)?"
)
_OPPOSING = re.compile(
    r"^(?:un(?!der|i[fotv])|non|dis|anti|hyp(?:er|o)|int(?:er|ra)|m[ai]cro|milli|kilo|mega|giga|nano|centi)|less"
)
NEGATIVE_PREFIXES = ("un", "in", "im", "il", "ir", "dis", "non", "mis", "de", "a")
_SOUNDS = [
    ("ph", "f"),
    ("ck|ch(?=[nlr])|c(?![eihy])", "k"),
    ("e[aei]|ie|(?<=[a-z]l)i(?=ve)", "ee"),
    ("bt", "t"),
    ("z", "s"),
    ("(?<=[en])ts$|ce$|se$|c(?=[eiy])", "s"),
    (r"([^eo])\1", r"\1"),
]

# British spellings, and the American ones.
_VARIETIES = [
    (re.compile(british), to_american, re.compile(american), to_british)
    for british, to_american, american, to_british in [
        (r"(?<=\w\w)our", "or", r"(?<=\w\w)or", "our"),
        (
            r"(?<=\w{3}[iy])(?<!pri|rti)s(?=e|ing|a)",
            "z",
            r"(?<=\w{3}[iy])(?<!pri|rti)z(?=e|ing|a)",
            "s",
        ),
        (r"(?<=\w\w[tb])re(?=s?$)", "er", r"(?<=\w\w[tb])er(?=s?$)", "re"),
        (r"(?<=\w\wlog)ue(?=s?$)", "", r"(?<=\w\wlog)(?=s?$)", "ue"),
        (r"(?<=\w\w[fct]en)c(?=es?$)", "s", r"(?<=\w\w[fct]en)s(?=es?$)", "c"),
        (r"(?<=\w{3}[ea]l)l(?=ed|ing|er|or|ous)", "", r"(?<=\w{3}[ea]l)(?=ed|ing|er|or|ous)", "l"),
        (r"ae(?=[dmos]\w\w)", "e", r"(?<=[aefhklnp])e(?=[dmos]\w\w)", "ae"),
    ]
]
# Looser than the above, and so only for telling that two words which exist are the same word.
_DIFFERENCES = [
    (r"(?<=\w\w[aeio])ll|(?<=^wi)ll|(?<=ski)ll", "l"),
    (r"(?<=[^f]\w)ou(?=r\w)|(?<=^m)ou(?=l|st)", "o"),
    (r"(?<=\w\w)[ao]e(?=\w)", "e"),
    (r"(?<=\w\w[tb])re(?=d$)", "ere"),
    (r"(?<=log)u(?=e|ing)|e(?=able)|(?<=x)e$|(?<=og)h|(?<=cial)i(?=t[yi])", ""),
    (r"(?<=practi)s", "c"),
]
_VARIANT_STEMS = _groups("""
    grey/gray tyre/tire programme/program cheque/check plough/plow mould/mold sceptic/skeptic
    aluminium/aluminum pyjama/pajama kerb/curb storey/story draught/draft maths/math
    judgement/judgment acknowledgement/acknowledgment ageing/aging jewellery/jewelry
    manoeuvre/maneuver oestrogen/estrogen foetus/fetus sulphur/sulfur cosy/cozy artefact/artifact
    practise/practice fulfil/fulfill enrol/enroll skilful/skillful instalment/installment
    learnt/learned spelt/spelled burnt/burned dreamt/dreamed spoilt/spoiled smelt/smelled
    leapt/leaped got/gotten towards/toward forwards/forward afterwards/afterward
    backwards/backward
    """)


def variants(word: str) -> Iterator[tuple[str, tuple[int, bool]]]:
    """Its spellings in the other variety, each with its rule and whether it is British."""
    known = lexicon_for("en").lemma
    for rule, (british, to_american, american, to_british) in enumerate(_VARIETIES):
        for other, is_british in (
            (british.sub(to_american, word, count=1), False),
            (american.sub(to_british, word, count=1), True),
        ):
            if other != word and known(other):
                yield other, (rule, is_british)
    for stems in _VARIANT_STEMS:
        for own, other in (stems, stems[::-1]):
            if word.startswith(own) and word[len(own) :] in ("", "s", "d", "ed", "al", "ment"):
                yield other + word[len(own) :], (-1, other == stems[0])


class Variety:
    """How a document spells what British and American English spell differently."""

    def __init__(self, words: Iterable[str]) -> None:
        known = lexicon_for("en").lemma
        # Rule by rule, since Oxford's and Canada's spellings take something from each side.
        self._avoided = Counter(
            mark for word in words if known(word) for _, mark in variants(word) if mark[0] >= 0
        )
        self._leaning = sum(n if british else -n for (_, british), n in self._avoided.items())

    def spellings(self, word: str, written: str) -> list[str]:
        """Those of a new word, with the document's own first. `written` is what it replaces."""

        def misfit(option: tuple[str, tuple[int, bool] | None]) -> tuple[int, int, int]:
            spelling, mark = option
            distance = OSA.distance(spelling, written)
            if mark is None or mark[0] < 0:
                return 0, 0, distance
            rule, british = mark
            against = self._avoided[mark] - self._avoided[rule, not british]
            return against, self._leaning if british else -self._leaning, distance

        return [spelling for spelling, _ in sorted([(word, None), *variants(word)], key=misfit)]


def are_variants(old: str, new: str) -> bool:
    """Whether both are right, each in its own variety."""
    if lexicon_for("en").lemma(old) is None:
        return False
    return new in dict(variants(old)) or _without_variety(old) == _without_variety(new)


def _without_variety(word: str) -> str:
    for spelling, common in _DIFFERENCES:
        word = re.sub(spelling, common, word)
    return word


def is_respelling(old: str, new: str, lexicon: Lexicon, near: bool = False) -> bool:
    """Whether `old` is a typo for `new`. Both are in lower case, as below.

    `near` allows only one edit, in a word that does not exist.
    """
    if not lexicon.knows(new):
        return False
    if _unaccented(old) == _unaccented(new):
        # An accent may be missing, but one that is there was put there on purpose.
        loses = len(normalize("NFD", new)) < len(normalize("NFD", old))
        return old.casefold() != new.casefold() and not loses and not new.isascii()
    if lexicon.knows(old):
        return lexicon.language == "en" and not near and _is_real_word_typo(old, new)
    distance = OSA.distance(_unaccented(old), _unaccented(new))
    # A word's start holds what turns it into another unit or its opposite: mbar, atypical.
    if old.endswith(new) or new.endswith(old):
        return distance == 1 and old[0] == new[0]
    affixes = [_OPPOSING.findall(word) for word in (old, new)]
    renegated = old.startswith("un") and new.startswith(("in", "im", "il", "ir", "dis"))
    if affixes[0] != affixes[1] and not renegated:
        return distance == 1 and old[0] == new[0]
    if not renegated and (_is_prefixed(old, new) or _is_prefixed(new, old)):
        return False
    starts = {_sound(old)[0], _sound(new)[0]}
    sounds_same = len(starts) == 1 or starts <= set("aeiou")
    same_start = sounds_same or old[0] == new[0] or old[1::-1] == new[:2]
    # One unit, or one numeral, is only a few letters from the next.
    if near or NUMERAL.fullmatch(new):
        return distance == 1 and same_start
    if not same_start:
        return distance == 1 and function_words.is_function_word(new, lexicon.language)
    allowed = min(_MAX_DISTANCE, (max(len(old), len(new)) + 1) // (2 if len(old) > 3 else 3))
    if len(old) < 3 or min(distance, OSA.distance(_sound(old), _sound(new))) > allowed:
        return False
    # "Exluded" is nearer to "excluded" than to "included".
    doubtful = distance > 1 and (old[:2] != new[:2] or lexicon.language != "en")
    nearer = {lexicon.lemma(one) for one in _neighbours(old, lexicon)} if doubtful else set()
    return not nearer or lexicon.lemma(new) in nearer


def _is_prefixed(word: str, other: str) -> bool:
    """Whether it is more like the other without its first letters."""
    distance = OSA.distance(word, other)
    return len(word) > len(other) > _MIN_STEM - 1 and any(
        OSA.distance(word[len(prefix) :], other) < distance
        for prefix in NEGATIVE_PREFIXES
        if word.startswith(prefix) and not other.startswith(prefix)
    )


def _is_real_word_typo(old: str, new: str) -> bool:
    """Another letter is another meaning (nitrate, nitrite), but one more or less is a typo."""
    if old[0] != new[0] or any(map(_NO_DERIVATION.fullmatch, (old, new))):
        return False
    if any(map(NUMERAL.fullmatch, (old, new))) or min(len(old), len(new)) < 3:
        return False
    rearranged = len(old) != len(new) or sorted(old) == sorted(new)
    sounds_alike = min(len(old), len(new)) >= _MIN_STEM and _sound(old) == _sound(new)
    # No fact is turned into one of these.
    grammatical = function_words.is_function_word(new, "en")
    return sounds_alike or ((rearranged or grammatical) and OSA.distance(old, new) == 1)


def only_neighbour(word: str, lexicon: Lexicon, vocabulary: Container[str]) -> str | None:
    """The word that is one edit away. Those that the document uses come first."""
    if len(word) < _MIN_STEM or not word.isalpha() or lexicon.knows(word):
        return None
    found = [one for one in _neighbours(word, lexicon) if is_respelling(word, one, lexicon)]
    used = [one for one in found if one in vocabulary]
    found = used or found * (len(word) >= _MIN_GUESSED)
    return found[0] if len(found) == 1 else None


def _neighbours(word: str, lexicon: Lexicon) -> list[str]:
    """The words that are one edit away, and start with the same letter."""
    splits = [(word[:at], word[at:]) for at in range(1, len(word) + 1)]
    edits = {
        head + middle + tail[dropped:]
        for head, tail in splits
        for middle, dropped in [
            ("", 1),
            (tail[1::-1], 2),
            *((letter, cut) for letter in ascii_lowercase for cut in (0, 1)),
        ]
    }
    return [one for one in edits if lexicon.lemma(one)]


def are_confused(old: str, new: str, lexicon: Lexicon) -> bool:
    if lexicon.language != "en":
        return False
    pairs = ({old, new}, {lexicon.lemma(old), lexicon.lemma(new)})
    return _SHORTHAND.get(old) == new or any(
        len(pair) == 2 and pair.issubset(words) for pair in pairs for words in _CONFUSED
    )


def is_inflection(old: str, new: str, lexicon: Lexicon) -> bool:
    """In English, also another part of speech from the same stem."""
    lemma = lexicon.lemma(new)
    if lemma is None or min(len(old), len(new)) < 2 or new.endswith(old) or old.endswith(new):
        return False
    stem = len(commonprefix([old, new]))  # noqa: RUF071
    lemmas = [{lexicon.lemma(word), _SECOND_LEMMAS.get(word, word)} for word in (old, new)]
    if lemmas[0] & lemmas[1] - {None}:
        # Other languages may put a negation inside the word.
        return lexicon.language in function_words.LANGUAGES or stem + 2 >= max(len(old), len(new))
    if lexicon.language != "en" or any(map(_NO_DERIVATION.fullmatch, (old, new))):
        return False
    # As in "putted" and "thinked".
    if old.endswith(("ed", "ing")) and lemmas[1] & {old[:-cut] for cut in (1, 2, 3)}:
        return True
    return any(
        old[end:] in _SUFFIXES and new[end:] in _SUFFIXES
        for end in range(max(_MIN_STEM, stem - 2), stem + 1)
    )


def _unaccented(word: str) -> str:
    untied = word.casefold().replace("\u0153", "oe").replace("\u00e6", "ae")
    return "".join(char for char in normalize("NFD", untied) if not combining(char))


def _sound(word: str) -> str:
    for spelling, sound in _SOUNDS:
        word = re.sub(spelling, sound, word)
    return re.sub("e(?=ly$|ment|able|ing)", "", word) or word
