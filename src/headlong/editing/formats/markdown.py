"""Markdown, with the tables, front matter and directives of its dialects."""

import html
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline

from headlong.editing.blocks import Excerpt, ProseBlock, Span, Syntax, apart, raised_role
from headlong.editing.formats.base import MAX_NESTING, Splice, too_deep
from headlong.editing.formats.directives import are_directives, marker_length
from headlong.editing.formats.front_matter import front_matter_blocks
from headlong.editing.formats.html import inline_role, markup_blocks
from headlong.editing.formats.plain import (
    BACKSLASHED,
    PlainText,
    body_lines,
    fixed_spans,
    hard_breaks,
)
from headlong.editing.words import LINE_END, MarkupRole, Word

_MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
_LIKE_ITS_START = dict.fromkeys("`!<&\\${", "(x)") | {"[": "[x](y)"}
_CODE_IN_TAGS = re.compile(r"<(code|kbd|samp|var|tt|script|style)\b.{0,2000}?</\1>", re.DOTALL)
# One that has no markup of its own, and is no label of a definition.
_IMAGE_TEXT = re.compile(r"!\[([^][*`<&\\]+ [^][*`<&\\]+)\]\(")
# A long one is small print.
_RAISED = re.compile(r"<(su[pb])>([^<> ]{1,40})</\1>")
_OWN_LINK = re.compile(r"""(?:\]\(|\]: |href=")#([^\s)"]+)""")
_HEADING = re.compile(r"#{1,6}[ \t]([^\r\n]*)")


def block_parser() -> MarkdownIt:
    # Past its own limit, in which a list counts twice, it silently drops the rest of the document.
    return MarkdownIt("commonmark", {"maxNesting": 2 * MAX_NESTING + 4}).enable("table")


_BLOCK_PARSER = block_parser()


class Markdown(PlainText):
    has_structure = True

    def read(self, text: str) -> Iterator[ProseBlock]:
        yield from front_matter_blocks(text) if self.purpose.language else ()
        yield from self.body(text)

    def body(self, text: str) -> Iterator[ProseBlock]:
        return markdown_blocks(text)

    def companions(self, splices: Sequence[Splice]) -> Iterator[Splice]:
        """A heading that the document links to keeps its old name, as an anchor above it."""
        linked = {unquote(name).lower() for name in _OWN_LINK.findall(self.text)}
        for line in self.by_line(splices) if linked else ():
            start = self.line_starts[line]
            if heading := _HEADING.match(self.text, start):
                name = re.sub(r"[^\w -]", "", heading[1].strip(" #").lower()).replace(" ", "-")
                if name in linked:
                    end = self.line_end
                    lead = end * bool(
                        line and self.text[self.line_starts[line - 1] : start].strip()
                    )
                    yield Splice(start, start, f'{lead}<a id="{name}"></a>{end}{end}')


def markdown_blocks(text: str, parser: MarkdownIt = _BLOCK_PARSER) -> Iterator[ProseBlock]:
    lines, starts = body_lines(text)
    # The definitions of links.
    environment: dict[str, Any] = {}
    tokens: list[Any] = []
    body = "".join(line.rstrip("\r\n") + "\n" for line in lines)
    parser.block.parse(body, parser, environment, tokens)
    depth = 0
    for token in tokens:
        depth += token.nesting * (token.tag in ("li", "blockquote"))
        if depth > MAX_NESTING:
            raise too_deep(text, starts[token.map[0]])
        if token.type == "html_block":
            yield from _html_blocks(text, token, lines, starts)
    syntax = Syntax(same_structure=partial(_same_structure, environment))
    for spans, fragment in _paragraphs(tokens, lines, starts):
        excerpt = Excerpt.of_lines(text, spans)
        found = list(_InlineReader(excerpt.text, environment).spans(0, len(excerpt.text)))
        for pattern in (BACKSLASHED, _CODE_IN_TAGS):
            found += fixed_spans(pattern, excerpt.text)
        for one in _RAISED.finditer(excerpt.text):
            role = raised_role(excerpt.text[max(0, one.start() - 3) : one.start()])
            found.append(Span(*one.span(), role, one[2]))
        block = ProseBlock(excerpt, apart([*found, *hard_breaks(text, spans)]), fragment, syntax)
        yield block
        yield from _image_texts(block)


def _paragraphs(
    tokens: list[Any], lines: list[str], starts: list[int]
) -> Iterator[tuple[list[tuple[int, int]], bool]]:
    """Where the prose of each line starts and ends, and whether the whole is a fragment."""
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
                    yield spans, True
                    spans = []
            if at >= 0 and prose and not directives[number]:
                spans.append((starts[number] + at, starts[number] + at + len(prose)))
            elif spans:
                yield spans, True
                spans = []
        if spans:
            yield spans, parent.tag != "p" or parent.hidden


def _html_blocks(text: str, token: Any, lines: list[str], starts: list[int]) -> list[ProseBlock]:
    spans = []
    for number, content in zip(range(*token.map), token.content.split("\n"), strict=False):
        at = starts[number] + max(0, lines[number].rfind(prose := content.strip()))
        spans.append((at, at + len(prose)))
    excerpt = Excerpt.of_lines(text, spans)
    return [block.within(excerpt) for block in markup_blocks(excerpt.text)]


def _image_texts(block: ProseBlock) -> Iterator[ProseBlock]:
    for span in block.spans:
        if span.anchored and (found := _IMAGE_TEXT.match(block.excerpt.text, span.start, span.end)):
            inner = Excerpt.of(block.excerpt.text, *found.span(1))
            yield ProseBlock(inner, fragment=True).within(block.excerpt)


class _InlineReader:
    """The parser keeps no places for what it finds, so it is stepped through the text."""

    def __init__(self, content: str, environment: dict[str, Any]) -> None:
        self._content, self._environment = content, environment
        self._state = StateInline(content, _MARKDOWN, environment, [])
        self._open_signs: set[str] = set()

    def spans(self, start: int, end: int) -> Iterator[Span]:
        content, state = self._content, self._state
        while start < end:
            if (char := content[start]) in "*_~":
                run = state.scanDelims(start, char != "_")
                if (run.can_open or run.can_close) and (char != "~" or run.length > 1):
                    yield from self._emphasis(start, run.length, run.can_open, run.can_close)
                start += run.length
                continue
            state.pos = start
            _MARKDOWN.inline.skipToken(state)
            # Brackets nested beyond the parser's limit make it leap past the end.
            stop = start + 1 if state.pos > len(content) else min(state.pos, end)
            text = content[start:stop]
            if char == "\\" and text[1:2] == "\n":
                yield Span(start, start + 1, MarkupRole.BREAK)
            elif len(text) > 1 and char in "`[!<&\\" and text.strip("`"):
                yield from self._markup(start, stop)
            start = stop

    def _emphasis(self, start: int, length: int, opens: bool, closes: bool) -> Iterator[Span]:
        sign = self._content[start]
        if opens and not (closes and sign in self._open_signs):
            role = MarkupRole.OPENING
            self._open_signs.add(sign)
        else:
            role = MarkupRole.CLOSING
            self._open_signs.discard(sign)
        return (Span(at, at + 1, role, tentative=True) for at in range(start, start + length))

    def _markup(self, start: int, end: int) -> Iterator[Span]:
        content = self._content
        if content[start] == "[":
            self._state.pos = start
            label_end = _MARKDOWN.helpers.parseLinkLabel(self._state, start, False)
            # The text of [name] or [name][] is also the name of its definition.
            if start + 1 < label_end and content[label_end + 1 : end] not in ("", "[]"):
                yield Span(start, start + 1, MarkupRole.OPENING)
                yield from self.spans(start + 1, label_end)
                yield Span(label_end, end, MarkupRole.CLOSING)
                return
        tokens = _MARKDOWN.parseInline(content[start:end], self._environment)[0].children or []
        if [token.type for token in tokens] == ["html_inline"]:
            yield Span(start, end, inline_role(content, start, end), tentative=True)
            return
        read = (
            one.content if one.type in ("text", "code_inline") else " " * ("break" in one.type)
            for one in tokens
        )
        has_text = bool(_IMAGE_TEXT.match(content, start, end))
        yield Span(start, end, MarkupRole.FIXED, html.unescape("".join(read)), anchored=has_text)


def _same_structure(environment: dict[str, Any], old: Sequence[Word], new: Sequence[Word]) -> bool:
    return _structure(old, environment) == _structure(new, environment)


def _structure(words: Sequence[Word], environment: dict[str, Any]) -> list[str]:
    text = "".join(
        ("\n" if LINE_END.search(word.gap) else " " * bool(word.gap))
        + word.opening
        + (_LIKE_ITS_START.get(word.text[0], "x") if word.fixed else word.text)
        + word.closing
        for word in words
    )
    blocks = _MARKDOWN.parse(text.strip(), dict(environment))
    tokens = [inner for block in blocks for inner in block.children or [block]]
    return sorted(token.type for token in tokens if token.type not in ("text", "softbreak"))
