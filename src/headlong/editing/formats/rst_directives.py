"""Turns each directive into a note or a comment, line for line, before docutils reads a text.

docutils lacks those of Sphinx, and would run its own, which read files and define roles.
"""

import re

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
    for line in lines:
        depth = len(line.expandtabs()) - len(line.expandtabs().lstrip())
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
