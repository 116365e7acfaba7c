"""AsciiDoc, as Asciidoctor reads it. Python has no parser for it that keeps places."""

import re
from collections.abc import Iterator, Sequence

from headlong.editing.blocks import Excerpt, ProseBlock, Span, Syntax, apart
from headlong.editing.formats.base import Format, Splice, spliced
from headlong.editing.formats.html import entities
from headlong.editing.words import MarkupRole, line_starts, split_lines

_SYNTAX = Syntax(needs_spaces=True)
_VERBATIM = re.compile(r"-{4,}|\.{4,}|\+{4,}|/{4,}|[,:]={3,}|(?P<fence>```)[^`]*")
_COMPOUND = re.compile(r"={4,}|\*{4,}|_{4,}|--")
_TABLE = re.compile(r"\|={3,}")
_ATTRIBUTES = re.compile(r"\[(?![^\]]*\][^\]]*\w)[\w.#%,\"'{\[].*\]|\[\]")
_VERBATIM_STYLE = re.compile(
    r"\[(?:source|listing|literal|pass|stem|latexmath|asciimath|comment|plantuml|ditaa|graphviz"
    r"|mermaid|synopsis|verse|,)(?![\w-])|\[.*format=\"?[cdt]sv"
)
_ENTRY = re.compile(r":!?\w[\w-]*!?:(?:\s.*)?")
# Comments, block macros, rules, and the plus that continues an item.
_NO_PROSE = re.compile(r"//(?!/).*|\w[\w-]*::\S.*\[.*\]|\w+::\[.*\]|\+|'{3,}|<{3,}|(?:[-*_] ?){3}")
_HEADING = re.compile(r"(?:={1,6}|#{1,6})[ \t]+|\.(?=[^\s.])")
_UNDERLINE = re.compile(r"([-=~^+])\1+")
_ITEM = re.compile(
    r"\s*(?:(?:-|\*{1,5}|\.{1,5}|\d+\.|[a-zA-Z]\.|[ivxIVX]+\)|<(?:\d+|\.)>)[ \t]+(?:\[[ x*]\] )?)"
)
_TERM = re.compile(r"\s*(\S(?:.*?\S)?)(?::{2,4}|;;)(?:[ \t]+|$)")
_LEAD = re.compile(r"\s*(?:(?:NOTE|TIP|IMPORTANT|WARNING|CAUTION): +|> )?")
_CELL = re.compile(
    r"(?:(?<![^\s])(?:[\d.]+[*+])?(?:[<^>]?(?:\.[<^>])?)(?P<style>[adehlms])?)?(?<!\\)\|"
)
_INLINE = re.compile(
    r"""(?P<fixed>
        \\[*_`\#+{\[<] | \+\+\+.{1,2000}?\+\+\+ | \+\+.{1,2000}?\+\+ | \$\$.{1,2000}?\$\$
        | (?<![\w+])\+\S(?:.{0,400}?\S)??\+(?!\w) | ``.{1,2000}?(?:``|'')
        | (?<![\w"'])`\S(?:[^`]{0,2000}?\S)??`(?!\w) | \{[\w:-]{1,80}\}(?![^\s\[]*\[)
        | \(\([^()]{1,200}\)\)(?!\)) | \^[^\s^]{1,80}\^ | ~[^\s~]{1,80}~ | \((?:C|R|TM)\)
    )
    | (?P<point>\[\[\[?[^\[\]]{1,200}\]?\]\] | \(\(\(.{1,200}?\)\)\)
        | (?:anchor|indexterm):[^\s\[]{0,200}\[[^\]]{0,400}\])
    | (?P<note>footnote:[\w-]{0,80}\[)(?P<said>(?:[^\[\]]|\[[^\[\]]{0,400}\]){0,4000})\]
    | (?P<link>(?:(?:link|xref|mailto):|https?://|\{[\w-]{1,80}\})[^\s\[]{0,2000}\[)
        (?P<text>(?:[^\]\[=^"]){1,2000})(?:\^?\]|,\s*\w+=[^\]]{0,200}\])
    | (?P<reference><<[^\s,<>]{1,200},\s*)(?P<label>[^<>]{1,400})>>
    | (?P<macro><<[^<>]{1,400}>>
        | (?<![\w-])(?:[a-z][\w-]{1,30}:|\{[\w-]{1,80}\})[^\s\[]{0,2000}\[[^\]]{0,2000}\])
    | (?P<quote>["']`|`["'])
    | (?P<break>[ ]\+$)
    | (?:\[[.\#]?[\w.\# -]{1,80}\])?
      (?:(?P<double>\*\*|__|\#\#)(?P<doubled>.{1,2000}?)(?P=double)
      | (?<![\w;:}])(?P<sign>[*_\#])(?P<signed>\S(?:.{0,2000}?\S)??)(?P=sign)(?!\w))""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
# In the older syntax, which an underlined title turns on, a backtick inside quotes starts code.
_OLDER_INLINE = re.compile(
    _INLINE.pattern.replace("""(?<![\\w"'])`""", r"(?<!\w)`").replace(
        "(?P<quote>", "(?!)(?P<quote>"
    ),
    _INLINE.flags,
)
_OLDER_SYNTAX = re.compile(r"\A\s*\S.*\r?\n={3,}\s|^:compat-mode:", re.MULTILINE)
_REFERENCE = re.compile(r"(?:<<|xref:)#?([^<>,\[\n]{1,200})[>,\[]")
_QUOTES = {'"`': "\u201c", '`"': "\u201d", "'`": "\u2018", "`'": "\u2019"}


class AsciiDoc(Format):
    def read(self, text: str) -> Iterator[ProseBlock]:
        inline = _OLDER_INLINE if _OLDER_SYNTAX.search(text) else _INLINE
        for lines, fragment in _LineReader(text).paragraphs():
            yield from _blocks(Excerpt.of_lines(text, lines), fragment, inline)

    def companions(self, splices: Sequence[Splice]) -> Iterator[Splice]:
        lines, starts = [*split_lines(self.text), ""], self.line_starts
        referenced = set(_REFERENCE.findall(self.text))
        for line, own in self.by_line(splices).items():
            title, rule = lines[line].rstrip(), lines[line + 1].rstrip()
            if underlined := _underlines(rule, title):
                new = spliced(self.text, own, starts[line], starts[line + 1]).rstrip()
                yield Splice(starts[line + 1], starts[line + 1] + len(rule), rule[0] * len(new))
            # A reference may name a section by its title, or by the id that is made of that.
            if (underlined or title.startswith("==")) and not lines[line - 1].startswith("["):
                title = title.strip("= ")
                name = "_" + re.sub(r"[ .-]+", "_", re.sub(r"[^\w .-]", "", title.lower())).strip(
                    "_"
                )
                if referenced & {title, name}:
                    anchor = f"[[{name},{title}]]" if title in referenced else f"[[{name}]]"
                    yield Splice(starts[line], starts[line], anchor + self.line_end)


def _underlines(rule: str, title: str) -> bool:
    fits = abs(len(rule) - len(title)) <= 1 and bool(_UNDERLINE.fullmatch(rule))
    return fits and not title.startswith(".") and any(map(str.isalnum, title))


class _LineReader:
    def __init__(self, text: str) -> None:
        self._lines = [line.rstrip() for line in split_lines(text)]
        self._starts = line_starts(text)
        self._found: list[tuple[list[tuple[int, int]], bool]] = []
        self._open = self._in_table = self._in_list = self._literal_cell = False

    def paragraphs(self) -> list[tuple[list[tuple[int, int]], bool]]:
        """Where the prose of each line starts and ends, and whether the whole is a fragment."""
        lines, at, verbatim = self._lines, self._after_front_matter(), False
        while at < len(lines):
            line, last = lines[at], at
            if not line:
                self._open = False
            elif _ATTRIBUTES.fullmatch(line):
                self._open, verbatim = False, verbatim or bool(_VERBATIM_STYLE.match(line))
            elif not self._open and line[0] == "." and _HEADING.match(line) and line[1:2] != "/":
                self._alone(at, 1)
            else:
                last, verbatim = self._read(at, verbatim), False
            at = last + 1
        return self._found

    def _read(self, at: int, verbatim: bool) -> int:
        """Returns the last line that it took."""
        line = self._lines[at]
        delimits = _COMPOUND.fullmatch(line) or _TABLE.fullmatch(line)
        if (found := _VERBATIM.fullmatch(line)) or (delimits and verbatim):
            return self._skip(at, found["fence"] or line if found else line)
        if verbatim:
            return self._skip(at, "")
        if delimits or _NO_PROSE.fullmatch(line):
            self._in_table ^= line[0] == "|"
            self._open = self._literal_cell = False
        elif self._in_table and "|" in line:
            self._cells(at)
        elif not self._open and _ENTRY.fullmatch(line):
            while self._lines[at].endswith(" \\") and at + 1 < len(self._lines):
                at += 1
        elif not self._open and (heading := _HEADING.match(line)):
            self._alone(at, heading.end())
            return self._after_authors(at) if line.startswith("= ") else at
        elif not self._open and _underlines("".join(self._lines[at + 1 : at + 2]), line):
            self._alone(at, 0)
            return at + 1
        elif not self._literal_cell:
            return self._paragraph(at)
        return at

    def _paragraph(self, at: int) -> int:
        line, may_start = self._lines[at], self._in_list or not self._open
        if may_start and (item := _ITEM.match(line)):
            self._open, self._in_list = False, True
            self._add(at, item.end(), len(line), True)
        elif may_start and (term := _TERM.match(line)):
            self._alone(at, *term.span(1))
            self._in_list = True
            self._add(at, term.end(), len(line), True)
        elif not self._open and line[0] in " \t" and not self._follows_term(at):
            return self._skip(at, "")
        else:
            self._in_list &= self._open or self._follows_term(at) or self._lines[at - 1] == "+"
            lead = _LEAD.match(line)
            self._add(at, lead.end() if lead else 0, len(line), self._in_table)
        return at

    def _follows_term(self, at: int) -> bool:
        before = next(filter(None, reversed(self._lines[max(0, at - 2) : at])), "")
        return before.endswith(("::", ";;"))

    def _cells(self, at: int) -> None:
        line, start = self._lines[at], 0
        for border in (*_CELL.finditer(line), None):
            cell = line[start : border.start() if border else None]
            if not self._literal_cell:
                indent = len(cell) - len(cell.lstrip())
                self._add(at, start + indent, start + len(cell.rstrip()), True)
            if border:
                self._open, self._literal_cell = False, border["style"] in ("l", "m")
                start = border.end()

    def _add(self, at: int, start: int, end: int, fragment: bool) -> None:
        if start < end:
            if not self._open:
                self._found.append(([], fragment))
            self._found[-1][0].append((self._starts[at] + start, self._starts[at] + end))
            self._open = True

    def _alone(self, at: int, start: int, end: int | None = None) -> None:
        self._open = False
        self._add(at, start, end or len(self._lines[at].rstrip("= ")), True)
        self._open = self._in_list = False

    def _skip(self, at: int, closer: str) -> int:
        self._open = False
        closers = (closer,) if closer else ("", "+")
        rest = range(at + 1, len(self._lines))
        return next((one for one in rest if self._lines[one] in closers), len(self._lines))

    def _after_authors(self, at: int) -> int:
        while at + 1 < len(self._lines) and self._lines[at + 1][:1].isalnum():
            at += 1
        return at

    def _after_front_matter(self) -> int:
        has_some = self._lines[:1] == ["---"] and "---" in self._lines[1:]
        return self._lines.index("---", 1) + 1 if has_some else 0


def _blocks(excerpt: Excerpt, fragment: bool, inline: re.Pattern[str]) -> Iterator[ProseBlock]:
    spans = apart(_spans(excerpt.text, 0, len(excerpt.text), inline))
    yield ProseBlock(excerpt, spans, fragment, _SYNTAX)
    for span in spans:
        if span.anchored:
            start = excerpt.text.index("[", span.start) + 1
            note = Excerpt.of(excerpt.text, start, span.end - 1)
            yield from (block.within(excerpt) for block in _blocks(note, False, inline))


def _spans(text: str, start: int, end: int, inline: re.Pattern[str]) -> Iterator[Span]:
    for found in inline.finditer(text, start, end):
        yield from entities(text, start, found.start())
        first, start = found.span()
        inner = next((name for name in ("text", "label", "doubled", "signed") if found[name]), None)
        if inner:
            yield Span(first, found.start(inner), MarkupRole.OPENING)
            yield from _spans(text, *found.span(inner), inline)
            yield Span(found.end(inner), start, MarkupRole.CLOSING)
        elif found["quote"]:
            yield Span(first, start, MarkupRole.FIXED, _QUOTES[found[0]])
        elif found["note"] or found["point"]:
            yield Span(first, start, MarkupRole.POINT, anchored=bool(found["said"]))
        elif found["break"]:
            yield Span(first, start, MarkupRole.BREAK)
        else:
            yield Span(
                first, start, MarkupRole.FIXED, found[0].strip("`+") if found["fixed"] else ""
            )
    yield from entities(text, start, end)
