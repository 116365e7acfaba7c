"""Takes the corrections from an answer, and leaves its other changes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from headlong.editing.alignment import Alignment, WordChange
from headlong.editing.changes import judged_changes
from headlong.editing.house_style import HouseStyle, check_encodable, spelt_out
from headlong.editing.merging import Replacement, merge, words_of
from headlong.editing.piece import Objection, Revision, UnusableError
from headlong.editing.punctuation import respaces
from headlong.editing.words import PUNCTUATION, Word, as_shown, first_words, sentences

# An answer that has lost this share of a sentence's words, and this many, did not proofread it.
_REWRITTEN_SHARE, _REWRITTEN_WORDS = 0.6, 3
# A dictionary that knows less of a sentence than this is not that of its language.
_MIN_KNOWN_SHARE = 0.3
_OPENERS = frozenset("(\u00bf\u00a1")


def proofread(old: Sequence[Word], answer: str, style: HouseStyle, fragment: bool) -> Revision:
    spans = sentences(old)
    lexicons = [
        lexicon
        for span in spans
        for lexicon in [style.lexicon_of(old[span.start : span.stop])] * len(span)
    ]
    new = words_of(answer, old)
    aligned = Alignment(old, new, lexicons, first_words(old), style, fragment)
    changes = judged_changes(aligned)

    failures = {span: reason for span in spans if (reason := _failure(aligned, span, changes))}
    changes = [
        change
        for change in changes
        if change.objection or not any(_touches(change, span) for span in failures)
    ]
    try:
        text = _with_changes(aligned, changes, style)
    except UnusableError:
        changes = list(_those_that_fit(aligned, changes, style))
        text = _with_changes(aligned, changes, style)
    dropped = (
        _objection(old, change.old, as_shown(change.words), change.objection)
        for change in changes
        if change.objection and not any(_touches(change, span) for span in failures)
    )
    unanswered = (_objection(old, span, answer, reason) for span, reason in failures.items())
    return Revision(text, tuple(dropped), tuple(unanswered))


def _failure(aligned: Alignment, sentence: range, changes: Sequence[WordChange]) -> str | None:
    """Why the answer tells nothing about a sentence, if that is so."""
    dropped = [change for change in changes if change.objection and _touches(change, sentence)]
    words = spelt_out(aligned.old[sentence.start : sentence.stop])
    common = [word for word in words if not word[0].isupper()]
    lexicon = aligned.lexicon(sentence.start)
    if (
        dropped
        and len(common) >= _REWRITTEN_WORDS
        and lexicon.known_share(common) < _MIN_KNOWN_SHARE
    ):
        return "There is no dictionary for its language, so no change can be checked."
    free = {i for i in sentence if aligned.old[i].text[0].isalpha() and not aligned.is_fact(i)}
    lost = free & {i for change in dropped for i in change.old}
    left_out = bool(free) and any(not one.words and free <= set(one.old) for one in dropped)
    if left_out or len(lost) >= max(_REWRITTEN_WORDS, _REWRITTEN_SHARE * len(free)):
        return "The answer leaves out a sentence, or says it in other words or another language."
    return None


def _touches(change: WordChange, span: range) -> bool:
    return change.old.start < span.stop and max(change.old.stop - 1, change.old.start) >= span.start


def _those_that_fit(
    aligned: Alignment, changes: Sequence[WordChange], style: HouseStyle
) -> Iterator[WordChange]:
    """Objects to each change that harms the markup, or that the file's encoding cannot hold."""
    trial = [replace(change, objection=change.objection or "untried") for change in changes]
    for at, change in enumerate(changes):
        trial[at] = change
        try:
            _with_changes(aligned, trial, style)
        except UnusableError as error:
            trial[at] = replace(change, objection=str(error))
        yield trial[at]


def _with_changes(aligned: Alignment, changes: Sequence[WordChange], style: HouseStyle) -> str:
    old, new = aligned.old, aligned.new
    words: list[Word] = []
    steps: list[Replacement] = []

    def add(equal: bool, was: range, added: Sequence[Word]) -> None:
        steps.append(Replacement(equal, was, range(len(words), len(words) + len(added))))
        words.extend(replace(word, opening="", closing="") for word in added)

    def keep(was: range, j: int | None, follows_change: bool) -> None:
        """`j` is where the answer has the first of them."""
        for step, i in enumerate(was):
            gap = " " * bool(old[i].gap)
            offered = new[j + step].gap if j is not None and j + step < len(new) else gap
            if i and offered != gap and respaces(aligned, i, offered):
                gap = offered
            if follows_change and not step and words and old[i].text not in PUNCTUATION:
                gap = _gap_after(words[-1], old[i], gap)
            add(True, range(i, i + 1), [replace(old[i], gap=gap)])

    i, j, follows_change = 0, 0, False
    for change in changes:
        keep(range(i, change.old.start), j, follows_change)
        follows_change = follows_change and i == change.old.start
        if change.objection:
            keep(change.old, None, follows_change)
        else:
            add(False, change.old, _spaced(change, aligned))
        if not change.objection or change.old:
            follows_change = not change.objection and len(change.old) != len(change.words)
        i, j = change.old.stop, change.new.stop
    keep(range(i, len(old)), j, follows_change)
    text = merge(old, words, steps, style)
    check_encodable(text, style.document)
    return text


def _gap_after(before: Word, word: Word, gap: str) -> str:
    """Between two words that a correction has made neighbours."""
    if before.text in _OPENERS:
        return ""
    return " " if word.shown[0].isalnum() or word.text in _OPENERS or word.fixed else gap


def _spaced(change: WordChange, aligned: Alignment) -> Sequence[Word]:
    """The answer's first gap may follow a word that the document does not get."""
    if not change.words:
        return ()
    first, start, old = change.words[0], change.old.start, aligned.old
    if not first.text[0].isalnum():
        gap = first.gap * (aligned.lexicon(start).language == "fr")
    elif change.old and old[start].text[0].isalnum():
        mended = start and first.gap and respaces(aligned, start, " ")
        gap = " " * bool(old[start].gap or mended or not start)
    else:
        gap = " " * (not start or old[start - 1].text not in _OPENERS)
    return (replace(first, gap=gap), *change.words[1:])


def _objection(old: Sequence[Word], span: range, answer: str, reason: str) -> Objection:
    if not span:
        place = old[span.start - 1].end if span.start else old[0].start
        return Objection(place, place, answer, reason)
    return Objection(old[span.start].start, old[span.stop - 1].end, answer, reason)
