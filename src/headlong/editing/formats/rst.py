"""reStructuredText, with the directives and roles of Sphinx. docutils reads it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

from docutils import frontend, nodes, utils
from docutils.parsers.rst import Parser, states

from headlong.core.errors import HeadlongError
from headlong.editing.blocks import Excerpt, ProseBlock, Span, Syntax, apart
from headlong.editing.formats import rst_tables
from headlong.editing.formats.base import Format, Splice, spliced
from headlong.editing.formats.rst_directives import as_notes
from headlong.editing.words import MarkupRole, line_starts, split_lines

_SYNTAX = Syntax(needs_spaces=True)
_PROSE = (nodes.paragraph, nodes.title, nodes.term, nodes.line, nodes.attribution)
_DATA_FIELD = re.compile(
    r"(r|var)?type\b|authors?$|contact|date|version|revision|copyright|licen[cs]e|source code",
    re.IGNORECASE,
)
# The text of `text <target>`_, of :ref:`text <target>` and of `text`__.
_LINK_TEXT = re.compile(
    r"(?::(?:ref|doc|term|pep|rfc|download|external[\w+:]*):)?`([^`<]*[^`<\s])"
    r"(?:\s+<[^`<>]+>`_{0,2}|`__)"
)
_EMPHASIS = re.compile(r"(?::(?:emphasis|strong|dfn):`|\*{1,2})(.+?)(?:`|\*{1,2})", re.DOTALL)
_NAMED_REFERENCE = re.compile(r"`([^`<>]{1,400})`_(?!_)|(\w[\w.+-]{0,200})_\b|<([^<>]{1,400})_>")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
# Python ends a line at these, and an editor does not.
_NO_LINE_END = re.compile("[\v\f\x1c-\x1e\x85\u2028\u2029\0]")
_ADORNMENT = re.compile(r"([!-/:-@\[-`{-~])\1*(?=\s*$)")


class _Inline(NamedTuple):
    text: str
    line: int
    node: nodes.inline


class _InlineRecorder:
    """The document's tree has no places, but each text comes by here with its line."""

    def __init__(self) -> None:
        self.found: list[_Inline] = []
        # It looks up its patterns in its own class, so it cannot be subclassed.
        self._inliner = cast(Any, states.Inliner())
        self._inliner.interpreted = lambda source, text, *_: ([nodes.literal(source, text)], [])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inliner, name)

    def parse(self, text: str, lineno: int, memo: Any, parent: Any) -> Any:
        children, _ = self._inliner.parse(text, lineno, memo, parent)
        self.found.append(_Inline(text, lineno - 1, node := nodes.inline(text, "", *children)))
        return [node], []


class ReStructuredText(Format):
    def read(self, text: str) -> Iterator[ProseBlock]:
        lines = [_with_plain_spaces(line) for line in split_lines(text)]
        starts, taken = line_starts(text), defaultdict[int, list[range]](list)
        names = _referenced_names(text)
        for inline in _inlines(as_notes(lines)):
            if (places := _located(inline, lines, taken)) and _is_prose(inline):
                spans = [(starts[line] + at.start, starts[line] + at.stop) for line, at in places]
                excerpt = Excerpt(inline.text, Excerpt.of_lines(text, spans).places)
                in_table = any(isinstance(one, nodes.entry) for one in _ancestors(inline.node))
                marks = apart(_spans(inline, names, in_table))
                fragment = not isinstance(inline.node.parent.parent, nodes.section | nodes.document)
                heading = isinstance(inline.node.parent, nodes.title)
                yield ProseBlock(excerpt, marks, fragment or heading, _SYNTAX)

    def companions(self, splices: Sequence[Splice]) -> Iterator[Splice]:
        by_line = self.by_line(splices)
        lines, starts = split_lines(self.text), self.line_starts
        yield from rst_tables.realigned(lines, starts, by_line)
        for line, own in by_line.items():
            yield from self._for_heading(lines, line, own)

    def _for_heading(self, lines: list[str], line: int, own: list[Splice]) -> Iterator[Splice]:
        starts = self.line_starts
        below = _ADORNMENT.match(lines[line + 1]) if line + 1 < len(lines) else None
        if below is None or len(below[0]) < min(4, len(lines[line].rstrip())):
            return
        first = line - (line > 0 and lines[line - 1].rstrip() == below[0])
        if any(lines[at].strip() and not _ADORNMENT.match(lines[at]) for at in range(first)[-1:]):
            return
        # A heading is also a target, which references name by its old text.
        if (old := _name(lines[line])) in self._names:
            end = self.line_end
            yield Splice(starts[first], starts[first], f".. _`{old}`:{end}{end}")
        new = spliced(self.text, own, starts[line], starts[line + 1]).rstrip()
        width, was = utils.column_width(new), utils.column_width(lines[line].rstrip())
        if width > len(below[0]) or was == len(below[0]):
            for at in {first, line + 1} - {line}:
                yield Splice(starts[at], starts[at] + len(below[0]), below[1] * width)

    @cached_property
    def _names(self) -> set[str]:
        explicit = re.findall(r"^\s*\.\. _`?([^:`\n]+)`?:", self.text, re.MULTILINE)
        return _referenced_names(self.text) - set(map(_name, explicit))


def _inlines(lines: list[str]) -> list[_Inline]:
    settings = frontend.get_default_settings(Parser)
    settings.report_level = settings.halt_level = 5
    settings.file_insertion_enabled = settings.raw_enabled = False
    settings.line_length_limit = 2**31
    recorder: Any = _InlineRecorder()
    try:
        Parser(inliner=recorder).parse("\n".join(lines), utils.new_document("", settings))
    except RecursionError:
        raise HeadlongError("Its lists or indented blocks are nested too deep.") from None
    return list(recorder.found)


def _with_plain_spaces(line: str) -> str:
    """docutils expands tabs, after which a text would not be found in its line."""
    line = _NO_LINE_END.sub(" ", line.rstrip("\r\n"))
    indent = len(line) - len(line.lstrip())
    return line[:indent] + line[indent:].replace("\t", " ")


def _located(
    inline: _Inline, lines: list[str], taken: dict[int, list[range]]
) -> list[tuple[int, range]]:
    """In tables, terms and directives, the line that docutils names may be one or two off."""
    wanted = inline.text.split("\n")
    for first in (inline.line + off for off in (0, -1, 1, -2, 2)):
        if 0 <= first <= len(lines) - len(wanted):
            places = [
                (line, place)
                for line, part in enumerate(wanted, first)
                if (place := _free_place(lines[line], part, taken[line]))
            ]
            if len(places) == len(wanted):
                for line, place in places:
                    taken[line].append(place)
                return places
    return []


def _free_place(line: str, part: str, taken: list[range]) -> range | None:
    at = -1
    while part and (at := line.find(part, at + 1)) >= 0:
        end = at + len(part)
        whole = line[at - 1 : at] in " \t|:" and line[end : end + 1] in " \t|:"
        if whole and all(end <= other.start or at >= other.stop for other in taken):
            return range(at, end)
    return None


def _ancestors(node: nodes.Node) -> Iterator[nodes.Element]:
    while node.parent is not None:
        yield (node := node.parent)


def _is_prose(inline: _Inline) -> bool:
    parent = inline.node.parent
    if not isinstance(parent, _PROSE):
        return False
    if isinstance(parent, nodes.term):
        return " : " not in inline.text
    if isinstance(parent.parent, nodes.field_body):
        name = parent.parent.parent[0].astext()
        return " " in inline.text and not _DATA_FIELD.match(name)
    return True


def _spans(inline: _Inline, names: set[str], in_table: bool) -> Iterator[Span]:
    text, done = inline.text, 0
    for node in inline.node.children:
        source = getattr(node, "rawsource", "")
        if isinstance(node, nodes.Text) or not source or (at := text.find(source, done)) < 0:
            continue
        # A link with its address is followed by the target that it defines.
        if isinstance(node, nodes.target) and not source.startswith("_"):
            continue
        yield from _escapes(text, done, at)
        done = at + len(source)
        inner = _EMPHASIS.fullmatch(source) or _LINK_TEXT.fullmatch(source)
        if inner and not (isinstance(node, nodes.reference) and _name(inner[1]) in names):
            yield Span(at, at + inner.start(1), MarkupRole.OPENING)
            yield from _escapes(text, at + inner.start(1), at + inner.end(1))
            yield Span(at + inner.end(1), done, MarkupRole.CLOSING)
        else:
            read = node.astext().partition(" <")[0].lstrip("~!")
            is_note = isinstance(node, nodes.footnote_reference | nodes.citation_reference)
            yield Span(at, done, MarkupRole.FIXED, "" if is_note else read)
    yield from _escapes(text, done, len(text))
    # Other cells stand between the lines of this one.
    for found in re.finditer("\n", text) if in_table else ():
        yield Span(*found.span(), MarkupRole.TEXT, "\n", anchored=True)


def _escapes(text: str, start: int, end: int) -> Iterator[Span]:
    for found in _ESCAPE.finditer(text, start, end):
        yield Span(
            *found.span(), MarkupRole.POINT if found[1].isspace() else MarkupRole.FIXED, found[1]
        )


def _referenced_names(text: str) -> set[str]:
    return {_name("".join(groups)) for groups in _NAMED_REFERENCE.findall(text)}


def _name(text: str) -> str:
    return " ".join(text.lower().split())
