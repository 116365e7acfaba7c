"""Turns each directive into a note or a comment, line for line, before docutils reads a text.

docutils lacks those of Sphinx, and would run its own, which read files and define roles.
"""

import re
from collections.abc import Iterator

_DIRECTIVE = re.compile(r"(\s*(?:(?:[-*+]|\d+\.|#\.) +)*)\.\. +([\w+.:-]+?) ?::(?: +(.*)|$)")
_OPTION = re.compile(r"\s*:[\w -]+:(?:\s|$)")
# Their content is code or data.
_NO_PROSE = re.compile(
    r".*(?:code|include|graph|diagram|plot|exec|output|syntax|grammar|author).*|test\w*|doctest"
    r"|parsed-literal|raw|math|toctree|index|image|meta|role|csv-table|productionlist|autosummary"
    r"|ipython|jupyter.*|mermaid|uml|tikz|highlight|prompt|console|bibliography|contents|.*diag"
)
# Their text may start on the directive's own line.
_STARTS_WITH_PROSE = re.compile(
    r"note|warning|tip|hint|important|caution|danger|attention|error|seealso|todo|admonition|topic"
    r"|sidebar|rubric|epigraph|highlights|pull-quote|impl-detail|centered|(?:list-)?table|dropdown"
    r"|card|grid-item-card|tab-item"
)
_AFTER_VERSION = re.compile(r"version-?\w+|deprecated(-removed)?")


def as_notes(lines: list[str]) -> list[str]:
    result, indent, arguments = [], None, False
    for line in _without_terms(lines):
        depth = _depth(line)
        if indent is not None and (not line.strip() or depth <= indent):
            indent = None
        if indent is not None and (arguments or _OPTION.match(line)):
            # An option's value may go on in the next line.
            arguments = True
            result.append("")
        elif found := _DIRECTIVE.match(line):
            lead, name, rest = found[1], found[2].lower(), found[3] or ""
            if _NO_PROSE.fullmatch(name):
                result.append(f"{lead}.. comment")
                continue
            if version := _AFTER_VERSION.fullmatch(name):
                rest = "".join(rest.split(None, 2 if version[1] else 1)[2 if version[1] else 1 :])
            indent = len(lead.expandtabs())
            arguments = bool(rest) and not (version or _STARTS_WITH_PROSE.fullmatch(name))
            result.append(f"{lead}.. note:: {'' if arguments else rest}".rstrip())
        else:
            result.append(line)
    return result


def _without_terms(lines: list[str]) -> Iterator[str]:
    """A glossary's terms are also the names by which :term: finds them."""
    glossary = terms = None
    for line in lines:
        if glossary is not None and line.strip():
            terms = terms or _depth(line)
            glossary = glossary if _depth(line) > glossary else None
        is_term = glossary is not None and line.strip() and _depth(line) == terms
        yield " " * _depth(line) + "``-``" if is_term and not _OPTION.match(line) else line
        if (found := _DIRECTIVE.match(line)) and found[2] == "glossary":
            glossary, terms = _depth(line), None


def _depth(line: str) -> int:
    return len(line.expandtabs()) - len(line.expandtabs().lstrip())
