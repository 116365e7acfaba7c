"""Finds the code in an answer, and refuses code that is not the whole of what was asked about."""

import ast
import json
import re
import tomllib
import warnings
from collections.abc import Callable
from difflib import SequenceMatcher, get_close_matches

from headlong.editing import chatter
from headlong.editing.briefs import Brief
from headlong.editing.piece import EMPTY, UnusableError
from headlong.editing.words import LINE_END

# An indented fence is part of the code, as in a docstring.
_FENCE = re.compile(r"(`{3,}|~{3,})([\w+#.-]*)\s*")
_ELISION = re.compile(
    r"^\s*(?:#|//|/\*|<!--|--)?\s*(?:\.\.\.\s*\(?)?(?:the )?"
    r"(?:rest of|remaining|existing code|other (?:code|methods|functions)|same as)"
    r"|^\s*(?:#|//|/\*|<!--)\s*\.\.\.|^\s*\.\.\.\s*$",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE = re.compile(r"[A-Z][a-z',!]* (?:\S+ ){2,}\S*[.:!]\s*")
_SHRINKING = re.compile(
    r"\b(?:remov|delet|drop|strip|simplif|shorten|refactor|rewrit|clean|inlin|merg)", re.IGNORECASE
)
# Unless it is asked to, an answer may leave out no more lines than this in one place.
_MAX_LOST_LINES = 2
_PARSERS: dict[str, Callable[[str], object]] = {
    "python": ast.parse,
    "json": json.loads,
    "toml": tomllib.loads,
}


def code_of(answer: str, asked: str) -> list[str]:
    """Its lines, without fences and without talk."""
    if not answer.strip():
        raise UnusableError(EMPTY)
    lines, own = LINE_END.split(answer), asked.split("\n")
    while not lines[-1].strip():
        lines.pop()
    if (glued := re.fullmatch(r"(.*[^`\s]\s*)(`{3,})\s*", lines[-1])) and lines[-1] != own[-1]:
        lines[-1:] = glued.groups()
    if blocks := _blocks(lines, sum(bool(_FENCE.fullmatch(line)) for line in own)):
        # Of an answer that quotes the old code first, the new code is meant.
        changed = [b for b in blocks if b != own and 2 * len("\n".join(b)) >= len(asked)]
        lines = max(changed or blocks, key=lambda b: chatter.similarity("\n".join(b), asked))
    else:
        lines = _without_talk(lines, own)
    filled = [at for at, line in enumerate(lines) if line.strip()]
    if not filled:
        raise UnusableError(chatter.CHATTER)
    return lines[filled[0] : filled[-1] + 1]


def _blocks(lines: list[str], own_fences: int) -> list[list[str]]:
    fences = [(at, found[2]) for at, line in enumerate(lines) if (found := _FENCE.fullmatch(line))]
    if len(fences) <= own_fences:
        return []
    if own_fences:
        closed = len(fences) > own_fences + 1
        return [lines[fences[0][0] + 1 : fences[-1][0] if closed else None]]
    blocks, opened = [], list[int]()
    for at, language in fences:
        if language or not opened:
            opened.append(at)
        elif (start := opened.pop()) >= 0 and not opened:
            blocks.append(lines[start + 1 : at])
    return blocks or [lines[opened[0] + 1 :]]


def _without_talk(lines: list[str], own: list[str]) -> list[str]:
    def is_talk(line: str) -> bool:
        sounds = _SENTENCE.fullmatch(line) or chatter.announces(line) or chatter.remarks(line, "")
        return bool(sounds) and line == line.lstrip() and not get_close_matches(line, own, 1, 0.75)

    while lines and (not lines[0].strip() or is_talk(lines[0])):
        lines = lines[1:]
    end = next((at for at, line in enumerate(lines) if is_talk(line)), len(lines))
    if any(line.strip() and line in own for line in lines[end:]):
        raise UnusableError(chatter.CHATTER)
    return lines[:end]


def check_whole(code: str, asked: str, language: str, brief: Brief) -> None:
    """Models often answer with only the function that they changed."""
    elided = len(_ELISION.findall(code)) > len(_ELISION.findall(asked))
    may_shrink = not brief.min_similarity or _SHRINKING.search(brief.instruction)
    if elided or (not may_shrink and _loses_lines(code, asked)):
        raise UnusableError("The answer leaves out code, and the instruction removes none.")
    chatter.check_similarity(code, asked, brief)
    if brief.min_similarity and parses(asked, language) and not parses(code, language):
        raise UnusableError(f"The answer is not valid {language}.")


def _loses_lines(code: str, asked: str) -> bool:
    old, new = (
        [line.strip() for line in text.split("\n") if line.strip()] for text in (asked, code)
    )
    for _, start, end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
        at_an_end = start == 0 or end == len(old)
        if end - start - (new_end - new_start) > (0 if at_an_end else _MAX_LOST_LINES):
            return True
    return False


def parses(code: str, language: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            _PARSERS.get(language, str)(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
