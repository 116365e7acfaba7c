"""Shows the changed lines of a text, with the words that were deleted and inserted."""

from collections.abc import Iterator
from typing import TextIO

import typer

from headlong.cli.terminal import harmless
from headlong.editing.words import LINE_END, WORD_OR_SPACE
from headlong.files.matching import Matcher


def word_diff(name: str, old: str, new: str, stream: TextIO, coloured: bool) -> Iterator[str]:
    old_lines, new_lines = LINE_END.split(old), LINE_END.split(new)
    for tag, start, end, begin, stop in Matcher(old_lines, new_lines).get_opcodes():
        if tag == "equal":
            continue
        was, now = old_lines[start:end], new_lines[begin:stop]
        pairs = zip(was, now, strict=True) if len(was) == len(now) else [map("\n".join, (was, now))]
        yield heading(f"{name}:{start + 1}", stream, coloured)
        for before, after in pairs:
            yield marked_words(before, after, stream, coloured)


def heading(place: str, stream: TextIO, coloured: bool) -> str:
    text = harmless(place, stream)
    return typer.style(text, fg="cyan") if coloured else text


def marked_words(old: str, new: str, stream: TextIO, coloured: bool) -> str:
    """Without colours, the marks are those of `git diff --word-diff`."""
    before, after, parts = WORD_OR_SPACE.findall(old), WORD_OR_SPACE.findall(new), []
    for change, i, j, k, m in Matcher(before, after).get_opcodes():
        removed, inserted = (harmless("".join(one), stream) for one in (before[i:j], after[k:m]))
        if change == "equal":
            parts.append(removed)
        elif coloured:
            parts.append(removed and typer.style(removed, fg="red", strikethrough=True))
            parts.append(inserted and typer.style(inserted, fg="green", underline=True))
        else:
            parts += [removed and f"[-{removed}-]", inserted and f"{{+{inserted}+}}"]
    return "".join(parts)
