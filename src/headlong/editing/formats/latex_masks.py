"""Masks what LaTeX reads in a way of its own, so that a parser finds only well-nested groups.

Each mask has the length of what it covers.
"""

import re

from headlong.editing.formats import latex_macros as macros
from headlong.editing.formats.base import MAX_NESTING, too_deep, with_line_feeds

_OWN_VERBATIM = re.compile(r"\\(?:lstnewenvironment|DefineVerbatimEnvironment)\{(\w+)\}")
_SHORTHAND = re.compile(
    r"\\(?:def|(?:re)?newcommand\*?)\s*\{?\\([A-Za-z]+)\}?\s*\{\\(begin|end)\{(\w+)"
)
_DECLARES_SHORT = r"\\(?:lstMakeShortInline(?:\[[^\]]*\])?|(?:Make|Define)ShortVerb)\{?\\?"
_SHORT_VERBATIM = re.compile(rf"{_DECLARES_SHORT}(\W)")
_LENGTH = r"-?[\d.]+(?:true)?(?:p[tc]|[cm]m|in|e[mx]|[bs]p|fil+)\b"
_NEVER = "(?!)"
_PAIRED = re.compile(r"%.*|\\.|\$\$?|[{}]|\n[ \t]*\n")
_CLOSERS = {"{": "}", "$": "$", "$$": "$$", "\\(": "\\)", "\\[": "\\]"}


def masked(text: str) -> str:
    plain = with_line_feeds(text)
    return _without_strays(text, _unparsed(plain).sub(_mask, plain))


def _unparsed(text: str) -> re.Pattern[str]:
    """One pattern for all, since each may hold what would start another."""
    verbatim = "|".join([macros.VERBATIM, *_OWN_VERBATIM.findall(text)])
    shorthands = [one for one in _SHORTHAND.findall(text) if macros.NO_PROSE.fullmatch(one[2])]
    opens, closes = (
        "|".join(name for name, own, _ in shorthands if own == bound) or _NEVER
        for bound in ("begin", "end")
    )
    short = "".join(map(re.escape, _SHORT_VERBATIM.findall(text)))
    return re.compile(
        rf"""%[^\n]* | {_DECLARES_SHORT}\W
        | (?P<block>\\begin\{{(?P<name>{verbatim})\}}(?:.*?\\end\{{(?P=name)\}}|.*)
            | \\(?:{opens})(?![A-Za-z{{}}]).{{1,20000}}?\\(?:{closes})(?![A-Za-z])
            | \\input[ \t]+[\w./-]+)
        | (?P<inline>\\(?:verb\*?|(?:lst|mint)inline(?:\[[^\]\n]*\])?(?:\{{\w+\}})?)
                (?P<sign>[^\w\s{{\[])[^\n]*?(?P=sign)
            | \\(?:url|path|nolinkurl|lstinline|mintinline\{{\w+\}})\{{[^{{}}\n]*\}}
            | (?P<short>{f"[{short}]" if short else _NEVER})[^\n]+?(?P=short))
        | (?P<length>\\[A-Za-z]{{2,}}[ \t]*=?[ \t]*{_LENGTH}(?:[ ](?:plus|minus)[ ]?{_LENGTH})*)
        | \\href\{{(?P<address>[^{{}}\n]*)\}}
        | \\(?P<bound>begin|end)(?![A-Za-z]) | \\.""",
        re.VERBOSE | re.DOTALL,
    )


def _mask(found: re.Match[str]) -> str:
    """Environments become macros, since definitions hold halves of them."""
    size = len(found[0])
    if found["block"] or found["length"]:
        return ("\\par" if found["block"] else "\\relax").ljust(size)
    if found["inline"]:
        return "$" + "x" * (size - 2) + "$"
    if found["address"]:
        return "\\href{".ljust(size - 1) + "}"
    return found[0].upper() if found["bound"] else found[0]


def _without_strays(original: str, text: str) -> str:
    """A formula ends within its group and its paragraph. A sign without a partner, as in a
    table's column >{$}l<{$}, would otherwise swallow the rest of the document."""
    unclosed: list[re.Match[str]] = []
    strays: list[re.Match[str]] = []
    at = 0
    while found := _PAIRED.search(text, at):
        sign, at = found[0], found.end()
        if sign == "$$" and unclosed and unclosed[-1][0] == "$":
            sign, at = "$", at - 1
        while unclosed and unclosed[-1][0] != "{" and (sign == "}" or sign.isspace()):
            strays.append(unclosed.pop())
        if unclosed and sign == _CLOSERS[unclosed[-1][0]]:
            unclosed.pop()
        elif sign in _CLOSERS and (sign == "{" or not unclosed or unclosed[-1][0] == "{"):
            unclosed.append(found)
            if len(unclosed) > MAX_NESTING:
                raise too_deep(original, found.start())
        elif sign in (*_CLOSERS, *_CLOSERS.values()):
            strays.append(found)
    letters = list(text)
    for stray in (*strays, *unclosed):
        letters[stray.start() : stray.end()] = "#" * len(stray[0])
    return "".join(letters)
