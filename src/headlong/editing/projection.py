"""Projects a sentence's markup onto its translation, whose words stand in another order.

Small models drop tags, so they get none. Each marked phrase is translated by itself as well, and
its marks go around the words of the sentence that are most like that.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

from rapidfuzz import fuzz

from headlong.editing.blocks import Syntax
from headlong.editing.merging import spelt_like
from headlong.editing.piece import UnusableError
from headlong.editing.segments import has_prose
from headlong.editing.words import (
    PUNCTUATION,
    GapKind,
    Mark,
    MarkupRole,
    Word,
    as_shown,
    as_written,
)

# A phrase may have so many words more or fewer in the sentence than by itself.
_SLACK_WORDS = 3
# What a distance of the whole sentence costs, against a similarity from 0 to 1.
_DISTANCE_COST = 0.5
# And what it costs to reach across a comma that the phrase did not have.
_SIGN_COST = 0.2
# A boundary after the same sign or name as before may be this share of the sentence further off.
_SAME_NEIGHBOUR = 0.25
_NO_ROOM = "The answer has too few words for its markup or its cues."


@dataclass
class _MarkedPhrase:
    """The words between two marks. Without words it is a point, which has only `opener`."""

    old: range
    # One that lies in another sentence is None.
    opener: Mark | None
    closer: Mark | None = None
    inner: list["_MarkedPhrase"] = field(default_factory=list)

    @property
    def anchored(self) -> bool:
        own = any(mark and mark.anchored for mark in (self.opener, self.closer))
        return own or any(phrase.anchored for phrase in self.inner)


def marked_phrases(words: Sequence[Word]) -> Iterator[str]:
    """The texts whose translations `projected` asks for."""

    def within(part: Sequence[Word], parent: _MarkedPhrase) -> Iterator[str]:
        for phrase in parent.inner:
            own = list(part[phrase.old.start : phrase.old.stop])
            if has_prose(own) and not _fills(part, phrase.old, parent.old):
                yield as_shown(own)
            yield from within(part, phrase)

    for part in _between_anchors(words) if any(word.marks for word in words) else ():
        yield from within(part, _tree(part))


def projected(
    old: Sequence[Word], new: Sequence[Word], translation_of: Callable[[str], str], syntax: Syntax
) -> str:
    new = _with_ties(old, spelt_like(old, new, syntax))
    if not any(word.marks or word.gap_kind is not GapKind.SPACE or word.fixed for word in old):
        return as_written(new)
    parts = _between_anchors(old)
    cuts = _Projector(old, new, translation_of).cuts(list(accumulate(map(len, parts[:-1]))))
    written = []
    for part, (start, end) in zip(parts, pairwise([0, *cuts, len(new)]), strict=True):
        words = _Projector(part, new[start:end], translation_of).marked(syntax.needs_spaces)
        written += [replace(words[0], gap=part[0].gap), *words[1:]]
    return as_written(written)


def _between_anchors(words: Sequence[Word]) -> list[Sequence[Word]]:
    cuts = [at for at, word in enumerate(words) if at and word.gap_kind is GapKind.ANCHOR]
    return [words[start:end] for start, end in pairwise([0, *cuts, len(words)])]


def _with_ties(old: Sequence[Word], new: list[Word]) -> list[Word]:
    """A space such as that of Figure~\\ref{a} stays with its fixed word or its number."""
    for before, word in pairwise(old):
        if word.gap_kind is GapKind.SPACE and word.gap.strip(" ") and "\n" not in word.gap:
            for at in range(1, len(new)):
                holds = _is_same_fact(word, new[at]) or _is_same_fact(before, new[at - 1])
                if holds and new[at].gap == " ":
                    new[at] = replace(new[at], gap=word.gap)
                    break
    return new


def _is_same_fact(old: Word, new: Word) -> bool:
    return (old.fixed or old.text[0].isdigit()) and old.spelt == new.spelt


def _tree(words: Sequence[Word]) -> _MarkedPhrase:
    stack = [_MarkedPhrase(range(len(words)), None)]
    for at, word in enumerate(words):
        for mark in word.marks:
            place = at + (not mark.leads)
            if mark.role is MarkupRole.OPENING:
                stack.append(_MarkedPhrase(range(place, len(words)), mark))
            elif mark.role is MarkupRole.POINT:
                stack[-1].inner.append(_MarkedPhrase(range(place, place), mark))
            elif len(stack) > 1:
                closed = stack.pop()
                closed = replace(closed, old=range(closed.old.start, place), closer=mark)
                stack[-1].inner += _or_points(closed)
            else:
                stack[0].inner = _or_points(_MarkedPhrase(range(place), None, mark, stack[0].inner))
    while len(stack) > 1:
        unclosed = stack.pop()
        stack[-1].inner += _or_points(unclosed)
    return stack[0]


def _or_points(phrase: _MarkedPhrase) -> list[_MarkedPhrase]:
    if phrase.old:
        return [phrase]
    place = range(phrase.old.start, phrase.old.start)
    first, last = (
        [_MarkedPhrase(place, mark)] if mark else [] for mark in (phrase.opener, phrase.closer)
    )
    return [*first, *phrase.inner, *last]


def _fills(words: Sequence[Word], phrase: range, parent: range) -> bool:
    """Whether only a last sign of punctuation lies outside it."""
    rest = words[phrase.stop : parent.stop]
    return phrase.start == parent.start and all(word.text in PUNCTUATION for word in rest)


class _Projector:
    def __init__(
        self, old: Sequence[Word], new: Sequence[Word], translation_of: Callable[[str], str]
    ) -> None:
        self._old, self._new, self._translation_of = old, list(new), translation_of
        self._old_shares, self._new_shares = _shares(old), _shares(new)

    def cuts(self, boundaries: Sequence[int]) -> list[int]:
        """Where the translation is cut, with a word in every part."""
        places = [at for at in range(1, len(self._new)) if self._may_break(at)]
        if len(places) < len(boundaries):
            raise UnusableError(_NO_ROOM)
        cuts = []
        for number, boundary in enumerate(boundaries, 1):
            later = len(boundaries) - number
            cuts.append(self._nearest(boundary, places[: len(places) - later]))
            del places[: places.index(cuts[-1]) + 1]
        return cuts

    def marked(self, needs_spaces: bool) -> list[Word]:
        new = self._new
        self._place(_tree(self._old), range(len(new)))
        for at in range(1, len(new)) if needs_spaces else ():
            before, word = new[at - 1], new[at]
            opens = (word.opening or word.fixed) and before.marked[-1].isalnum()
            closes = (before.closing or before.fixed) and word.marked[0].isalnum()
            if not word.gap and (opens or closes):
                new[at] = replace(word, gap=" ")
        for boundary, word in enumerate(self._old):
            if boundary and word.gap_kind is GapKind.WRAP:
                # A number or a sign at the start of a line could begin a list.
                places = [
                    at
                    for at in range(1, len(new))
                    if new[at].gap == " " and len(new[at].text) > 1 and new[at].text[0].isalpha()
                ]
                if places:
                    at = self._nearest(boundary, places)
                    new[at] = replace(new[at], gap=word.gap)
        return new

    def _place(self, parent: _MarkedPhrase, room: range) -> None:
        windows = self._windows(parent, room)
        for phrase, window in sorted(
            zip(parent.inner, windows, strict=True), key=lambda p: p[1].start
        ):
            if phrase.old:
                self._attach(window.start, phrase.opener, leads=True)
                self._place(phrase, window)
                self._attach(window.stop - 1, phrase.closer, leads=False)
            else:
                at = window.start
                leads = at == room.start or (
                    at < room.stop and phrase.opener and phrase.opener.leads
                )
                self._attach(at - (not leads), phrase.opener, bool(leads))

    def _windows(self, parent: _MarkedPhrase, room: range) -> list[range]:
        """For each phrase of `parent`. They keep their order unless they plainly have another."""
        phrases = parent.inner
        if len(phrases) > 1 and all(p.old and p.opener and p.closer for p in phrases):
            free = [self._window(phrase, parent, room) for phrase in phrases]
            ordered = sorted(free, key=lambda window: window.start)
            if not parent.anchored and all(a.stop <= b.start for a, b in pairwise(ordered)):
                return free
        windows, start = [], room.start
        later = sum(bool(phrase.old) for phrase in phrases)
        for at, phrase in enumerate(phrases):
            later -= bool(phrase.old)
            rest = range(start, room.stop - later)
            if phrase.old:
                windows.append(self._window(phrase, parent, rest))
            else:
                # It must not push the next phrase off its words.
                following = next((one for one in phrases[at:] if one.old), None)
                if following:
                    ahead = self._window(following, parent, range(start, rest.stop + 1))
                    rest = range(start, ahead.start)
                place = self._point(phrase.old.start, parent, rest)
                windows.append(range(place, place))
            start = windows[-1].stop
        return windows

    def _window(self, phrase: _MarkedPhrase, parent: _MarkedPhrase, room: range) -> range:
        old, new = self._old[phrase.old.start : phrase.old.stop], self._new
        if not room:
            raise UnusableError(_NO_ROOM)
        if _fills(self._old, phrase.old, parent.old):
            stop = room.stop
            while (
                phrase.old != parent.old
                and stop - 1 > room.start
                and new[stop - 1].text in PUNCTUATION
            ):
                stop -= 1
            return range(room.start, stop)
        shown = as_shown(old)
        alone = self._translation_of(shown) if has_prose(list(old)) else shown
        wanted = [shown.lower(), (alone if shown[-1] in ".!?" else alone.rstrip(".!? ")).lower()]
        sizes = len(old), len(alone.split())
        lengths = range(max(1, min(sizes) - _SLACK_WORDS), max(sizes) + _SLACK_WORDS + 1)
        windows = [
            range(start, min(start + length, room.stop) if phrase.closer else room.stop)
            for start in (room if phrase.opener else room[:1])
            for length in (lengths if phrase.closer else lengths[:1])
        ]
        middle = self._old_shares[phrase.old.start] + self._old_shares[phrase.old.stop]
        own_signs = sum(word.text in PUNCTUATION for word in old)

        def score(window: range) -> float:
            text = as_shown(new[window.start : window.stop]).lower()
            distance = abs(self._new_shares[window.start] + self._new_shares[window.stop] - middle)
            signs = sum(word.text in PUNCTUATION for word in new[window.start : window.stop])
            likeness = max(fuzz.ratio(text, one) for one in wanted) / 100
            return likeness - _DISTANCE_COST * distance / 2 - _SIGN_COST * (signs > own_signs)

        return max(windows, key=score)

    def _point(self, boundary: int, parent: _MarkedPhrase, room: range) -> int:
        if boundary in (parent.old.start, parent.old.stop):
            return room.start if boundary == parent.old.start else room.stop
        places = range(room.start, room.stop + 1)
        last = len(self._new)
        if boundary == len(self._old) - 1 and self._old[-1].text in PUNCTUATION:
            return min(places[-1], max(places[0], last - (self._new[-1].text in PUNCTUATION)))
        whole = [at for at in places if at == last or self._may_break(at, before_signs=True)]
        return self._nearest(boundary, whole or places)

    def _may_break(self, at: int, before_signs: bool = False) -> bool:
        word = self._new[at]
        # Chinese and Japanese may break between any two characters.
        unspaced = len(word.text) == 1 and word.text.isalpha() and not word.text.isascii()
        return bool(word.gap) or unspaced or (before_signs and word.text in PUNCTUATION)

    def _nearest(self, boundary: int, places: Sequence[int]) -> int:
        def distance(at: int) -> float:
            same = at and self._new[at - 1].text == self._old[boundary - 1].text
            return abs(self._new_shares[at] - self._old_shares[boundary]) - _SAME_NEIGHBOUR * same

        return min(places, key=distance)

    def _attach(self, at: int, mark: Mark | None, leads: bool) -> None:
        if mark:
            word = self._new[at]
            marks = (
                (word.opening + mark.text, word.closing)
                if leads
                else (word.opening, word.closing + mark.text)
            )
            self._new[at] = replace(word, opening=marks[0], closing=marks[1])


def _shares(words: Sequence[Word]) -> list[float]:
    """For each boundary between words, the share of the text that lies before it."""
    ends = list(accumulate((len(word.shown) + 1 for word in words), initial=0))
    return [end / ends[-1] for end in ends]
