"""Lines that are for a program to read, although Markdown takes them for prose."""

import re
from collections.abc import Iterator, Sequence

_ALONE = re.compile(
    r"[\s>]*(?:::|!!!|\?\?\?|\{%|\{\{[<%]|--8<--|:[\w-]+:|\$ |\[!\w+\]\s*$)|\s*>>> "
)
_BLANK = re.compile(r"\s*$")
# What starts a run of such lines, and the line that ends it.
_RUNS = [
    (re.compile(start), re.compile(end))
    for start, end in [
        (r"[\s>]*\$\$(?!.*\$\$)", r".*\$\$"),
        (r"[\s>]*\\\[\s*$", r".*\\\]"),
        (r"\s*\\begin\{", r".*\\end\{"),
        (r"\s*\{%-? *(?:highlight|raw|code\w*)\b(?!.*\{%-? *end)", r".*\{%-? *end"),
        (r"\s*\{\{[<%] *(?:highlight|code\w*|mermaid)\b(?!.*/)", r".*\{\{[<%] */"),
        (r"::: +\w+\.\w|(?:import|export) .*[{=\"']|\s*>>> ", _BLANK.pattern),
    ]
]

# What the dialects of Markdown put on a line that CommonMark takes for a paragraph's.
_MARKER = re.compile(
    r"""
    (?: [:~] | [a-z][.)] | \(@[\w-]*\) | \[\^[^\]]+\]: | \[!\w+\][+-]? )[ \t]+
    # These take the whole line.
    | (?: [|%] | \+[-=:] | ===[!+]*\ " | \*\[[^\]]+\]: | \{: | </?[A-Z][\w.]*\s.*=\{ | \w+::\  ).*
    | (?: \[TOC\] | \([\w.-]+\)= )$
    """,
    re.VERBOSE,
)


def marker_length(line: str) -> int:
    """Of the mark of a definition, a footnote or the like, which starts a block of its own."""
    return found.end() if (found := _MARKER.match(line)) else 0


def are_directives(lines: Sequence[str]) -> Iterator[bool]:
    end: re.Pattern[str] | None = None
    for line in lines:
        if end is not None:
            end = None if end.match(line) else end
            yield True
        else:
            end = next((end for start, end in _RUNS if start.match(line)), None)
            yield end is not None or bool(_ALONE.match(line))
