"""Cursors: positions in a source from which the model may copy next, and how they are found."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from headlong.speculative.retrieval.match_kinds import EditKind, Kind, MatchKind, run_grade
from headlong.speculative.retrieval.source import CopySource

# A deletion or a rewording seldom skips more tokens than this.
_AHEAD_TOKENS = 12
# A longer match than this says no more about the next token.
_MAX_MATCH_LENGTH = 64

_STARTS = {
    MatchKind.PARAGRAPH: re.compile(r"\n\n+"),
    MatchKind.COLON: re.compile(r":\s+"),
    MatchKind.FENCE: re.compile(r"(?=```)"),
}


class Cursor(NamedTuple):
    source: CopySource
    offset: int
    match: MatchKind
    grade: int
    # How many of the answer's last tokens stand just before the cursor.
    run: int = 0

    @property
    def kind(self) -> Kind:
        return self.match, self.source.origin, self.grade

    def after_match(self, offset: int) -> "Cursor":
        """The cursor one token on, once the model has written that token."""
        match = MatchKind.ELSEWHERE if self.match is MatchKind.ELSEWHERE else MatchKind.ALIGNED
        return Cursor(self.source, offset, match, run_grade(self.run + 1), self.run + 1)


def starts(source: CopySource, focus: int, keep_space: bool) -> Iterator[Cursor]:
    """Where, from the offset `focus` on, a text to be rewritten may begin."""
    yield Cursor(source, focus, MatchKind.BEGINNING, 0)
    for match, pattern in _STARTS.items():
        if found := pattern.search(source.text, focus):
            back = keep_space and source.text[found.end() - 1] == " "
            yield Cursor(source, found.end() - back, match, 0)


def after_edit(left: Cursor, written: str, tokens: int) -> Iterator[Cursor]:
    """Where the model resumes, if since it `left` it has only inserted or replaced something."""
    source, offset = left.source, left.offset
    if tokens > 3 or offset >= len(source.text):
        return
    token_end, word_end = source.offsets[source.index_at(offset) + 1], source.word_end(offset)
    edit = _classify(source.text[offset:word_end], written, tokens)
    yield Cursor(source, offset, MatchKind.INSERTION, edit)
    yield Cursor(source, word_end, MatchKind.NEW_WORD, edit)
    if token_end < word_end:
        yield Cursor(source, token_end, MatchKind.NEW_TOKEN, edit)


def _classify(old: str, new: str, tokens: int) -> EditKind:
    old, new = old.strip().lower(), new.strip().lower()
    if old[:2] == new[:2]:
        return EditKind.RESPELLING
    if tokens > 1:
        return EditKind.TWO_TOKENS if tokens == 2 else EditKind.THREE_TOKENS
    if old[:1].isalnum() == new[:1].isalnum():
        return EditKind.OTHER
    return EditKind.MARK_FOR_WORD if old[:1].isalnum() else EditKind.WORD_FOR_MARK


def matches(source: CopySource, answer: CopySource, left: Cursor) -> Iterator[Cursor]:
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
            yield _matched(source, ahead, MatchKind.AHEAD, ahead_run)
            if ahead_run >= run:
                end, run = ahead, ahead_run
    else:
        ahead = 0
    while run < min(_MAX_MATCH_LENGTH, len(answer.codes)):
        longer = source.codes.rfind(answer.codes[-run - 1 :], 0, limit)
        if longer < 0:
            break
        end = longer + run + 1
        run = _run(source, end, answer)
    if end != ahead:
        yield _matched(source, end, MatchKind.ELSEWHERE, run)


def _run(source: CopySource, end: int, answer: CopySource) -> int:
    longest = min(end, len(answer.codes), _MAX_MATCH_LENGTH)
    run = 1
    while run < longest and source.codes[end - run - 1] == answer.codes[-run - 1]:
        run += 1
    return run


def _matched(source: CopySource, end: int, match: MatchKind, run: int) -> Cursor:
    return Cursor(source, source.offsets[end], match, run_grade(run), run)
