"""Where a document's prose is. All else is never shown to a model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from markdown_it import MarkdownIt

from headlong.editing.directives import are_directives, marker_length
from headlong.editing.words import split_lines

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])

_FRONT_MATTER = re.compile(
    r"(---|\+\+\+)[ \t]*(?:\r\n|\r|\n)(?![\r\n]+(?![\r\n]|[\w-]+ ?[:=]))"
    r".*?(?<=[\r\n])(?:\1|\.\.\.)[ \t]*(?=[\r\n]|\Z)",
    re.DOTALL,
)
_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,}(?!.*~))")
_BULLET = re.compile(r"[\s>]*(?P<bullet>(?:[-*+\u2022]|\d{1,3}[.)]|[a-z]\)|#{1,6})\s+)?")
# A line this short, before one that starts with a capital, was ended on purpose.
_SHORT_LINE = 45


@dataclass(frozen=True)
class Block:
    """A paragraph, a heading or a table's cell."""

    # Where each line's prose starts and ends in the document.
    lines: list[tuple[int, int]]
    # Whether it may do without a full stop, as headings and the items of a list do.
    fragment: bool = False
    # Markdown's definitions of links. Plain text has None.
    environment: dict[str, Any] | None = field(default=None, compare=False)


def markdown_blocks(text: str) -> Iterator[Block]:
    lines, starts = _body_lines(text)
    environment: dict[str, Any] = {}
    tokens: list[Any] = []
    body = "".join(line.rstrip("\r\n") + "\n" for line in lines)
    MARKDOWN.block.parse(body, MARKDOWN, environment, tokens)
    in_code = {
        number
        for token in tokens
        if token.type in ("fence", "code_block")
        for number in range(*token.map)
    }
    directives = list(
        are_directives(["" if at in in_code else one for at, one in enumerate(lines)])
    )
    row, column = -1, 0
    for parent, token in pairwise(tokens):
        if token.type != "inline" or token.map is None:
            continue
        in_cell = parent.tag in ("th", "td")
        spans: list[tuple[int, int]] = []
        for number, content in enumerate(token.content.split("\n"), token.map[0]):
            prose, line = content.strip(), lines[number]
            if in_cell:
                prose = prose.replace("|", "\\|")
                at = line.find(prose, column if row == number else 0)
                row, column = number, at + len(prose)
            else:
                marked = marker_length(prose)
                prose = prose[marked:]
                at = line.rfind(prose)
                if marked and spans:
                    yield Block(spans, True, environment)
                    spans = []
            if at >= 0 and prose and not directives[number]:
                spans.append((starts[number] + at, starts[number] + at + len(prose)))
            elif spans:
                yield Block(spans, True, environment)
                spans = []
        if spans:
            yield Block(spans, parent.tag != "p" or parent.hidden, environment)


def plain_blocks(text: str) -> Iterator[Block]:
    lines, starts = _body_lines(text)
    spans: list[tuple[int, int]] = []
    listed = False
    lines.append("")
    for line, start, in_code in zip(lines, starts, _are_code(lines), strict=True):
        lead = _BULLET.match(line)
        assert lead is not None
        prose = "" if in_code else line[lead.end() :].rstrip()
        if not any(map(str.isalnum, prose)):
            prose = ""
        short = bool(spans) and spans[-1][1] - spans[-1][0] < _SHORT_LINE
        if spans and (not prose or lead["bullet"] or (short and not prose[0].islower())):
            yield Block(spans, listed or (short and len(spans) == 1))
            spans = []
        if prose:
            listed = listed if spans else bool(lead["bullet"])
            spans.append((start + lead.end(), start + lead.end() + len(prose)))


def _are_code(lines: list[str]) -> Iterator[bool]:
    """In plain text, code is fenced, or indented after a colon and a blank line."""
    fence, last, literal = "", "", False
    for number, (line, directive) in enumerate(zip(lines, are_directives(lines), strict=True)):
        opening = _FENCE.match(line)
        if line.strip():
            announced = last.endswith(":") and not lines[number - 1].strip()
            listing = bool((lead := _BULLET.match(line)) and lead["bullet"])
            literal = line.startswith(("  ", "\t")) and (literal or (announced and not listing))
            last = line.rstrip()
        yield bool(fence or opening or literal or directive)
        if opening and not fence:
            fence = opening[1]
        elif opening and opening[1].startswith(fence) and not line[opening.end() :].strip():
            fence = ""


def _body_lines(text: str) -> tuple[list[str], list[int]]:
    """The lines after any front matter, and where each starts and the last one ends."""
    front = _FRONT_MATTER.match(text)
    first = front.end() if front else 0
    lines = split_lines(text[first:])
    return lines, list(accumulate(map(len, lines), initial=first))
