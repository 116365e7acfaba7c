"""`edit --interactive`: asks about each change."""

import os
import sys
from collections.abc import Sequence

from headlong.cli.edit_reports import place_of
from headlong.cli.terminal import report
from headlong.cli.word_diff import marked_words
from headlong.editing.assembly import change_of
from headlong.editing.formats.base import Format, Splice, spliced
from headlong.files.encoding import display_name

_QUESTION = "Take this change? [y]es, [n]o, [a]ll of this file, [s]kip this file, [q]uit: "
_CONTEXT_CHARACTERS = 120


class InteractiveReview:
    def __init__(self) -> None:
        self.has_quit = False
        # A document for whose further changes the answer is given.
        self._decided: tuple[Format, bool] | None = None

    def __call__(self, opened: Format, splices: Sequence[Splice]) -> bool:
        if self.has_quit:
            return False
        if self._decided and self._decided[0] is opened:
            return self._decided[1]
        _show(opened, splices)
        while (key := _key()) not in ("y", "n", "a", "s", "q"):
            pass
        self.has_quit = key == "q"
        if key in ("a", "s"):
            self._decided = opened, key == "a"
        return key in ("y", "a")


def _key() -> str:
    report(_QUESTION, end="")
    line = sys.stdin.readline()
    if not (line and sys.stdin.isatty()):
        report("")
    return line.strip().lower()[:1] if line else "q"


def _show(opened: Format, splices: Sequence[Splice]) -> None:
    text, first, last = opened.text, splices[0].start, splices[-1].end
    before = text[max(0, first - _CONTEXT_CHARACTERS) : first].rpartition("\n")[2]
    after = text[last : last + _CONTEXT_CHARACTERS].partition("\n")[0].rstrip()
    start, end = first - len(before), last + len(after)
    old, new = map(opened.visible, (text[start:end], spliced(text, splices, start, end)))
    coloured = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    report(place_of(display_name(opened.document.path), change_of(opened, splices[0])))
    print(marked_words(old, new, sys.stderr, coloured), file=sys.stderr)
