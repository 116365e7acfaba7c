"""Reads a changed document again, and finds the suggestions that have altered its markup."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from headlong.core.errors import HeadlongError
from headlong.editing.blocks import ProseBlock
from headlong.editing.formats.base import Format, Splice, spliced
from headlong.editing.splices import Suggestion
from headlong.editing.words import Role

# Each takes a reading of the document, or a few. If they do not suffice, nothing is changed.
_MAX_ROUNDS = 8


def harmless(opened: Format, suggestions: Sequence[Suggestion]) -> list[Suggestion]:
    kept = list(suggestions)
    outline = opened.outline(opened.text) if kept else None
    for _ in range(_MAX_ROUNDS):
        misread = _misread(opened, outline, kept) if kept else set()
        if misread == set():
            return kept
        rest = [one for one in kept if id(one.piece.block) not in (misread or ())]
        if len(rest) == len(kept):
            # The harm shows outside the changed blocks, so its cause is found by halving.
            del rest[
                bisect_left(
                    range(1, len(kept)),
                    True,
                    key=lambda count: _misread(opened, outline, kept[:count]) != set(),
                )
            ]
        kept = rest
    return []


def _misread(opened: Format, outline: object, suggestions: Sequence[Suggestion]) -> set[int] | None:
    """The ids of the blocks that no longer have their place and markup. None for other harm."""
    splices = opened.completed([splice for one in suggestions for splice in one.splices])
    text = spliced(opened.text, splices)
    try:
        if opened.outline(text) != outline:
            return None
        if not opened.has_structure:
            return set()
        blocks = sorted(opened.read(text), key=lambda block: block.start)
    except HeadlongError:
        return None
    moved, starts = _Offsets(splices), [block.start for block in blocks]
    misread = set()
    for old in opened.blocks:
        first, last = moved.of(old.start), moved.of(old.end)
        found = blocks[bisect_left(starts, first.start) : bisect_left(starts, first.stop)]
        if not any(new.end in last and _markup(new) == _markup(old) for new in found):
            misread.add(id(old))
    return misread


class _Offsets:
    def __init__(self, splices: Sequence[Splice]) -> None:
        self._places = [(splice.end, splice.start) for splice in splices]
        growths = (len(splice.text) - (splice.end - splice.start) for splice in splices)
        self._growth = list(accumulate(growths, initial=0))

    def of(self, offset: int) -> range:
        """Where it may be in the new text, which has a choice if text is inserted there."""
        before = bisect_left(self._places, (offset, offset))
        after = bisect_right(self._places, (offset, offset))
        return range(offset + self._growth[before], offset + self._growth[after] + 1)


def _markup(block: ProseBlock) -> Counter[tuple[Role, str]]:
    """An anchor's own prose may have changed."""
    text = block.excerpt.text
    return Counter(
        (span.role, "" if span.anchored else text[span.start : span.end])
        for span in block.spans
        if span.role is not Role.TEXT or span.anchored
    )
