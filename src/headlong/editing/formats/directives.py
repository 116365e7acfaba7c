"""Lines that are for a program to read, although Markdown takes them for prose."""

import re
from collections.abc import Iterator, Sequence
from keyword import iskeyword

from headlong.editing.code_answers import parses

_TIME = r"\d{1,3}:\d\d(?::\d\d)?(?:[.,]\d{1,3})?"
# As transcripts and subtitles put it before a line.
TIMESTAMP = rf"(?:[\[(]{_TIME}(?: *-+> *{_TIME})?[\])]|{_TIME} *--> *{_TIME})"

_ALONE = re.compile(
    r"[\s>]*(?:::|!!!|\?\?\?|\{%|\{\{[<%]|--8<--|\$ \D|\[!\w+\]\s*$"
    # A directive's option, unless it is an emoji before a sentence.
    r"|:[\w-]+:(?! \w+ \w+ \w+ .*[.!?]\s*$))"
)
_BLANK = re.compile(r"\s*$")
_PYTHON_PROMPT = re.compile(r"\s*>>> (.*)")
# Mail and Markdown quote with the same sign. Python seldom starts with two bare words.
_BARE_WORDS = re.compile(r"[^\W\d]\w*[,.!?]? [^\W\d]\w*")
_OPENS_FORMULA = re.compile(r"[^$]*[^$\s>][\s>]*\$\$\s*$")
_FORMULA_END = re.compile(r".*\$\$")
# What starts a run of such lines, and the line that ends it.
_RUNS = [
    (re.compile(start), re.compile(end))
    for start, end in [
        (r"[\s>]*\$\$(?!.*\$\$)(?! \w{2,} \w{2,})", _FORMULA_END.pattern),
        (r"[\s>]*\\\[\s*$", r".*\\\]"),
        (r"\s*\\begin\{(?!document\})(?!.*\\end\{)", r".*\\end\{"),
        (r"\s*\{%-? *(?:highlight|raw|code\w*)\b(?!.*\{%-? *end)", r".*\{%-? *end"),
        (r"\s*\{\{[<%] *(?:highlight|code\w*|mermaid)\b(?!.*/)", r".*\{\{[<%] */"),
        (
            r"::: +\w+\.\w|import (?:[{*\"']|.* from [\"']|\w+, \{)"
            r"|export (?:[{*]|(?:const|let|var|function|default|class|async) |\w+=)",
            _BLANK.pattern,
        ),
    ]
]

# What the dialects of Markdown put on a line that CommonMark takes for a paragraph's.
_MARKER = re.compile(
    r"""
    (?: [:~] | [a-z][.)] | \(@[\w-]*\) | \[\^[^\]]+\]: | \[!\w+\][+-]? )[ \t]+
    # These take the whole line.
    | (?: \| | %[\ %] | \+[-=:] | ===[!+]*\ " | \*\[[^\]]+\]: | \{:
        | </?[A-Z][\w.]*\s.*=\{ | [a-z]\w*::\  ).*
    | (?: \[TOC\] | \([\w.-]+\)= )$
    """,
    re.VERBOSE,
)


def marker_length(line: str) -> int:
    """Of the mark of a definition, a footnote or the like, which starts a block of its own."""
    found = _MARKER.match(line) or re.match(rf"{TIMESTAMP}(?![(\[])\s*", line)
    return found.end() if found else 0


def are_directives(lines: Sequence[str]) -> Iterator[bool]:
    """A run that nothing ends is only its first line, so that it cannot swallow the document."""
    padded = [*lines, ""]
    last_ends = {
        end: next((at for at in reversed(range(len(padded))) if end.match(padded[at])), -1)
        for _, end in _RUNS
    }
    end: re.Pattern[str] | None = None
    in_formula = False
    for number, line in enumerate(lines):
        if end is not None:
            end = None if end.match(line) else end
            yield True
        elif _is_python(line):
            end = _BLANK
            yield True
        elif not in_formula and _OPENS_FORMULA.match(line) and last_ends[_FORMULA_END] > number:
            end = _FORMULA_END
            yield not _BARE_WORDS.search(line)
        elif in_formula and line.strip():
            in_formula = "$$" not in line
            yield False
        else:
            wanted = next((end for start, end in _RUNS if start.match(line)), None)
            end = wanted if wanted and last_ends[wanted] > number else None
            # One that starts within a line is a word of its paragraph.
            in_formula = not wanted and line.count("$$") % 2 == 1
            yield wanted is not None or bool(_ALONE.match(line))


def _is_python(line: str) -> bool:
    if (found := _PYTHON_PROMPT.match(line)) is None:
        return False
    words = _BARE_WORDS.match(found[1].lstrip("> "))
    opens_block = found[1].rstrip().endswith((":", "(", "\\")) and iskeyword(found[1].split()[0])
    return words is None or opens_block or parses(found[1], "python")
