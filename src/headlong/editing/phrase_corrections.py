"""The corrections around words: function words, words that say nothing, and word order."""

import re
from collections.abc import Sequence

from headlong.editing import function_words
from headlong.editing.context import Alignment

_ADVERBS = re.compile(r"\w{3,}ly|always|never|often|also|still|already|sometimes|just|even")
_FILLERS = re.compile(
    r"\b(?:just|really|actually|merely|simply|basically|of course|in order|(?:kind|sort) of"
    r"|the (?:fact|matter)(?= that)|(?:go|goes|going|use) to)\b"
)
_MAX_MOVE = 5


def same_sense(context: Alignment, start: int, end: int, new: Sequence[str]) -> bool:
    """Whether function words may take the place of these old words."""
    if any(map(context.is_fact, range(start, end))):
        return False
    if (start == end or not new) and context.splits_facts(start, end):
        return False
    old = [word.shown for word in context.old[start:end]]
    following = context.old[end].shown.lower() if end < len(context.old) else ""
    if following in ("few", "little") and ("a" in map(str.lower, [*old, *new])):
        return False
    hyphenated = following == "-" or (start and context.old[start - 1].text == "-")
    if hyphenated or ("about" in old and following in ("a", "an")):
        return False
    # In "cannot say no to it", the second negative is no determiner.
    governs = following.isalpha() and not context.is_function_word(context.old[end], start)
    if old[-1:] == ["no"] and not governs:
        return False
    # A verb in the past tells when something was, and lacks no "will".
    past = context.lexicon(start).lemma(following) not in (None, following)
    if past and not following.endswith("s") and not old and "will" in new and "be" not in new:
        return False
    before = [word.shown for word in context.old[max(0, start - _MAX_MOVE) : start]]
    if old == ["not"] and not new and following == "never":
        return True
    comparative = following.endswith(("er", "st", "worse")) and context.lexicon(start).lemma(
        following
    )
    if old in (["more"], ["most"]) and not new and comparative:
        return comparative != following
    fact_follows = context.is_fact(end) or context.is_number(end)
    # A name can lack its "to", but "rose 5" and "rose to 5" differ.
    if not old and new[0] == "to" and not context.is_number(end):
        fact_follows = False
    negated = function_words.negations(before[-1:])
    # "Just 5" and "not really" say something.
    if context.lexicon(start).language == "en" and not fact_follows and not negated:
        meant = _FILLERS.sub("", " ".join(old).lower()).split()
        if len(meant) < len(old) and meant == [word.lower() for word in new]:
            return True
        old = meant
    return function_words.same_sense(
        old, new, context.lexicon(start).language, before, fact_follows
    )


def is_doubled(context: Alignment, old: range) -> bool:
    texts = [word.shown.lower() for word in context.old]
    size, run = len(old), texts[old.start : old.stop]
    beside = texts[max(0, old.start - size) : old.start], texts[old.stop : old.stop + size]
    return run in beside and not any(context.is_fact(i) or context.is_number(i) for i in old)


def reorders(context: Alignment, old: range, new: range) -> bool:
    """Whether one word moves past a few others, or "me and you" becomes "you and I"."""
    was, now = (
        [word.shown.lower() for word in words[span.start : span.stop]]
        for words, span in ((context.old, old), (context.new, new))
    )
    if not 2 <= len(was) == len(now) <= _MAX_MOVE or not "".join(was).isalpha():
        return False
    if any(context.old[i].protected or context.old[i].marked != context.old[i].text for i in old):
        return False
    if was[0] in ("me", "i") and was[1] == "and" and now[-1] in ("me", "i"):
        return now[:-1] == [*was[2:], "and"]
    if any(context.is_fact(i) or context.is_number(i) for i in old):
        return False
    moved = was[0] if now == [*was[1:], was[0]] else was[-1] * (now == [was[-1], *was[:-1]])
    language = context.lexicon(old.start).language
    if function_words.negations(was) and "never" not in was:
        return bool(moved) and all(function_words.is_function_word(w, language) for w in was)
    return bool(moved) and (
        len(was) == 2
        or (bool(_ADVERBS.fullmatch(moved)) and moved != "only")
        or moved in ("is", "are", "was", "were", "can", "will", "should", "would")
    )
