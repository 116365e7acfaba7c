"""Where a document's prose is. All else is never shown to a model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from markdown_it import MarkdownIt

from headlong.core.errors import HeadlongError
from headlong.editing.directives import TIMESTAMP, are_directives, marker_length
from headlong.editing.words import split_lines

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
# Of lists and quotations. Past its own limit, in which a list counts twice, the parser silently
# drops the rest of the document.
MAX_NESTING = 64
_BLOCK_PARSER = MarkdownIt("commonmark", {"maxNesting": 2 * MAX_NESTING + 4}).enable("table")

_FRONT_MATTER = re.compile(
    r"(---|\+\+\+)[ \t]*(?:\r\n|\r|\n)(?=\s*(?:[\w\"'][\w\"' .-]{0,80}[:=]|[#\[{]|- |\1))"
    r"(?![\r\n]+(?![\r\n]|[\w-]+ ?[:=]))"
    r".*?(?<=[\r\n])(?:\1|\.\.\.)[ \t]*(?=[\r\n]|\Z)",
    re.DOTALL,
)
_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,}(?!.*~))")
_BULLET = re.compile(
    rf"[\s>]*(?P<bullet>(?:[-*+\u2022]|\d{{1,3}}[.)]|[a-z]\)|#{{1,6}})\s+|{TIMESTAMP}\s*)?"
)
_WORDS = re.compile(
    r"(?<!\w)[^\W\d_]{1,40}(?:,? [^\W\d_]{1,40}){2,60}[.!?]?|[\u3040-\u30ff\u3400-\u9fff]{6,200}"
)
# A line this short, before one that starts with a capital, was ended on purpose.
_SHORT_LINE = 45


@dataclass(frozen=True)
class ProseBlock:
    """A paragraph, a heading or a table's cell."""

    # Where each line's prose starts and ends in the document.
    lines: list[tuple[int, int]]
    # Whether it may do without a full stop, as headings and the items of a list do.
    fragment: bool = False
    # Markdown's definitions of links. Plain text has None.
    environment: dict[str, Any] | None = field(default=None, compare=False)


def markdown_blocks(text: str) -> Iterator[ProseBlock]:
    lines, starts = _body_lines(text)
    environment: dict[str, Any] = {}
    tokens: list[Any] = []
    body = "".join(line.rstrip("\r\n") + "\n" for line in lines)
    _BLOCK_PARSER.block.parse(body, _BLOCK_PARSER, environment, tokens)
    depth = 0
    for token in tokens:
        depth += token.nesting * (token.tag in ("li", "blockquote"))
        if depth > MAX_NESTING:
            where = len(split_lines(text[: starts[token.map[0]] + 1]))
            raise HeadlongError(f"Line {where} is nested more than {MAX_NESTING} deep.")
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
                    yield ProseBlock(spans, True, environment)
                    spans = []
            if at >= 0 and prose and not directives[number]:
                spans.append((starts[number] + at, starts[number] + at + len(prose)))
            elif spans:
                yield ProseBlock(spans, True, environment)
                spans = []
        if spans:
            yield ProseBlock(spans, parent.tag != "p" or parent.hidden, environment)


def plain_blocks(text: str) -> Iterator[ProseBlock]:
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
            yield ProseBlock(spans, listed or (short and len(spans) == 1))
            spans = []
        if prose:
            listed = listed if spans else bool(lead["bullet"])
            spans.append((start + lead.end(), start + lead.end() + len(prose)))


def stray_prose(text: str, span: tuple[int, int]) -> tuple[int, int] | None:
    """The first few words in a row, wherever they stand but between two fences."""
    start, fence, first = span[0], "", None
    for line in split_lines(text[span[0] : span[1]]):
        if opening := _FENCE.match(line):
            closes = fence and opening[1].startswith(fence)
            fence, first = ("", None) if closes else (fence or opening[1], first)
        elif first is None and (found := _WORDS.search(line)):
            first = start + found.start(), start + found.end()
            if not fence:
                break
        start += len(line)
    return first


def _is_sentence(line: str) -> bool:
    prose = line.strip()
    return prose[0].isupper() and bool((found := _WORDS.match(prose)) and found.end() > 15)


def _are_code(lines: list[str]) -> Iterator[bool]:
    """In plain text, code is fenced, or indented after a colon and a blank line."""
    fence, last, literal = "", "", False
    last_tildes = max((at for at, line in enumerate(lines) if "~~~" in line), default=0)
    for number, (line, directive) in enumerate(zip(lines, are_directives(lines), strict=True)):
        opening = _FENCE.match(line)
        # Tildes also underline a heading, or part one section from the next.
        if opening and not fence and opening[1][0] == "~":
            underlines = number and lines[number - 1].strip()[-1:] not in ("", ":")
            if (underlines and not line.strip().strip("~")) or number == last_tildes:
                opening = None
        if line.strip():
            announced = last.endswith(":") and not lines[number - 1].strip()
            listing = bool((lead := _BULLET.match(line)) and lead["bullet"])
            literal = line.startswith(("  ", "\t")) and (
                literal or (announced and not listing and not _is_sentence(line))
            )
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
