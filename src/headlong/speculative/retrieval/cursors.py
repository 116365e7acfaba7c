"""Places from which the model may copy next, and the clues that lead to them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from headlong.speculative.retrieval.match_kinds import Clue, Edit, Kind, run_grade
from headlong.speculative.retrieval.source import Source

# A deletion or a rewording seldom skips more tokens than this.
_AHEAD_TOKENS = 12
# A longer match than this says no more about the next token.
_LONGEST_MATCH = 64

_STARTS = {
    Clue.PARAGRAPH: re.compile(r"\n\n+"),
    Clue.COLON: re.compile(r":\s+"),
    Clue.FENCE: re.compile(r"(?=```)"),
}


class Place(NamedTuple):
    source: Source
    offset: int
    clue: Clue
    grade: int
    # How many of the answer's last tokens stand just before the place.
    run: int = 0

    @property
    def kind(self) -> Kind:
        return self.clue, self.source.origin, self.grade

    def after_match(self, offset: int) -> "Place":
        """The place one token on, once the model has written that token."""
        clue = Clue.ELSEWHERE if self.clue is Clue.ELSEWHERE else Clue.ALIGNED
        return Place(self.source, offset, clue, run_grade(self.run + 1), self.run + 1)


def starts(source: Source, focus: int, keep_space: bool) -> Iterator[Place]:
    """Where, from the offset `focus` on, a text to be rewritten may begin."""
    yield Place(source, focus, Clue.BEGINNING, 0)
    for clue, pattern in _STARTS.items():
        if found := pattern.search(source.text, focus):
            back = keep_space and source.text[found.end() - 1] == " "
            yield Place(source, found.end() - back, clue, 0)


def after_edit(left: Place, written: str, tokens: int) -> Iterator[Place]:
    """Where the model resumes, if since it `left` it has only inserted or replaced something."""
    source, offset = left.source, left.offset
    if tokens > 3 or offset >= len(source.text):
        return
    token_end, word_end = source.offsets[source.index_at(offset) + 1], source.word_end(offset)
    edit = _classify(source.text[offset:word_end], written, tokens)
    yield Place(source, offset, Clue.INSERTION, edit)
    yield Place(source, word_end, Clue.NEW_WORD, edit)
    if token_end < word_end:
        yield Place(source, token_end, Clue.NEW_TOKEN, edit)


def _classify(old: str, new: str, tokens: int) -> Edit:
    old, new = old.strip().lower(), new.strip().lower()
    if old[:2] == new[:2]:
        return Edit.RESPELLING
    if tokens > 1:
        return Edit.TWO_TOKENS if tokens == 2 else Edit.THREE_TOKENS
    if old[:1].isalnum() == new[:1].isalnum():
        return Edit.OTHER
    return Edit.MARK_FOR_WORD if old[:1].isalnum() else Edit.WORD_FOR_MARK


def matches(source: Source, answer: Source, left: Place) -> Iterator[Place]:
    """Where the answer's last tokens occur: soon after the model `left`, and at greatest length."""
    # The answer's end is no news as a match of itself.
    limit = len(source.codes) - (source is answer)
    last = answer.codes[-1]
    end = source.codes.rfind(last, 0, limit) + 1
    if not end:
        return
    run = _run(source, end, answer)
    if source is left.source:
        first = source.index_at(left.offset)
        ahead = source.codes.find(last, first, min(first + _AHEAD_TOKENS, limit)) + 1
        if ahead:
            ahead_run = _run(source, ahead, answer)
            yield _matched(source, ahead, Clue.AHEAD, ahead_run)
            if ahead_run >= run:
                end, run = ahead, ahead_run
    else:
        ahead = 0
    while run < min(_LONGEST_MATCH, len(answer.codes)):
        longer = source.codes.rfind(answer.codes[-run - 1 :], 0, limit)
        if longer < 0:
            break
        end = longer + run + 1
        run = _run(source, end, answer)
    if end != ahead:
        yield _matched(source, end, Clue.ELSEWHERE, run)


def _run(source: Source, end: int, answer: Source) -> int:
    longest = min(end, len(answer.codes), _LONGEST_MATCH)
    run = 1
    while run < longest and source.codes[end - run - 1] == answer.codes[-run - 1]:
        run += 1
    return run


def _matched(source: Source, end: int, clue: Clue, run: int) -> Place:
    return Place(source, source.offsets[end], clue, run_grade(run), run)
