"""What `edit` and `translate` print about a document."""

import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby

from headlong.cli.terminal import harmless, report
from headlong.cli.word_diff import heading, marked_words, word_diff
from headlong.core.errors import brief
from headlong.editing.formats.base import Format, Splice, spliced
from headlong.editing.formats.rich_text import OfficeDocument
from headlong.editing.result import Change, Edit, Skipped
from headlong.files.encoding import display_name
from headlong.files.results import json_line

FORMAT_VERSION = 1


def place_of(name: str, where: Skipped | Change) -> str:
    """A workbook's cell needs no line."""
    if "!" in where.part:
        return f"{name}:{where.part}"
    return ":".join(filter(None, [name, where.part, str(where.line)]))


def as_json(path: str, done: Edit) -> str:
    lists: dict[str, Sequence[Change | Skipped]] = {
        "changes": done.changes,
        "skipped": done.skipped,
        "dropped": done.dropped,
    }
    found = {key: [asdict(one) for one in items] for key, items in lists.items()}
    return json_line(
        {"format_version": FORMAT_VERSION, "path": path, "pieces": done.pieces} | found
    )


def error_as_json(path: str, error: Exception) -> str:
    return json_line({"format_version": FORMAT_VERSION, "path": path, "error": str(error)})


def print_bytes(content: bytes) -> None:
    if sys.stdout.isatty():
        print(harmless(content.decode(errors="replace"), sys.stdout), end="")
    else:
        sys.stdout.buffer.write(content)


def print_changes(opened: Format, done: Edit) -> None:
    name = display_name(opened.document.path)
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    if not isinstance(opened, OfficeDocument):
        for line in word_diff(name, done.original, done.text, sys.stdout, coloured):
            print(line)
        return
    # The lines of its text are nothing that an author could look up.
    for place, changes in groupby(done.changes, lambda change: place_of(name, change)):
        print(heading(place, sys.stdout, coloured))
        own = list(changes)
        old = opened.text_at(own[0].part, own[0].line)
        splices = (Splice(one.column - 1, one.end_column - 1, one.replacement) for one in own)
        print(marked_words(old, spliced(old, splices), sys.stdout, coloured))


def report_left_out(name: str, done: Edit) -> None:
    for piece in done.skipped:
        report(f"{place_of(name, piece)}: Left as it was. {piece.reason}")
    for change in done.dropped:
        proposal = f"{brief(change.text)} to {brief(change.answer)}"
        report(f"{place_of(name, change)}: Did not change {proposal}. {change.reason}")
