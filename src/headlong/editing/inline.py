"""What in any format's prose is not words: addresses, file names, placeholders and the like."""

import re
from collections import Counter
from collections.abc import Sequence

from headlong.editing.blocks import Span, Syntax, apart
from headlong.editing.words import INVISIBLE_SIGN, MarkupRole, Word

# Every repeat is bounded, so that the search stays linear whatever the text.
_NO_PROSE = re.compile(
    r"""
    <(code|kbd|samp|var|tt|script|style)\b.{0,2000}?</\1>
    | \b(?:[a-z][a-z0-9+]{1,15}://|www\.|mailto:)[^\s<>]{0,4000}[^\s<>.,;:!?'")\]*_~]
    | (?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,64}(?:\.[\w-]{1,64}){1,8}
    | `[^`]{1,200}`
    # Emoji that a joiner makes one
    | [^\w\s]{1,3}(?:\u200d[^\w\s.,;:!?]{1,3}){1,8}
    | \$\$.{1,4000}?\$\$ | \$(?!\d[\d,.]{0,20}[.,] )[^\s$](?:[^$\n]{0,200}[^\s$])?\$(?!\w)
    | \[\[[^\]\n]{1,200}\]\] | \[(?:[\^!@][^\]\n]{1,80}|[ xX]|[\d, -]{1,20})\]:?
    | (?<![^\s(])(?:~?/|\.{1,2}/?|--|[@\#])[A-Za-z][\w./-]{0,200}(?<![.])
    | (?<![\w./\\-])[A-Za-z0-9][A-Za-z0-9./-]{0,200}[_\\][\w./\\-]{0,200}[A-Za-z0-9]
    | (?<![\w.])[A-Za-z][\w.]{0,80}\(\)
    | (?<![\w./-])[\w./-]{1,80}\.(?:py|js|ts|md|txt|json|ya?ml|toml|html|css|sh|com|org|io)\b
    | (?<![^\s(]):[a-z_]{2,40}:
    | ==[^\s=][^=\n]{0,200}== | \+\+\w[\w+-]{0,40}\+\+ | %%.{1,2000}?%%
    | \[[^\[\]\n]{1,200}\]\[[^\[\]\n]{0,80}\]
    | (?<!\w)(?:(?:\d{1,20}[.,]){0,4}\w{1,80}(?:::|[=~^])|\^)\w[\w:=~^-]{0,200}(?<![:-])
    """,
    re.VERBOSE | re.DOTALL,
)
# What a program fills in. These are found first, since Markdown reads emphasis into some.
PLACEHOLDER = re.compile(
    r"""
    %[A-Za-z_]\w{1,40}% | %\d{1,2}(?![\w$]|\.\d)
    # printf. With a name, it may touch any word or number.
    | %\(\w{1,40}\)[-+\#0]{0,3}\d{0,3}(?:\.\d{1,3})?[A-Za-z]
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
# Within a word, it is part of the word.
_INVISIBLE_MARK = re.compile(
    # The first is a terminal's colour.
    r"\x1b\[[0-9;]{0,20}[A-Za-z]|"
    rf"(?<!\w)(?<!{INVISIBLE_SIGN}){INVISIBLE_SIGN}+|(?<!{INVISIBLE_SIGN}){INVISIBLE_SIGN}++(?!\w)"
)
_BLOB = re.compile(r"[!-~]{60,}")
_MARKUP_SIGNS = re.compile(r"[*_`[\]<>|\\~#]")
_BETWEEN_MARKS = re.compile("[^\1]+")
# Nearly all that the patterns find has one of these, and most sentences have none.
_SUSPECT = re.compile(r"[^\w\s,.;!?'\"()\u2018-\u201f-]|_|\.\w|--|\(\(|\(\)|\S{60}")


def special_spans(content: str, own: Sequence[Span], ignored: re.Pattern[str] | None) -> list[Span]:
    """The format's own spans and those that any text may have, sorted and without overlaps."""
    if not (_SUSPECT.search(content) or ignored):
        return list(own)
    invisible = (found.span() for found in _INVISIBLE_MARK.finditer(content))
    spans = [
        *own,
        *(
            Span(*place, MarkupRole.POINT, tentative=content[place[0]] != "\x1b")
            for place in invisible
        ),
    ]
    for pattern in (PLACEHOLDER, _NO_PROSE, _BLOB, *filter(None, [ignored])):
        rest = list(content)
        for start, end, role, _, _, tentative in spans:
            if not tentative:
                rest[start:end] = ("\0" if role is MarkupRole.FIXED else "\1") * (end - start)
        masked = "".join(rest)
        spaced = masked.replace("\1", " ")
        spans += [
            Span(*found.span(), MarkupRole.FIXED, content[slice(*found.span())].strip("`"))
            for stretch in _BETWEEN_MARKS.finditer(masked)
            for found in pattern.finditer(spaced, *stretch.span())
        ]
    return apart(spans)


def same_markup(old: Sequence[Word], new: Sequence[Word], syntax: Syntax) -> bool:
    """Whether the new words bring no markup of their own, and leave the old meaning the same."""
    return not _markup_counts(new) - _markup_counts(old) and syntax.same_structure(old, new)


def _markup_counts(words: Sequence[Word]) -> Counter[str]:
    return Counter(_MARKUP_SIGNS.findall("".join(word.text for word in words if not word.fixed)))
