"""LaTeX. pylatexenc finds its groups, formulas, macros and comments."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any
from unicodedata import normalize

from pylatexenc import latexwalker, macrospec
from pylatexenc.latex2text import LatexNodes2Text
from pylatexenc.latexencode import unicode_to_latex

from headlong.core.errors import HeadlongError
from headlong.editing.blocks import ProseBlock, Span, Syntax, sliced
from headlong.editing.formats import latex_macros as macros
from headlong.editing.formats import latex_masks
from headlong.editing.formats.base import Format
from headlong.editing.words import MarkupRole

_IN_CHARACTERS = re.compile(r"(?P<end>\n[ \t]*\n\s*|&)|---?|``|''|~|[#^]")
_LIGATURES = {"--": "\u2013", "---": "\u2014", "``": "\u201c", "''": "\u201d", "~": " "}
_ESCAPES = str.maketrans({sign: f"\\{sign}" for sign in "%&$#_{}"} | {"^": "\\^{}", "\u00a0": "~"})
_SENTENCE = re.compile(r"(?:(?<![\\\w])[^\W\d_]{2,}[,.]?\s+){3}[^\W\d_]")
_LETTER = re.compile(r"[^\W\d_]")
_BODY = "\\BEGIN{document}"
_COMMENT = re.compile(r"%[^\n]*(?:\n[ \t]*)?")
_SPACE = re.compile(r"[ \t]*(?:\n[ \t]*)?")
# A line's end, unless a further argument follows, or else prose after the last argument.
_DEFINITION_END = re.compile(r"\n(?![ \t]*\{)|(?<=\})(?=[ \t]+[A-Za-z])")
_BRACKETED = r"\[(?:[^][{}]|\{[^{}]{0,400}\}){0,400}\]"
# The last is an overlay of beamer.
_OPTION = re.compile(rf"\*|{_BRACKETED}|<[\d+-][\d,+-]{{0,20}}>")
_SPACED_OPTION = re.compile(rf"[ \t]*(?:{_OPTION.pattern})")
_LABEL = re.compile(
    r"\\(?:item|caption|chapter|(?:sub)*section|BEGIN\{(?:theorem|thm|lemma|definition|proposition"
    r"|corollary|example|remark|proof|exercise)\*?\})\s*\[([^][{}\\$%~&]{4,})\]"
)
_CHARACTER = re.compile(
    r"""\\(?:['`^"~=.](?:\{\\?[A-Za-z]\}|[A-Za-z]|\\i\b(?:\{\}| )?)|[cvuHkr](?:\{[A-Za-z]\})"""
    rf"|[%&$#_]|(?:{macros.LETTERS})(?![A-Za-z])(?:\{{\}}| )?|l?dots(?![A-Za-z])(?:\{{\}})?)"
)
_LEGACY_INPUT = re.compile(r"\\usepackage\[(?!utf8)\w+\]\{inputenc\}")


class Latex(Format):
    def read(self, text: str) -> Iterator[ProseBlock]:
        masked = latex_masks.masked(text)
        # With no macro known, arguments come as the groups that follow it.
        walker = latexwalker.LatexWalker(masked, macrospec.LatexContextDb(), tolerant_parsing=True)
        try:
            nodes = walker.get_latex_nodes()[0]
        except (latexwalker.LatexWalkerError, RecursionError):
            raise HeadlongError("Its braces or formulas do not end where they should.") from None
        reader = _BlockReader(masked, Syntax(self._escaped))
        reader.read_document(nodes)
        return iter(reader.blocks)

    def _escaped(self, text: str) -> str:
        text = text.translate(_ESCAPES)
        for spelling in ("--", "---", "``", "''"):
            if _LIGATURES[spelling] not in self._characters:
                text = text.replace(_LIGATURES[spelling], spelling)
        if self._needs_ascii:
            return str(unicode_to_latex(text, non_ascii_only=True, unknown_char_warning=False))
        return text

    @cached_property
    def _characters(self) -> set[str]:
        return set(self.text)

    @cached_property
    def _needs_ascii(self) -> bool:
        return bool(_LEGACY_INPUT.search(self.text))


def _is(node: Any, kind: str) -> bool:
    return type(node).__name__ == f"Latex{kind}Node"


@cache
def _character(source: str) -> str:
    return normalize("NFC", LatexNodes2Text().latex_to_text(source).strip())


class _BlockReader:
    """Walks the nodes from left to right. Arguments in brackets and accents end inside a node."""

    def __init__(self, text: str, syntax: Syntax) -> None:
        self._text, self._syntax = text, syntax
        self.blocks: list[ProseBlock] = []
        self._spans: list[Span] = []
        self._start = self._done = 0
        self._fragment = False

    def read_document(self, nodes: Sequence[Any]) -> None:
        bounds = [at for at, node in enumerate(nodes) if self._text.startswith(_BODY, node.pos)]
        body = bounds[0] if bounds else 0
        for at, node in enumerate(nodes[:body]):
            if _is(node, "Macro") and node.macroname in ("title", "subtitle", "abstract"):
                self._start = node.pos
                self._macro(nodes, at)
        self._start = self._done = nodes[body].pos if nodes else 0
        self._walk(nodes[body:])
        self._end_block(len(self._text), len(self._text))

    def _walk(self, nodes: Sequence[Any]) -> None:
        for at, node in enumerate(nodes):
            start, end = max(node.pos, self._done), node.pos + node.len
            if start >= end:
                continue
            if _is(node, "Chars"):
                self._characters(start, end)
            elif _is(node, "Comment"):
                self._comment(start)
            elif _is(node, "Group"):
                self._group(node, start)
            elif _is(node, "Macro"):
                self._macro(nodes, at)
            elif node.displaytype == "display":
                self._end_block(start, end, fragment=True)
            else:
                self._add(start, end, MarkupRole.FIXED)

    def _characters(self, start: int, end: int) -> None:
        for found in _IN_CHARACTERS.finditer(self._text, start, end):
            if found["end"]:
                self._end_block(*found.span(), fragment=found[0] == "&")
                self._fragment = found[0] == "&"
            elif plain := _LIGATURES.get(found[0]):
                self._add(*found.span(), MarkupRole.TEXT, plain)
            else:
                self._add(*found.span(), MarkupRole.FIXED)

    def _comment(self, start: int) -> None:
        found = _COMMENT.match(self._text, start)
        assert found is not None
        if self._text.startswith("\n", found.end()):
            self._end_block(*found.span())
        else:
            self._add(*found.span(), MarkupRole.POINT)

    def _group(self, node: Any, start: int) -> None:
        """`start` is that of the macro, if the group is its argument."""
        end, first = node.pos + node.len, next(iter(node.nodelist), None)
        if getattr(first, "macroname", None) in macros.CODE_SWITCHES:
            self._add(start, end, MarkupRole.FIXED)
        elif start == node.pos and (found := _CHARACTER.fullmatch(self._text, start + 1, end - 1)):
            self._add(start, end, MarkupRole.TEXT, _character(found[0]))
        elif not node.nodelist:
            self._add(start, end, MarkupRole.POINT)
        else:
            self._add(start, node.pos + 1, MarkupRole.OPENING)
            self._walk(node.nodelist)
            if self._text[end - 1] == "}" and self._done < end:
                self._add(end - 1, end, MarkupRole.CLOSING)

    def _macro(self, nodes: Sequence[Any], at: int) -> None:
        node = nodes[at]
        name, start, after = node.macroname, node.pos, node.pos + node.len
        if found := _CHARACTER.match(self._text, start):
            self._add(*found.span(), MarkupRole.TEXT, _character(found[0]))
        elif name in macros.SPACES:
            self._add(start, start + 1 + len(name), MarkupRole.TEXT, " ")
        elif name in macros.SWITCHES:
            self._add(start, after, MarkupRole.POINT)
        elif name in ("BEGIN", "END"):
            self._environment(nodes, at)
        elif macros.DEFINING.fullmatch(name) and name not in macros.ENDING | macros.BREAKING:
            self._definition(nodes, at)
        else:
            count = macros.MARKING.get(name) or macros.HEADING.get(name) or name in macros.NOTES
            groups, end = self._arguments(nodes, at, count or None, name == "item")
            self._call(name, start, end, groups)

    def _call(self, name: str, start: int, end: int, groups: list[Any]) -> None:
        if name in macros.MARKING and groups:
            self._group(groups[-1], start)
        elif name in macros.HEADING or name in macros.ENDING:
            self._end_block(start, end)
            self._fragment = name == "item"
            self._label(start, end)
            self._nested(groups[-1:] if name in macros.HEADING else [], fragment=True)
        elif name in macros.BREAKING or name in macros.UNSEEN:
            self._add(start, end, MarkupRole.BREAK if name in macros.BREAKING else MarkupRole.POINT)
        elif name in macros.NOTES:
            self._add(start, end, MarkupRole.POINT, anchored=self._nested(groups, fragment=False))
        else:
            # The document's own macros may hold anything. Only a run of words is taken for prose.
            known = macros.CODE.fullmatch(name)
            prose = [g for g in groups if not known and _SENTENCE.search(g.latex_verbatim())]
            plain = name if name.endswith("TeX") else ""
            self._add(start, end, MarkupRole.FIXED, plain, self._nested(prose, fragment=True))

    def _arguments(
        self, nodes: Sequence[Any], at: int, count: int | None, bare: bool = False
    ) -> tuple[list[Any], int]:
        """The groups, and where the last argument ends. Only known ones may follow a space."""
        groups: list[Any] = []
        end = nodes[at].pos + 1 + len(nodes[at].macroname)
        while count is None or len(groups) < count:
            while option := (_SPACED_OPTION if count or bare else _OPTION).match(self._text, end):
                end = option.end()
            space = _SPACE.match(self._text, end) if count else None
            opens = space.end() if space else end
            while at < len(nodes) and nodes[at].pos + nodes[at].len <= opens:
                at += 1
            if bare or at == len(nodes) or nodes[at].pos != opens or not _is(nodes[at], "Group"):
                break
            groups.append(nodes[at])
            end = nodes[at].pos + nodes[at].len
        return groups, end

    def _environment(self, nodes: Sequence[Any], at: int) -> None:
        start, opens = nodes[at].pos, nodes[at].macroname == "BEGIN"
        named, end = self._arguments(nodes, at, 1)
        name = named[0].latex_verbatim()[1:-1] if named else ""
        groups: list[Any] = []
        if opens and macros.NO_PROSE.fullmatch(name):
            last = self._text.find(closer := f"\\END{{{name}}}", end)
            end = len(self._text) if last < 0 else last + len(closer)
        elif opens:
            count = macros.TABLES.get(name)
            groups, end = self._arguments(nodes, at, count and count + 1)
        elif name == "document":
            end = len(self._text)
        self._end_block(start, end, fragment=opens)
        self._fragment = name in macros.TABLES and opens
        self._label(start, end)
        self._nested(groups[1:] if name.endswith(("frame", "block")) else [], fragment=True)

    def _definition(self, nodes: Sequence[Any], at: int) -> None:
        end = nodes[at].pos
        for node in (nodes[later] for later in range(at, len(nodes))):
            end = node.pos + node.len
            if found := _is(node, "Chars") and _DEFINITION_END.search(self._text, node.pos, end):
                end = found.start()
                break
            if (
                _is(node, "Macro")
                and "\n" in node.macro_post_space
                and self._text[end : end + 1] != "{"
            ):
                break
        self._end_block(nodes[at].pos, end)

    def _label(self, start: int, end: int) -> None:
        if found := _LABEL.match(self._text, start, end):
            self.blocks.append(sliced(self._text, *found.span(1), [], True, self._syntax))

    def _nested(self, groups: Sequence[Any], fragment: bool) -> bool:
        """Reads each as a text of its own, and returns whether any has prose."""
        before = len(self.blocks)
        for group in groups:
            inner = _BlockReader(self._text, self._syntax)
            inner._start, inner._fragment = group.pos + 1, fragment
            inner._walk(group.nodelist)
            inner._end_block(group.pos + group.len - 1, 0)
            self.blocks += inner.blocks
        return len(self.blocks) > before

    def _add(
        self, start: int, end: int, role: MarkupRole, plain: str = "", anchored: bool = False
    ) -> None:
        self._spans.append(Span(start, end, role, plain, anchored))
        self._done = end

    def _end_block(self, end: int, following: int, fragment: bool = False) -> None:
        if self._start < end and _LETTER.search(self._text, self._start, end):
            open_ended = fragment or self._fragment
            block = sliced(self._text, self._start, end, self._spans, open_ended, self._syntax)
            self.blocks.append(block)
        self._spans, self._start, self._done = [], following, following
