"""Shows the changed lines of a text, with the words that were deleted and inserted."""

import re
from collections.abc import Iterator
from typing import TextIO

import typer

from headlong.cli.terminal import harmless
from headlong.editing.words import LINE_END, WORD
from headlong.files.matching import Matcher

_WORD_OR_SPACE = re.compile(rf"{WORD.pattern}|\s+")


def word_diff(name: str, old: str, new: str, stream: TextIO, coloured: bool) -> Iterator[str]:
    """Without colours, the marks are those of `git diff --word-diff`."""

    def show(text: str, marks: tuple[str, str] = ("", ""), **style: object) -> str:
        text = harmless(text, stream)
        if not text:
            return ""
        return typer.style(text, **style) if coloured and style else text.join(marks)  # type: ignore[arg-type]

    old_lines, new_lines = LINE_END.split(old), LINE_END.split(new)
    for tag, start, end, begin, stop in Matcher(old_lines, new_lines).get_opcodes():
        if tag == "equal":
            continue
        was, now = old_lines[start:end], new_lines[begin:stop]
        pairs = zip(was, now, strict=True) if len(was) == len(now) else [map("\n".join, (was, now))]
        yield show(f"{name}:{start + 1}", fg="cyan")
        for pair in pairs:
            before, after = map(_WORD_OR_SPACE.findall, pair)
            parts = []
            for change, i, j, k, m in Matcher(before, after).get_opcodes():
                if change == "equal":
                    parts.append(show("".join(before[i:j])))
                else:
                    removed, inserted = "".join(before[i:j]), "".join(after[k:m])
                    parts.append(show(removed, ("[-", "-]"), fg="red", strikethrough=True))
                    parts.append(show(inserted, ("{+", "+}"), fg="green", underline=True))
            yield "".join(parts)
