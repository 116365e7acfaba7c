"""The corrections of one word: its spelling, its inflection, its capital, and where it ends."""

import re
from dataclasses import replace

from rapidfuzz.distance import OSA

from headlong.editing import function_words, spelling
from headlong.editing.alignment import Alignment
from headlong.editing.lexicon import Lexicon
from headlong.editing.phrase_corrections import same_sense
from headlong.editing.words import SENTENCE_ENDS, Word, as_shown, straightened

_JOINERS = frozenset("-'")
# Names so long and so few that a typo in one cannot be meant for another.
_CALENDAR = {
    *("January", "February", "September", "October", "November", "December"),
    *("Tuesday", "Wednesday", "Thursday", "Saturday"),
}
_BEFORE_PRONOUN_ONE = ("no", "every", "each", "if", "when")
# Longer words may be joined or split although a letter is wrong too.
_MIN_JOINED = 7


def corrected_word(aligned: Alignment, i: int, j: int) -> Word | None:
    """The new word as the document would spell it, if it is a correction of the old one."""
    old, new, lexicon = aligned.old[i], aligned.new[j], aligned.lexicon(i)
    was, now = straightened(old.shown), straightened(new.shown)
    if old.protected or new.fixed or not (was[0].isalpha() and now[0].isalpha()):
        return None
    # The shift key was held too long.
    if re.fullmatch("[A-Z]{2}[a-z]{2,}", was) and now == was.title() and lexicon.lemma(was):
        return new
    if aligned.is_fact(i):
        typo = now in _CALENDAR and not lexicon.has_name(was) and not lexicon.lemma(was)
        return new if typo and spelling.is_respelling(was.lower(), now.lower(), lexicon) else None
    if not _has_right_case(aligned, i, j):
        return None
    if was.lower() == now.lower():
        return new
    # At the start of a sentence, "Smyth" and "Marks" may be names too.
    named = now[0].isupper() and was[0].isupper() and lexicon.has_name(now)
    noun = lexicon.capitalises_nouns and spelling.is_inflection(was, now, lexicon)
    if named and not noun and not aligned.is_function_word(new, i):
        return None
    # An unknown word with a capital may be a name, so it takes a close likeness.
    unknown_name = was[0].isupper() and not lexicon.knows(was) and "'" not in was
    was, lower = was.lower(), now.lower()
    if unknown_name and not _is_surely_typo(was, lower, lexicon):
        return None
    english = lexicon.language == "en"
    if english and spelling.are_variants(was, lower):
        return None
    for option in aligned.style.usage.variety.spellings(lower, was) if english else [lower]:
        if _is_same_word(aligned, i, was, option):
            return new if option == lower else replace(new, text=now[0] + option[1:])
    return None


def _is_surely_typo(was: str, now: str, lexicon: Lexicon) -> bool:
    same_start = was[0] == now[0] or function_words.is_function_word(now, lexicon.language)
    return same_start and OSA.distance(was, now) <= 1 + (len(was) > _MIN_JOINED)


def only_spelling(aligned: Alignment, i: int) -> Word | None:
    """The one word that an unknown word is a single edit away from, if there is only one."""
    old = aligned.old[i]
    if aligned.is_fact(i) or aligned.is_number(i - 1) or not old.shown.islower():
        return None
    found = spelling.only_neighbour(old.shown, aligned.lexicon(i), aligned.style.usage.vocabulary)
    return Word(found, " " * bool(old.gap), start=old.start) if found else None


def _is_same_word(aligned: Alignment, i: int, was: str, now: str) -> bool:
    lexicon = aligned.lexicon(i)
    language = lexicon.language
    if was.replace("'", "") == now.replace("'", ""):
        return not {was, now} & {"we'll", "he'll", "she'll"} or "'" in now
    # The dictionary has "école", and no "l'école".
    if language != "en" and "'" in was and was.partition("'")[:2] == now.partition("'")[:2]:
        was, now = was.partition("'")[2], now.partition("'")[2]
    negative = [function_words.negations([word], language) for word in (was, now)]
    if lexicon.knows(was) or negative[0]:
        if negative[0] != negative[1]:
            return False
    elif was.endswith(("nt", "'t")) and not now.endswith("t") and lexicon.language == "en":
        # As in "dosnt".
        return spelling.is_inflection(was, now, lexicon) or now.endswith(("ts", "ted", "ting"))
    counted, counts = aligned.is_number(i - 1), aligned.is_number(i + 1)
    if spelling.are_confused(was, now, lexicon) and not counted:
        if "of" in (was, now):
            return now == "have" and _follows_modal(aligned, i)
        return not (was in ("to", "too", "from", "by") and (counts or aligned.is_fact(i + 1)))
    grammatical = [function_words.is_function_word(word, language) for word in (was, now)]
    if all(grammatical):
        return same_sense(aligned, i, i + 1, [now])
    was, now = (word.removesuffix("'s") for word in (was, now))
    if spelling.is_respelling(was, now, lexicon, near=counted or (counts and lexicon.knows(was))):
        return True
    if language == "en" and (any(grammatical) or (counted and _miscounts(aligned, i, now))):
        return was == now
    return was == now or spelling.is_inflection(was, now, lexicon)


def _miscounts(aligned: Alignment, i: int, now: str) -> bool:
    """Whether a noun would stop agreeing with the number before it."""
    was, number = aligned.old[i].shown, aligned.old[i - 1].shown.lower()
    if number in ("1", "one"):
        return now == f"{was}s" and aligned.old[i - 2].shown.lower() not in _BEFORE_PRONOUN_ONE
    # As in "two hundred" and "a five year old".
    following = as_shown(aligned.old[i + 1 : i + 2])
    singular = spelling.NUMERAL.fullmatch(now) or following in ("old", "-")
    return was in (f"{now}s", f"{now}es") and not singular


def _follows_modal(aligned: Alignment, i: int) -> bool:
    return bool(i) and aligned.old[i - 1].shown.lower().endswith(("ould", "must", "might"))


def _has_right_case(aligned: Alignment, i: int, j: int) -> bool:
    was, now, lexicon = aligned.old[i].shown, aligned.new[j].shown, aligned.lexicon(i)
    if now[1:] != now[1:].lower():
        return False
    if was[0].isupper() == now[0].isupper() or function_words.expanded([now])[0] == "i":
        return now != "i"
    if not now[0].isupper():
        return not aligned.starts_sentence(j) and lexicon.knows(now)
    if aligned.starts_sentence(j):
        # A program's name keeps its small letter, and so does an item of a list.
        is_item = aligned.fragment and aligned.old[-1].text not in SENTENCE_ENDS
        return lexicon.knows(now) and not (is_item and not i)
    proper = lexicon.has_name(now) and lexicon.lemmas.get(now.lower(), now)[0].isupper()
    return proper or (lexicon.has_name(now) and now.lower() == was and _is_proper(was, lexicon))


def joins(aligned: Alignment, old: range, new: range) -> bool:
    """Whether only spaces, hyphens and apostrophes differ, as in "can not" or "well known"."""
    was = [straightened(aligned.old[i].shown).lower() for i in old]
    now = [straightened(aligned.new[j].shown).lower() for j in new]
    letters = [re.sub("[-']", "", "".join(words)) for words in (was, now)]
    lexicon = aligned.lexicon(old.start)
    misspelt = not all(lexicon.knows(word) or word in _JOINERS for word in was)
    typos = (
        misspelt
        and len(letters[0]) > _MIN_JOINED
        and "".join(was).isalpha()
        and letters[0][0] == letters[1][:1]
    )
    # As a suffix, "full" loses a letter.
    typos = typos or (was[-1] == "full" and letters[0][:-1] == letters[1])
    if was == now or OSA.distance(*letters) > typos or not "".join(letters).isalpha():
        return False
    # "Co-operate" and "cooperate" are both right.
    if "-" in was and len(now) == 1 and (len(was[0]) < 4 or lexicon.lemma("".join(was))):
        return False
    if "not" in was and any(word.endswith("n't") for word in now):
        return False
    if letters[0] != letters[1] and not all(len(word) > 2 or word == "-" for word in now):
        return False
    if any(map(aligned.is_fact, old)) or was[0] in _JOINERS or now[0] in _JOINERS:
        return False
    # A dash is no hyphen.
    if any(aligned.old[i].text in ("\u2013", "\u2014", "\u2212") for i in old):
        return False
    words = [word for word in now if word not in _JOINERS]
    return (
        all(map(lexicon.knows, words))
        and function_words.negations(was) <= function_words.negations(now)
        and _has_right_case(aligned, old.start, new.start)
        and all(aligned.new[j].shown == aligned.new[j].shown.lower() for j in new[1:])
    )


def _is_proper(word: str, lexicon: Lexicon) -> bool:
    """The English dictionary lists "london" too, but no "londons" as it does "smiths"."""
    return lexicon.lemmas.get(word) == word and not any(
        lexicon.lemmas.get(word + ending) == word for ending in ("s", "es", "ed", "er")
    )
