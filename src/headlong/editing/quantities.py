"""The numbers and units of a text, in a form that a rewording or a translation does not alter."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from headlong.editing import function_words
from headlong.editing.lexicon import Lexicon
from headlong.editing.words import Word, as_shown, straightened

_COUNTING = [
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty",
    "eins zwei drei vier fünf sechs sieben acht neun zehn elf zwölf",
    "un deux trois quatre cinq six sept huit neuf dix onze douze",
    "uno dos tres cuatro cinco seis siete ocho nueve diez once doce",
]
_TENS = "thirty forty fifty sixty seventy eighty ninety"
_ENGLISH = {
    **{word: str(number) for number, word in enumerate(_COUNTING[0].split(), 1)},
    **{word: f"{number}0" for number, word in enumerate(_TENS.split(), 3)},
    **{word: word for word in ("hundred", "thousand", "million", "billion", "trillion")},
}
_IN_DIGITS = _ENGLISH | {
    word: str(number) for words in _COUNTING for number, word in enumerate(words.split(), 1)
}
_UNIT_WORDS = re.compile(
    r"(?:milli|micro|centi|kilo|mega|giga)?(?:second|met(?:er|re)|gram|lit(?:er|re)|byte|bit|watt)"
    r"|minute|hour|day|week|month|year|mile|yard|foot|inch|pound|ounce|ton|tonne|pint|gallon"
    r"|dollar|euro|cent|degree|bar"
)
_MEASURE = re.compile(r"([€£$¥]?)(\d+(?:[.,]\d+)*) ?(°? ?[^\W\d]+(?:/\w+)?|[%€£$¥])?")
_AFTERNOON = re.compile(r"\b(\d\d?)(?=(?::\d\d)? ?p\.?m\b)", re.IGNORECASE)
_NO_UNITS = {"_", "up", "go", "st", "nd", "rd", "th", "s", "a", "p"}
_MAX_SYMBOL_LETTERS = 4


def _plain_text(words: Sequence[Word]) -> str:
    return straightened(as_shown([replace(w, stand_in="_") if w.fixed else w for w in words]))


def in_digits(words: Sequence[Word], translated: bool) -> Counter[str]:
    """Languages differ in the signs between digits, and in the order of a date's parts."""
    text = _plain_text(words)
    if not translated:
        return Counter(re.findall(r"(?:(?<!\w)-)?\d+(?:[.,/:]\d+)*", text))
    text = re.sub(r"(?<=\d)[., '](?=\d{3}(?!\d))", "", text)
    text = re.sub(r"\b(\d\d?)\.(\d\d)(?= ?(?:Uhr|h)\b)|(\d+)\.(\d+)\.(?=\d)", r"\1\3 \2\4 ", text)
    found = re.findall(r"((?<!\w)-)?0*(\d+)(?:[.,](\d+))?", text)
    return Counter(f"{sign}{whole}.{part}".rstrip(".") for sign, whole, part in found)


def in_words(words: Sequence[Word], translated: bool) -> Counter[str]:
    names = _IN_DIGITS if translated else _ENGLISH
    return Counter(names[word.shown.lower()] for word in words if word.shown.lower() in names)


def afternoon_hours(words: Sequence[Word]) -> list[tuple[str, str]]:
    """Each as it is written, and on a clock of 24 hours."""
    return [(hour, str(int(hour) % 12 + 12)) for hour in _AFTERNOON.findall(_plain_text(words))]


def measures(words: Sequence[Word], lexicon: Lexicon, translated: bool) -> set[tuple[str, str]]:
    """The digits of each number with its unit. A translation keeps only the symbols."""
    found = set()
    for currency, number, after in _MEASURE.findall(_plain_text(words)):
        digits, unit = re.sub(r"\D", "", number), after.replace(" ", "")
        lemma = lexicon.lemma(unit) or ""
        if currency:
            found.add((digits, currency))
        elif unit in ("am", "pm") or _UNIT_WORDS.fullmatch(lemma):
            found.update([] if translated else [(digits, lemma or unit)])
        elif _is_symbol(unit, lexicon):
            found.add((digits, unit))
    return found


def _is_symbol(unit: str, lexicon: Lexicon) -> bool:
    if function_words.is_function_word(unit, lexicon.language) or unit in _NO_UNITS:
        return False
    letters = len(unit) if unit.isalpha() else 1
    return letters < 3 or (letters <= _MAX_SYMBOL_LETTERS and not lexicon.lemma(unit))
