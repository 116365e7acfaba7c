"""Reads a changed document again, and finds the suggestions that have altered its markup."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Container, Sequence
from itertools import accumulate

from headlong.core.errors import HeadlongError
from headlong.editing.blocks import ProseBlock
from headlong.editing.formats.base import Format, Splice, spliced
from headlong.editing.splices import Suggestion
from headlong.editing.words import MarkupRole

# Each takes a reading of the document, or a few.
_MAX_ROUNDS = 8


def harmless(opened: Format, suggestions: Sequence[Suggestion]) -> list[Suggestion]:
    """If its rounds do not suffice, it keeps those before the next harmful one."""
    kept = list(suggestions)
    outline = opened.outline(opened.text) if kept else None

    def first_harmful() -> int:
        def harms(count: int) -> bool:
            return _misread(opened, outline, kept[:count]) != set()

        return bisect_left(range(1, len(kept) + 1), True, key=harms)

    for _ in range(_MAX_ROUNDS):
        misread = _misread(opened, outline, kept) if kept else set()
        if misread == set():
            return kept
        rest = [one for one in kept if id(one.piece.block) not in (misread or ())]
        if len(rest) == len(kept):
            # The harm shows outside the changed blocks, so its cause is found by halving.
            del rest[min(first_harmful(), len(rest) - 1)]
        kept = rest
    return kept[: first_harmful()]


def _misread(opened: Format, outline: object, suggestions: Sequence[Suggestion]) -> set[int] | None:
    """The ids of the blocks that no longer have their place and markup. None for other harm."""
    own = [splice for one in suggestions for splice in one.splices]
    splices = opened.completed(own)
    text = spliced(opened.text, splices)
    try:
        if opened.outline(text) != outline:
            return None
        if not opened.has_structure:
            return set()
        blocks = list(opened.read(text))
    except HeadlongError:
        return None
    moved, found = (
        _Offsets(splices, set(own)),
        {(block.start, block.end): block for block in blocks},
    )
    return {
        id(old)
        for old in opened.blocks
        if (new := found.get(moved.of(old))) is None or _markup(new) != _markup(old)
    }


class _Offsets:
    def __init__(self, splices: Sequence[Splice], own: Container[Splice]) -> None:
        self._places = [(splice.end, splice.start) for splice in splices]
        growths = (len(splice.text) - (splice.end - splice.start) for splice in splices)
        self._growth = list(accumulate(growths, initial=0))
        self._companions = {
            s.start: len(s.text) for s in splices if s.start == s.end and s not in own
        }

    def of(self, block: ProseBlock) -> tuple[int, int]:
        """Words that are inserted at its edges belong to it, and companions do not."""
        start, end = block.start, block.end
        before = self._growth[bisect_left(self._places, (start, start))]
        within = self._growth[bisect_right(self._places, (end, end))]
        return start + before + self._companions.get(start, 0), end + within - self._companions.get(
            end, 0
        )


def _markup(block: ProseBlock) -> Counter[tuple[MarkupRole, str]]:
    """An anchor's own prose may have changed."""
    text = block.excerpt.text
    return Counter(
        (span.role, "" if span.anchored else text[span.start : span.end])
        for span in block.spans
        if span.role is not MarkupRole.TEXT or span.anchored
    )
