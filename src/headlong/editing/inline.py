"""What in a block's prose is not words: code, links, addresses, and the marks of Markdown."""

import html
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from markdown_it.rules_inline import StateInline

from headlong.editing.blocks import MARKDOWN
from headlong.editing.words import INVISIBLE_SIGN, LINE_END, Word

# Every repeat is bounded, so that the search stays linear whatever the text.
_NO_PROSE = re.compile(
    r"""
    <(code|kbd|samp|var|tt|script|style)\b.{0,2000}?</\1>
    | \b(?:[a-z][a-z0-9+]{1,15}://|www\.|mailto:)[^\s<>]{0,4000}[^\s<>.,;:!?'")\]*_~]
    | (?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,64}(?:\.[\w-]{1,64}){1,8}
    | `[^`]{1,200}`
    | \$\$.{1,4000}?\$\$ | \$(?!\d[\d,.]{0,20}[.,] )[^\s$](?:[^$\n]{0,200}[^\s$])?\$(?!\w)
    | \[\[[^\]\n]{1,200}\]\] | \[(?:[\^!@][^\]\n]{1,80}|[ xX]|[\d, -]{1,20})\]:?
    | (?<![^\s(])(?:~?/|\.{1,2}/?|--|[@\#])[A-Za-z][\w./-]{0,200}(?<![.])
    | (?<![\w./\\-])[A-Za-z0-9][A-Za-z0-9./-]{0,200}[_\\][\w./\\-]{0,200}[A-Za-z0-9]
    | (?<![\w.])[A-Za-z][\w.]{0,80}\(\)
    | (?<![\w./-])[\w./-]{1,80}\.(?:py|js|ts|md|txt|json|ya?ml|toml|html|css|sh|com|org|io)\b
    | (?<![^\s(]):[a-z_]{2,40}:
    | ==[^\s=][^=\n]{0,200}== | \+\+\w[\w+-]{0,40}\+\+ | %%.{1,2000}?%%
    | \[[^\[\]\n]{1,200}\]\[[^\[\]\n]{0,80}\]
    | (?<!\w)(?:\w{1,80}(?:::|[=~^])|\^)\w[\w:=~^-]{0,200}(?<![:-])
    """,
    re.VERBOSE | re.DOTALL,
)
# What a program fills in. These are found first, since Markdown reads emphasis into some.
PLACEHOLDER = re.compile(
    r"""
    %[A-Za-z_]\w{1,40}% | %\d{1,2}(?![\w$]|\.\d)
    # printf
    | (?<!\d)%(?:\d{1,2}\$|\(\w{1,40}\)|<\w{1,40}>)?[-+\#0']{0,3}(?:\d{1,3}|\*)?
      (?:\.(?:\d{1,3}|\*))?(?:hh?|ll?|[zjtLq])?(?:[A-Za-z](?![A-Za-z]{2})|@)
    # Templates, and ICU's messages with their nested braces
    | \{\{\{?.{0,200}?\}?\}\} | \{%.{0,200}?%\} | <%.{0,200}?%> | <\?.{0,200}?\?>
    | [$%\#@]?\{(?:[^{}]|\{(?:[^{}]|\{[^{}]{0,80}\}){0,200}\}){0,400}\}
    # A variable, unless a second dollar makes it a formula
    | \$\w{0,20}\([\w.:-]{1,80}\)
    | (?<![\w$])\$[A-Za-z_]\w{0,40}(?![\w$])(?![^$\n]{0,200}\S\$(?!\w))
    | \*\|[\w:]{1,80}\|\* | __[A-Z][A-Z0-9_]{0,40}__ | \[[A-Z][A-Z0-9_ ]{1,40}\](?![(\[])
    | (?<![^\s(]):[a-z_]\w{1,40}(?![\w:]) | </?\d{1,2}/?> | <<\w[\w ]{0,40}>>
    | \(\(\w{1,40}\)\) | (\#\#|@@)\w{1,40}\1 | (?<![\w\]])\[[a-z_]{2,40}\](?![(\[:])
    | (?<![^\s(])%[A-Za-z_]\w{2,40} | __[a-z]{0,20}(?:name|_\w{1,20})__
    """,
    re.VERBOSE,
)
# Where Markdown is not there to read them.
_TAG = re.compile(r"</?[A-Za-z][^<>\n]{0,200}>|&\#?\w{1,20};|\\[A-Za-z]{1,40}\*?")
# Formulas and paths, whose backslashes Markdown takes for escapes.
_BACKSLASHED = re.compile(
    r"\\\(.{1,400}?\\\)|\\\[.{1,400}?\\\]|\b[A-Za-z]:\\[\w.\\-]{0,200}\w", re.DOTALL
)
# Within a word, it is part of the word.
_INVISIBLE_MARK = re.compile(
    rf"(?<!\w)(?<!{INVISIBLE_SIGN}){INVISIBLE_SIGN}+|(?<!{INVISIBLE_SIGN}){INVISIBLE_SIGN}++(?!\w)"
)
_BLOB = re.compile(r"[!-~]{60,}")
_LIKE_ITS_START = dict.fromkeys("`!<&\\${", "(x)") | {"[": "[x](y)"}
_MARKUP_SIGNS = "*_`[]<>|\\~#"


class Span(NamedTuple):
    start: int
    end: int
    # How it reads without its markup. A mark, which a reader does not see at all, has None.
    plain: str | None


def special_spans(content: str, environment: dict[str, Any] | None) -> list[Span]:
    """The spans that are not prose, sorted and without overlaps."""
    spans = [] if environment is None else list(_markdown_spans(content, environment))
    spans += [Span(*found.span(), found[0]) for found in _BACKSLASHED.finditer(content)]
    spans += [Span(*found.span(), None) for found in _INVISIBLE_MARK.finditer(content)]
    for pattern in (PLACEHOLDER, _NO_PROSE, *[_TAG] * (environment is None), _BLOB):
        rest = list(content)
        for start, end, plain in spans:
            if plain is not None:
                rest[start:end] = "\0" * (end - start)
        spans += [
            Span(*found.span(), content[slice(*found.span())].strip("`"))
            for found in pattern.finditer("".join(rest))
        ]
    apart: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if not apart or span.start >= apart[-1].end:
            apart.append(span)
        elif span.end > apart[-1].end:
            apart[-1] = apart[-1]._replace(end=span.end)
    return apart


def _markdown_spans(content: str, environment: dict[str, Any]) -> Iterator[Span]:
    """The parser keeps no places for what it finds, so it is stepped through the text."""
    state = StateInline(content, MARKDOWN, environment, [])
    while (start := state.pos) < len(content):
        if (char := content[start]) in "*_~":
            run = state.scanDelims(start, char != "_")
            state.pos += run.length
            if (run.can_open or run.can_close) and (char != "~" or run.length > 1):
                yield Span(start, state.pos, None)
            continue
        MARKDOWN.inline.skipToken(state)
        # Brackets nested beyond the parser's limit make it leap past the end.
        if state.pos > len(content):
            state.pos = start + 1
        text = content[start : state.pos]
        if char == "\\" and text[1:2] == "\n":
            yield Span(start, start + 1, None)
        elif len(text) > 1 and char in "`[!<&\\" and text.strip("`"):
            yield Span(start, state.pos, _plain(text, environment))


def _plain(markup: str, environment: dict[str, Any]) -> str | None:
    tokens = MARKDOWN.parseInline(markup, environment)[0].children or []
    if [token.type for token in tokens] == ["html_inline"]:
        return None
    read = (
        token.content if token.type in ("text", "code_inline") else " " * ("break" in token.type)
        for token in tokens
    )
    return html.unescape("".join(read))


def same_markup(old: Sequence[Word], new: Sequence[Word]) -> bool:
    """Whether the new words bring no markup of their own, and leave the old meaning the same."""
    return not _markup_counts(new) - _markup_counts(old) and _structure(old) == _structure(new)


def _markup_counts(words: Sequence[Word]) -> Counter[str]:
    return Counter(char for word in words for char in word.marked if char in _MARKUP_SIGNS)


def _structure(words: Sequence[Word]) -> list[str]:
    text = "".join(
        ("\n" if LINE_END.search(word.gap) else " " * bool(word.gap))
        + word.opening
        + (_LIKE_ITS_START.get(word.text[0], "x") if word.fixed else word.text)
        + word.closing
        for word in words
    )
    tokens = [
        inner for block in MARKDOWN.parse(text.strip()) for inner in block.children or [block]
    ]
    return sorted(token.type for token in tokens if token.type not in ("text", "softbreak"))
