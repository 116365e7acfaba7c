"""Drops the corrections that would be wrong without a dropped change beside them."""

from dataclasses import replace

from headlong.editing import function_words
from headlong.editing.alignment import Alignment, WordChange

DEPENDENT = "It goes with a change that was dropped."
# The grammar around new wording fits that wording, and not the old one, for about this many words.
_DEPENDENCE_REACH = 1


def without_dependent(aligned: Alignment, stretches: list[list[WordChange]]) -> list[WordChange]:
    """A stretch has the changes between two runs of unchanged words."""
    rewordings = [
        change.old
        for stretch in stretches
        for change in stretch
        if change.objection and not change.independent
    ]
    judged: list[WordChange] = []
    for stretch in stretches:
        for change in stretch:
            # As "bitten" depends on "was".
            follows = judged and judged[-1].old.stop == change.old.start
            chained = follows and judged[-1].objection == DEPENDENT and _inflects(aligned, change)
            near = chained or _is_near(aligned, change, stretch, rewordings)
            depends = (near and not change.independent) or _needs_dropped(aligned, change, stretch)
            judged.append(replace(change, objection=change.objection or DEPENDENT * depends))
    return judged


def _inflects(aligned: Alignment, change: WordChange) -> bool:
    one_word = len(change.old) == len(change.words) == 1
    return one_word and not aligned.is_function_word(change.words[0], change.old.start)


def _is_near(
    aligned: Alignment, change: WordChange, stretch: list[WordChange], rewordings: list[range]
) -> bool:
    own = change.old
    # A word that only changes its form fits as well as before, unless it touches the new wording.
    reach = 0 if len(own) == len(change.words) == 1 else _DEPENDENCE_REACH
    for span in rewordings:
        # The form of a word depends on what comes before it, but for "buses" in "bus times".
        if span.start > own.start and _inflects(aligned, change):
            singular = aligned.old[own.start].shown.startswith(change.words[0].shown[:-1])
            shorter = len(change.words[0].shown) < len(aligned.old[own.start].shown)
            if span or not (singular and shorter):
                continue
        # An article belongs to what follows it.
        article = [word.shown for word in change.words] in (["a"], ["an"], ["the"])
        if article and not own and span.stop < own.start:
            continue
        between = aligned.old[min(span.stop, own.stop) : max(span.start, own.start)]
        # A word that goes may have been replaced on the other side of a comma.
        joined = not change.words or all(word.text[0].isalnum() for word in between)
        close = len(between) <= reach and joined
        if close or stretch[0].old.start <= span.start <= stretch[-1].old.stop:
            return True
    return False


def _needs_dropped(aligned: Alignment, change: WordChange, stretch: list[WordChange]) -> bool:
    """A capital, a full stop and the choice of "a" or "an" all depend on the word beside them."""
    was, now = aligned.old[change.old.start : change.old.stop], change.words
    dropped = [other for other in stretch if other.objection and other is not change]
    before = [other for other in dropped if other.old.stop == change.old.start]
    behind = [other for other in dropped if other.old.start == change.old.stop]
    after = next(iter(behind), None)
    # "Imposible" is not "possible", once the "not" beside it is dropped.
    negated = any(function_words.negations([w.shown for w in one.words]) for one in before + behind)
    if negated and was and not aligned.lexicon(change.old.start).knows(was[0].shown):
        return True
    recased = was and now and was[0].text[0].isupper() != now[0].text[0].isupper()
    if recased and before and function_words.expanded([now[0].shown])[0] != "i":
        return True
    if after is None or not now:
        return after is not None and change.old.start in aligned.sentence_starts
    if now[-1].text.lower() in ("a", "an") and after.old.start < len(aligned.old):
        vowel = aligned.old[after.old.start].text[0].lower() in "aeiou"
        return vowel != (now[-1].text.lower() == "an")
    return now[-1].text in ".!?" or (not was and now[0].text[0].isupper())
