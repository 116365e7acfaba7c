"""The comments and docstrings of a source file."""

import ast
import io
import re
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import PurePath
from typing import Any, NamedTuple

from pygments.lexers import get_lexer_for_filename
from pygments.token import Comment, String
from pygments.util import ClassNotFound

from headlong.core.errors import HeadlongError, first_line
from headlong.editing.blocks import Excerpt, ProseBlock, Span, Syntax, apart
from headlong.editing.formats.base import Format, with_line_feeds
from headlong.editing.formats.plain import plain_blocks
from headlong.editing.words import MarkupRole, Word, as_written, line_starts, split_lines

_OPENER = re.compile(
    r"""[rRuU]?(?:\"{3}|'{3}|["'])|/[*/][*/!]*<?|<!--|\(\*+|\{-\|?"""
    r"""|\#[=|:'!]|--\[\[|-- ?[|^]|[#;%!-]+"""
)
_CLOSER = re.compile(r"""(?:\*+/|-->|\*+\)|-\}|[=|]\#|\]\])$""")
_MARGIN = re.compile(r"\s*(?:\*(?![*/\w])|///?!?)")
_FOR_PROGRAMS = re.compile(
    r"\s*(?:-\*-|noqa|pragma|NOLINT|nolint|nosec|SPDX|(?:end)?region\b|@ts-|eslint|prettier|istanbul"
    r"|jshint|jslint|(?:globals?|exported) \w+(?::\w+)?(?:,|$)|cgo "
    r"|clang-format|shellcheck|\+build|export \w+$|sourceMappingURL|<reference|%%|[a-z][\w.-]*:\S"
    r"|(?:type|pylint|mypy|pyright|ruff|flake8|fmt|isort|yapf|vim?|coding|rubocop|cython|distutils"
    r"|webpack\w+|frozen_string_literal|encoding|syntax|yaml-language-server|renovate)\s*[:=])"
)
_LEGAL = re.compile(
    r"copyright\b.{0,20}\d{4}|licensed (?:under|to)|\(c\) \d{4}|^/// script", re.I | re.M
)
# Code that was commented out.
_CODE = re.compile(
    r"\s*(?:.*(?:[{}]|\);)$|[\w.\[\]\"'*, ]{1,80}[-+*|]?= ?\S|[\w.]+\(.*\)[,;:]?$"
    r"|(?:\S+ ){0,3}\S+;$"
    r"|(?:def|class) \w+.*:$|(?:if|for|while|elif|with|except)\b.*[=(\[.].*:$|(?:else|try):$"
    r"|import [\w.]+(?: as \w+)?$|from [\w.]+ import |return(?: \S+)?$|\#\s*include|\.\. [\w:-]+::"
    r"|\w+ : \S.*|(?:Args|Arguments|Parameters|Returns?|Yields|Raises|Attributes|Examples?|Notes?"
    r"|See Also|References):?$|:(?:r|var)?type\b)"
)
# What a documentation tool reads at the start of a line, before the prose.
_FIELD = re.compile(
    r"\s*(?::\w+(?: [^:]{1,80})?:(?=\s)|(?:TODO|FIXME|XXX|NOTE)(?:\([^)]*\))?:?"
    r"|\*{0,2}[a-z_]\w*(?: \(.*?\))?:(?=\s)"
    r"|[@\\](?:t?param(?:\[\w+\])?|arg|throws|exception|property)(?: +\{.*?\})? +\S+"
    r"|[@\\]\w+(?: +\{.*?\})?)"
)
_GO_OUTPUT = re.compile(r"(?<=//)\s*(?:Unordered output|Output):")
_IMPORTS_C = re.compile(r'\s*(?:\*/\s*)?import "C"')
# A quote does so at the end of a docstring.
_MAY_END = re.compile(r"""\*/|-->|["']$|\"{3}|'{3}""")
_SUFFIXES = {"python": "py", "perl": "pl", "ruby": "rb", "node": "js"}
_IN_PROSE = re.compile(
    r"(?::[\w:]+:)?(`+)([^`]{1,400})\1_{0,2}|\\.|\b(?:[a-z]+[A-Z]|_)\w*|\*+\w+\**"
)


class _Remark(NamedTuple):
    start: int
    end: int
    is_docstring: bool


class Comments(Format):
    has_structure = False

    def read(self, text: str) -> Iterator[ProseBlock]:
        group: list[tuple[int, int]] = []
        last = None
        for remark in self._remarks(text):
            # Comments on lines of their own, one below the other, are one text.
            between = text[last.end : remark.start] if last else "x"
            joins = not between.strip() and len(split_lines(f"{between}.")) <= 2
            if group and (not joins or remark.is_docstring or (last and last.is_docstring)):
                yield from _blocks(text, group)
                group = []
            group += _lines(text, remark)
            last = remark
        yield from _blocks(text, group)

    def outline(self, text: str) -> object:
        """All that stands between the comments."""
        remarks = self._remarks(text)
        starts, ends = [one.start for one in remarks], [one.end for one in remarks]
        between = zip([0, *ends], [*starts, len(text)], strict=True)
        return [code for start, end in between if (code := text[start:end].strip())]

    def _remarks(self, text: str) -> list[_Remark]:
        if self._lexer.name == "Python":
            return _of_python(text)
        plain = with_line_feeds(text)
        remarks: list[_Remark] = []
        start = 0
        for _, kind, value in self._lexer.get_tokens_unprocessed(plain + "\n"):
            for_compiler = kind in (Comment.Preproc, Comment.PreprocFile, Comment.Hashbang)
            if (kind in Comment and not for_compiler) or kind in String.Doc:
                # Some lexers give one comment in several tokens.
                touches = remarks and remarks[-1].end == start
                goes_on = touches and not (plain[start - 1] == "\n" and _OPENER.match(value))
                first = remarks.pop().start if goes_on else start
                remarks.append(_Remark(first, min(start + len(value), len(text)), False))
            start += len(value)
        # `#if 0` makes a comment of code.
        return [one for one in remarks if _OPENER.match(text[one.start : one.end].lstrip())]

    @cached_property
    def _lexer(self) -> Any:
        name = PurePath(self.document.path).name
        if found := re.match(r"#!.*?\b(python|(?:ba|z)?sh|perl|ruby|node)", self.text):
            name = f"script.{_SUFFIXES.get(found[1], 'sh')}"
        try:
            return get_lexer_for_filename(name, self.text[:4096])
        except ClassNotFound:
            raise HeadlongError("Its format is not one that Headlong knows.") from None


def _of_python(text: str) -> list[_Remark]:
    """Pygments takes any string at the start of a line for a docstring, also a program's data."""
    source = "".join(line.rstrip("\r\n") + "\n" for line in split_lines(text))
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
        tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    except (SyntaxError, ValueError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise HeadlongError(f"It is not valid Python: {first_line(error)}.") from None
    owners = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    docstrings = {
        (node.body[0].lineno, node.body[0].end_lineno)
        for node in ast.walk(tree)
        if isinstance(node, owners) and ast.get_docstring(node, clean=False)
    }
    starts = line_starts(text)
    return [
        _Remark(starts[row - 1] + column, starts[end_row - 1] + end, kind == tokenize.STRING)
        for kind, _, (row, column), (end_row, end), line in tokens
        if (kind == tokenize.COMMENT and not (row == 1 and line.startswith("#!")))
        or (kind == tokenize.STRING and (row, end_row) in docstrings and not line[:column].strip())
    ]


def _lines(text: str, remark: _Remark) -> Iterator[tuple[int, int]]:
    """Without the signs that make it a comment."""
    source = text[remark.start : remark.end]
    start, end = remark.end - len(source.lstrip()), remark.start + len(source.rstrip())
    opener = _OPENER.match(text, start, end)
    assert opener is not None
    start = opener.end()
    if remark.is_docstring or opener[0][-1] in "\"'":
        end -= len(opener[0].lstrip("rRuU")) * text.endswith(opener[0][-1], start, end)
    elif closer := _CLOSER.search(text, max(start, end - 80), end):
        end = closer.start()
    for number, line in enumerate(split_lines(text[start:end]) or [""]):
        margin = _MARGIN.match(line) if number and not remark.is_docstring else None
        first = start + (margin.end() if margin else 0)
        yield first, max(first, start + len(line.rstrip()))
        start += len(line)


def _blocks(text: str, lines: list[tuple[int, int]]) -> Iterator[ProseBlock]:
    # Go compiles the comment above an import of C, and tests what follows "Output:".
    lines = list(takewhile(lambda line: not _GO_OUTPUT.match(text, *line), lines))
    if not lines or _LEGAL.search("\n".join(text[start:end].strip() for start, end in lines)):
        return
    if _IMPORTS_C.match(text, lines[-1][1]):
        return
    excerpt = Excerpt.of_lines(text, lines)
    own = split_lines(excerpt.text)
    margin = min((len(one) - len(one.lstrip()) for one in own[1:] if one.strip()), default=0)
    masked, starts = [], line_starts(excerpt.text)
    for number, line in enumerate(own):
        cut = min(margin, len(line) - len(line.lstrip(" \t")))
        starts[number] += cut
        masked.append(_masked(line[cut:]))
    for block in plain_blocks(excerpt.text, masked, starts):
        found = [
            Span(*code.span(), MarkupRole.FIXED, code[2] or code[0])
            for code in _IN_PROSE.finditer(block.excerpt.text)
        ]
        spans = apart([*found, *block.spans])
        yield ProseBlock(block.excerpt, spans, True, _SYNTAX).within(excerpt)


def _ends_no_comment(old: Sequence[Word], new: Sequence[Word]) -> bool:
    was, now = (len(_MAY_END.findall(as_written(words))) for words in (old, new))
    return now <= was


_SYNTAX = Syntax(same_structure=_ends_no_comment)


def _masked(line: str) -> str:
    """Of the same length. A field's name becomes a bullet, which starts a block."""
    bare = line.rstrip()
    if bare.lstrip().startswith((">>>", "```")):
        return line
    # A directive may follow a remark on its line, behind a comment's sign of its own.
    if any(map(_FOR_PROGRAMS.match, re.split(r"\s(?:#|//)", bare))) or _CODE.match(bare):
        return " " * len(line)
    found = _FIELD.match(line)
    return "- ".ljust(found.end()) + line[found.end() :] if found else line
