"""Cuts the difference between a piece and its answer into changes, and judges each by itself.

A change is dropped unless it is a correction of a word, of a phrase or of punctuation.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from headlong.editing import function_words, spelling
from headlong.editing.alignment import Alignment, WordChange
from headlong.editing.dependence import without_dependent
from headlong.editing.merging import Replacement, differences
from headlong.editing.phrase_corrections import is_doubled, reorders, same_sense
from headlong.editing.punctuation import punctuates
from headlong.editing.word_corrections import corrected_word, joins, only_spelling
from headlong.editing.words import Word

NO_CORRECTION = "It is not a correction of spelling, grammar or punctuation."
FACT = "It would change a number, a unit, a name, a quotation or code."

# A word that comes back within this many words has moved.
_MOVE_REACH = 3
# A longer stretch without one word in common is no series of corrections.
_MAX_STRETCH = 24
_JOIN_SIZES = [(2, 1), (1, 2), (3, 1), (1, 3), (2, 3), (3, 2), (3, 5)]


def judged_changes(aligned: Alignment) -> list[WordChange]:
    """In the order of the text. Those that are dropped have an objection."""
    stretches = [list(_changes(aligned, old, new)) for old, new in _stretches(aligned)]
    judged = without_dependent(aligned, stretches)
    return [part for change in judged for part in _respelt(aligned, change)]


def _respelt(aligned: Alignment, change: WordChange) -> Iterator[WordChange]:
    """Where a model rewords its way around a misspelt word, the dictionary may know that word."""
    start, end = change.old.start, change.new.stop
    for i in change.old if change.objection else ():
        if word := only_spelling(aligned, i):
            if i > start:
                yield replace(change, old=range(start, i))
            yield WordChange(range(i, i + 1), range(end, end), (word,))
            start = i + 1
    if start == change.old.start or start < change.old.stop:
        yield replace(change, old=range(start, change.old.stop))


def _stretches(aligned: Alignment) -> Iterator[tuple[range, range]]:
    """Where the words differ. A word that has moved is in one stretch with both its places."""
    last: Replacement | None = None
    for step in differences(aligned.old, aligned.new):
        if step.equal:
            continue
        step = _with_hyphenated(aligned, step, last)  # noqa: PLW2901
        if last and step.old.start - last.old.stop <= _MOVE_REACH and _moved(aligned, last, step):
            old, new = range(last.old.start, step.old.stop), range(last.new.start, step.new.stop)
            last = Replacement(False, old, new)
            continue
        if last:
            yield last.old, last.new
        last = step
    if last:
        yield last.old, last.new


def _with_hyphenated(
    aligned: Alignment, step: Replacement, last: Replacement | None
) -> Replacement:
    """A hyphen that comes or goes is judged with the words on both its sides."""
    _, old, new = step
    changed = [aligned.old[i].text for i in old] + [aligned.new[j].text for j in new]
    if changed != ["-"] or old.start <= (last.old.stop if last else 0):
        return step
    after = [word.shown for word in (*aligned.old[old.stop :][:2], *aligned.new[new.stop :][:2])]
    if not after or after[: len(after) // 2] != after[len(after) // 2 :]:
        return step
    return Replacement(
        False, range(old.start - 1, old.stop + 1), range(new.start - 1, new.stop + 1)
    )


def _moved(aligned: Alignment, first: Replacement, second: Replacement) -> bool:
    def common(one: Replacement, other: Replacement) -> bool:
        gone = {aligned.old[i].shown.lower() for i in one.old}
        come = {aligned.new[j].shown.lower() for j in other.new}
        return any(word[0].isalnum() for word in gone & come)

    return common(first, second) or common(second, first)


def _changes(aligned: Alignment, old: range, new: range) -> Iterator[WordChange]:
    # A verb may have changed with its subject's order.
    for rest in (0, 1):
        if reorders(aligned, old[: len(old) - rest], new[: len(new) - rest]):
            yield _change(aligned, old[: len(old) - rest], new[: len(new) - rest])
            old, new = old[len(old) - rest :], new[len(new) - rest :]
            break
    i, j = old.start, new.start
    for pair in _pairs(aligned, old, new):
        yield from _unpaired(aligned, range(i, pair.old.start), range(j, pair.new.start))
        if [aligned.old[at].shown for at in pair.old] != [word.shown for word in pair.words]:
            yield pair
        i, j = pair.old.stop, pair.new.stop
    yield from _unpaired(aligned, range(i, old.stop), range(j, new.stop))


def _pairs(aligned: Alignment, old: range, new: range) -> tuple[WordChange, ...]:
    """The most old words that have a counterpart among the new ones, in the same order."""

    @cache
    def best(i: int, j: int) -> tuple[int, tuple[WordChange, ...]]:
        if i == old.stop or j == new.stop:
            return 0, ()
        options = []
        for score, pair in _counterparts(aligned, range(i, old.stop), range(j, new.stop)):
            later, rest = best(pair.old.stop, pair.new.stop)
            options.append((score + later, (pair, *rest)))
        return max([*options, best(i + 1, j), best(i, j + 1)], key=lambda option: option[0])

    return best(old.start, new.start)[1] if max(len(old), len(new)) <= _MAX_STRETCH else ()


def _counterparts(aligned: Alignment, old: range, new: range) -> Iterator[tuple[int, WordChange]]:
    """What the first of the old words may have become, each with a score for that pairing."""
    i, j = old.start, new.start
    was, now = aligned.old[i], aligned.new[j]
    grammatical = aligned.is_function_word(was, i)
    if was.shown == now.shown:
        yield 3 if was.text[0].isalnum() else 1, WordChange(old[:1], new[:1], (now,))
    elif word := corrected_word(aligned, i, j):
        lexicon, forms = aligned.lexicon(i), (was.shown.lower(), word.shown.lower())
        inflected = lexicon.lemma(forms[0]) and spelling.is_inflection(*forms, lexicon)
        confused = spelling.are_confused(*forms, lexicon)
        same_letters = len({"".join(filter(str.isalpha, form)) for form in forms}) == 1
        alone = same_letters or not (inflected or (grammatical and not confused))
        yield 4 if alone or not grammatical else 2, WordChange(old[:1], new[:1], (word,), "", alone)
    elif (
        aligned.is_fact_or_number(i)
        and now.text[0].isalnum() == was.shown[0].isalnum()
        and not aligned.is_function_word(now, i)
    ):
        # The grammar around "1" differs from that around "2", and around "Monday" from "today".
        same_number = (was.shown in ("1", "one")) == (now.shown.lower() in ("1", "one"))
        alone = same_number and was.shown[0].isupper() <= now.shown[0].isupper()
        yield 2, WordChange(old[:1], new[:1], (now,), FACT, alone)
    for size, new_size in _JOIN_SIZES:
        fits = size <= len(old) and new_size <= len(new)
        if fits and joins(aligned, old[:size], new[:new_size]):
            yield 4 * size + 1, _change(aligned, old[:size], new[:new_size], "", True)


def _unpaired(aligned: Alignment, old: range, new: range) -> Iterator[WordChange]:
    """Punctuation marks before and after the words are changes of their own."""
    (lead, words, tail), (new_lead, new_words, new_tail) = (
        _split_marks(span, [not one[at].text[0].isalnum() and not one[at].fixed for at in span])
        for span, one in ((old, aligned.old), (new, aligned.new))
    )
    if bool(words) != bool(new_words) and (lead or tail) and (new_lead or new_tail):
        parts = [(old, new)]
    else:
        parts = [(lead, new_lead), (words, new_words), (tail, new_tail)]
    for was, now in parts:
        if not was and not now:
            continue
        if (was, now) == (lead, new_lead) or (was, now) == (tail, new_tail):
            objection = "" if punctuates(aligned, was, now) else NO_CORRECTION
            yield _change(aligned, was, now, objection, True)
        else:
            yield _reworded(aligned, was, now)


def _split_marks(span: range, are_marks: list[bool]) -> tuple[range, range, range]:
    if all(are_marks):
        return span[:0], span[:0], span
    first, last = are_marks.index(False), len(span) - are_marks[::-1].index(False)
    return span[:first], span[first:last], span[last:]


def _reworded(aligned: Alignment, old: range, new: range) -> WordChange:
    was, now = [aligned.old[i] for i in old], [aligned.new[j] for j in new]
    if not new and is_doubled(aligned, old):
        return _change(aligned, old, new, "", True)
    fixed = any(word.fixed for word in now)
    if not fixed and same_sense(aligned, old.start, old.stop, [word.shown for word in now]):
        return _change(aligned, old, new)
    facts = [aligned.is_fact_or_number(i) for i in old]
    # Its neighbours' grammar is the same with a fact or a negation as without it.
    bare = [word for word, fact in zip(was, facts, strict=True) if not fact]
    plain = [
        [part for part in function_words.expanded([w.shown for w in words]) if part != "not"]
        for words in (bare, now)
    ]
    alone = (
        (bool(was) and not bare and not any(aligned.is_function_word(w, old.start) for w in now))
        or plain[0] == plain[1]
        or (len(was) == len(now) == 1 and _same_form(aligned, was[0], now[0], old.start))
    )
    return _change(aligned, old, new, FACT if any(facts) else NO_CORRECTION, alone)


def _same_form(aligned: Alignment, old: Word, new: Word, i: int) -> bool:
    if aligned.is_function_word(old, i) or aligned.is_function_word(new, i):
        return aligned.is_function_word(old, i) == aligned.is_function_word(new, i)
    return all(
        old.shown.endswith(ending) == new.shown.endswith(ending) for ending in ("s", "ed", "ing")
    )


def _change(
    aligned: Alignment, old: range, new: range, objection: str = "", independent: bool = False
) -> WordChange:
    return WordChange(old, new, tuple(aligned.new[new.start : new.stop]), objection, independent)
