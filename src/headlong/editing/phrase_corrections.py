"""The corrections around words: function words, words that say nothing, and word order."""

import re
from collections.abc import Sequence

from headlong.editing import function_words
from headlong.editing.alignment import Alignment

_ADVERBS = re.compile(r"\w{3,}ly|always|never|often|also|still|already|sometimes|just|even")
_FILLERS = re.compile(
    r"\b(?:just|really|actually|merely|simply|basically|of course|in order|(?:kind|sort) of"
    r"|the (?:fact|matter)(?= that)|(?:go|goes|going|use) to)\b"
)
_COMPARATIVE = ("er", "st", "worse")
_MAX_MOVE = 5


def same_sense(aligned: Alignment, start: int, end: int, new: Sequence[str]) -> bool:
    """Whether function words may take the place of these old words."""
    if any(map(aligned.is_fact, range(start, end))):
        return False
    if (start == end or not new) and aligned.splits_facts(start, end):
        return False
    old, lexicon = [word.shown for word in aligned.old[start:end]], aligned.lexicon(start)
    following = aligned.old[end].shown.lower() if end < len(aligned.old) else ""
    if following in ("few", "little") and ("a" in map(str.lower, [*old, *new])):
        return False
    hyphenated = following == "-" or (start and aligned.old[start - 1].text == "-")
    if hyphenated or ("about" in old and following in ("a", "an")):
        return False
    # In "cannot say no to it", the second negative is no determiner.
    governs = following.isalpha() and not aligned.is_function_word(aligned.old[end], start)
    if old[-1:] == ["no"] and not governs:
        return False
    # A verb in the past tells when something was, and lacks no "will".
    lemma = lexicon.lemma(following)
    past = lemma not in (None, following) and not following.endswith("s")
    if past and not old and "will" in new and "be" not in new:
        return False
    before = [word.shown for word in aligned.old[max(0, start - _MAX_MOVE) : start]]
    if old == ["not"] and not new and following == "never":
        return True
    if old in (["more"], ["most"]) and not new and lemma and following.endswith(_COMPARATIVE):
        return lemma != following
    fact_follows = aligned.is_fact_or_number(end)
    # A name can lack its "to", but "rose 5" and "rose to 5" differ.
    if not old and new[0] == "to" and not aligned.is_number(end):
        fact_follows = False
    negated = function_words.negations(before[-1:])
    # "Just 5" and "not really" say something.
    if lexicon.language == "en" and not fact_follows and not negated:
        meant = _FILLERS.sub("", " ".join(old).lower()).split()
        if len(meant) < len(old) and meant == [word.lower() for word in new]:
            return True
        old = meant
    return function_words.same_sense(old, new, lexicon.language, before, fact_follows)


def is_doubled(aligned: Alignment, old: range) -> bool:
    texts = [word.shown.lower() for word in aligned.old]
    size, run = len(old), texts[old.start : old.stop]
    beside = texts[max(0, old.start - size) : old.start], texts[old.stop : old.stop + size]
    return run in beside and not any(map(aligned.is_fact_or_number, old))


def reorders(aligned: Alignment, old: range, new: range) -> bool:
    """Whether one word moves past a few others, or "me and you" becomes "you and I"."""
    was = [aligned.old[i].shown.lower() for i in old]
    now = [aligned.new[j].shown.lower() for j in new]
    if not 2 <= len(was) == len(now) <= _MAX_MOVE or not "".join(was).isalpha():
        return False
    if any(aligned.old[i].protected or aligned.old[i].marked != aligned.old[i].text for i in old):
        return False
    if was[0] in ("me", "i") and was[1] == "and" and now[-1] in ("me", "i"):
        return now[:-1] == [*was[2:], "and"]
    if any(map(aligned.is_fact_or_number, old)):
        return False
    moved = was[0] if now == [*was[1:], was[0]] else was[-1] * (now == [was[-1], *was[:-1]])
    language = aligned.lexicon(old.start).language
    if function_words.negations(was) and "never" not in was:
        return bool(moved) and all(function_words.is_function_word(w, language) for w in was)
    return bool(moved) and (
        len(was) == 2
        or (bool(_ADVERBS.fullmatch(moved)) and moved != "only")
        or moved in ("is", "are", "was", "were", "can", "will", "should", "would")
    )
