"""Function words: those that grammar asks for, and which of them also state a fact."""

import re
from collections import Counter
from collections.abc import Sequence

from headlong.editing.words import straightened

NOT = "not"
# What a word says beyond grammar. Words with the same sense can replace each other.
NOTHING = ""

_ENGLISH = {
    NOTHING: """a an the this that these those it its itself there be am is are was were been being
        have has had having do does did done doing of in on at for with about as to from into onto
        during since upon which who whom whose what where when how any anything anyone anybody
        anywhere ever some something ones they them their theirs themselves""",
    NOT: "not no never nothing nobody none nowhere neither nor",
    "I": "i me my mine myself",
    "you": "you your yours yourself yourselves",
    "he": "he him his himself",
    "she": "she her hers herself",
    "we": "we us our ours ourselves",
    "will": "will would",
    "can": "can could",
    "may": "may might",
    "and": "and",
    "but": "but however",
    "so": "so",
    "then": "then",
    "than": "than",
    "also": "also",
    "one": "one",
    "many": "many much",
    "few": "few little",
    "less": "less fewer",
    "other": "other another others",
    **{word: word for word in ("by", "must", "should", "shall", "or", "if", "more", "most")},
}
_OTHERS = {
    "de": "der die das den dem des ein eine einen einem einer eines zu zum zur in im ins an am auf "
    "es sich dass ist sind war waren hat haben habe bin",
    "es": "el la los las un una unos unas de del a al en que se lo le les es son está están ha han",
    "fr": "le la les un une des de du à au aux en dans que qui se est sont a ont",
    "it": "il lo la i gli le un uno una di del della a al alla in nel nella che si è sono ha hanno",
    "nl": "de het een te in op aan dat die er is zijn heeft hebben",
    "pt": "o a os as um uma uns umas de do da dos das em ao à que se é são tem têm",
}
_NEGATIVES = {
    "de": "nicht nichts nie niemals niemand kein keine keinen keinem keiner keines",
    "es": "no nunca jamás tampoco",
    "fr": "pas jamais rien aucun aucune",
    "it": "non",
    "nl": "niet niets nooit niemand geen",
    "pt": "não nunca jamais",
}
_SENSES = {
    "en": {word: sense for sense, words in _ENGLISH.items() for word in words.split()},
    **{language: dict.fromkeys(words.split(), NOTHING) for language, words in _OTHERS.items()},
}
LANGUAGES = frozenset(_SENSES)

# A sentence may lack one of these, or have one too many. None may take another's place.
_OPTIONAL = {"I", "you", "he", "she", "we", "will", "can", "and", "but", "so", "then", "also"}
_NEVER_DROPPED = {"can", "could", "me", "my", "your", "him", "his", "her", "us", "our"}
# Each word of a set contradicts the others.
_CONTRARIES = (
    {"to", "from"},
    {"with", "from"},
    {"for", "from"},
    {"into", "from"},
    {"when", "where", "how"},
    {"some", "any"},
    {"de", "a", "à", "en", "em"},
    {"del", "al"},
    {"du", "au"},
)
# Before a number or a name, the others say which way or how much: "rose to 5", "from Anna".
_MERELY_LINKING = {"in", "on", "at", "of", "for", "since"}
_PREPOSITIONS = {*_MERELY_LINKING, "with", "about", "as", "to", "from", "into", "onto", "during"}
_CLAUSE_STARTS = {
    *("and", "but", "so", "or", "if", "because", "that", "which", "who", "what", "when", "where"),
    *("while", "although", "unless", "until", "since", "why", "i", "he", "she", "we", "they"),
}
_NEGATIVE_REACH = 4
_MAX_CHANGED = 4

_CONTRACTION = re.compile(
    r"(ca|wo|do|does|did|is|are|was|were|has|have|had|could|would|should|must|need|might)n'?t"
    r"|(can)not|(\w+)'(s|m|re|ve|ll|d)|(\w+)n't"
)
_MANY = re.compile(r"\b(?:a lot|lots) of\b")
_IN_FULL = {
    "ca": "can",
    "wo": "will",
    "sha": "shall",
    "s": "is",
    "m": "am",
    "re": "are",
    "ve": "have",
    "ll": "will",
    "d": "would",
}


def expanded(words: Sequence[str]) -> list[str]:
    """In lower case, and with "can't" as "can not"."""
    result: list[str] = []
    for word in _MANY.sub("many", straightened(" ".join(words)).lower()).split():
        found = _CONTRACTION.fullmatch(word)
        if found and (verb := found[1] or found[2] or found[5]):
            result += [_IN_FULL.get(verb, verb), NOT]
        elif found and found[3] in _SENSES["en"]:
            result += [found[3], _IN_FULL[found[4]]]
        else:
            result.append(word)
    return result


def is_function_word(word: str, language: str) -> bool:
    return all(part in _SENSES.get(language, ()) for part in expanded([word]))


def negations(words: Sequence[str], language: str = "en") -> int:
    if language != "en":
        return sum(word.lower() in _NEGATIVES.get(language, "").split() for word in words)
    return sum(_SENSES["en"].get(word) == NOT for word in expanded(words))


def same_sense(
    old: Sequence[str], new: Sequence[str], language: str, before: Sequence[str], fact_follows: bool
) -> bool:
    """Whether function words may replace others. `before` is their sentence up to there."""
    senses = _SENSES.get(language, {})
    was, now = expanded(old), expanded(new)
    if not all(word in senses for word in was + now):
        return False
    gone, come = Counter(was) - Counter(now), Counter(now) - Counter(was)
    if was == now or max(gone.total(), come.total()) > _MAX_CHANGED:
        return False
    if any(gone.keys() & words and come.keys() & words for words in _CONTRARIES):
        return False
    if fact_follows and (gone.keys() | come.keys()) & (_PREPOSITIONS - _MERELY_LINKING):
        return False
    if "since" in gone and come.keys() != {"for"}:
        return False
    if "since" in come and gone.keys() - {"for", "from"}:
        return False
    had, has = (Counter(senses[word] for word in words if senses[word]) for words in (was, now))
    lost, gained = had - has, has - had
    if lost[NOT] == 1 and _is_double_negative(expanded(before), was):
        del lost[NOT]
    if (lost and come) or (gained and gone and lost) or (lost and gone.keys() & _NEVER_DROPPED):
        return False
    return lost.keys() | gained.keys() <= _OPTIONAL and not (gained and gone.keys() & {"the", "a"})


def _is_double_negative(before: list[str], words: list[str]) -> bool:
    """As in "don't have no time", where the second negative only repeats the first."""
    clause = [*before[-_NEGATIVE_REACH:], *words]
    ends = [at for at, word in enumerate(clause) if word in _CLAUSE_STARTS or not word.isalpha()]
    negatives = [word for word in clause[max(ends, default=0) :] if negations([word])]
    if len(negatives) != 2 or {"nor", "neither"} & {*negatives}:
        return False
    # A second "not" negates a verb of its own, unless it stands right beside the first negative.
    return negatives[1] != NOT or clause[-2:] == ["never", NOT]
