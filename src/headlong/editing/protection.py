"""What no correction may touch: quotations, and all that is not an ordinary word."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from headlong.editing.words import Word, straightened

_CLOSERS = {
    '"': '"',
    "\u201c": '\u201d"',
    "\u201d": "\u201d",
    "\u201e": '\u201c\u201d"',
    "\u00ab": "\u00bb",
    "\u00bb": "\u00ab",
    "\u300c": "\u300d",
    "\u300e": "\u300f",
}
# These are also apostrophes and signs, so they open something only if it is closed.
_CLOSERS_IF_ANY = {
    "'": "'",
    "\u2018": "\u2019'",
    "\u201a": "\u2018\u2019",
    "\u2039": "\u203a",
    "[": "]",
    "<": ">",
    "{": "}",
}
QUOTE_MARKS = frozenset("".join(_CLOSERS) + "\u300d\u300f'\u2018\u2019\u201a\u2039\u203a")
_OPENING = QUOTE_MARKS | set("(\u00bf\u00a1\u2013\u2014")
_CLOSING = QUOTE_MARKS | set(").,;:!?\u2013\u2014\u2026") | {"..."}
# Words, and what joins them where a writer left out a space or meant to.
_ORDINARY = re.compile(r"[^\W\d_]+(?:(?:[-',;!?]|--|\.\.\.|(?<=\w\w)\.(?=[A-Z][a-z]))[^\W\d_]+)*")


def protected(words: Sequence[Word]) -> list[Word]:
    quoted = {at for start, end in _enclosed(words) for at in range(start, end)}
    unusual = {at for start, end in _unusual(words) for at in range(start, end)}
    return [
        replace(word, protected=True, quoted=at in quoted)
        if word.fixed or at in quoted or at in unusual
        else word
        for at, word in enumerate(words)
    ]


def _enclosed(words: Sequence[Word]) -> Iterator[tuple[int, int]]:
    """A quotation that is never closed goes on in the next paragraph."""
    spaced = [not at or bool(word.gap) for at, word in enumerate(words)] + [True]
    # From each opener that needs a closer, the last closer before the next such opener.
    unclosed: dict[str, int] = {}
    start, closers, depth = 0, "", 0
    # In many languages, a dash at the start of a paragraph opens speech.
    if words and words[0].text in "\u2014\u2015":
        yield 0, len(words)
    for at, word in enumerate(words):
        # An entity or an escape is shown as the mark that it stands for.
        char = word.shown if len(word.shown) == 1 else "x"
        next_letter = (
            at + 1 < len(words) and not spaced[at + 1] and words[at + 1].shown[0].isalpha()
        )
        follows_word = not spaced[at] and words[at - 1].text[-1].isalnum()
        inches = char == '"' and at and words[at - 1].text.isdigit() and not next_letter
        if not closers and (inches or (char in "'\u2018" and _is_decade(words[at + 1 : at + 2]))):
            continue
        if "<q>" in word.opening or word.opening.endswith("\\enquote{"):
            unclosed["<q>"] = at
        if "<q>" in unclosed and ("</q>" in word.closing or "}" in word.closing):
            yield unclosed.pop("<q>"), at + 1
        if char == '"' and closers == '"' and spaced[at] and next_letter:
            depth += 1
        elif char in closers and depth:
            depth -= 1
        elif char in closers:
            yield start, at + 1
            closers = ""
        elif closers:
            continue
        elif char in _CLOSERS and (next_letter or not (follows_word and char in '"\u201d\u00bb')):
            start, closers = at, _CLOSERS[char]
        elif char in _CLOSERS_IF_ANY and not follows_word and not spaced[at + 1]:
            unclosed[char] = at
        elif not spaced[at]:
            for opener in [one for one in unclosed if char in _CLOSERS_IF_ANY.get(one, "")]:
                yield unclosed[opener], at + 1
                # The apostrophe of "the boys' toys" may come before the real end.
                if opener in QUOTE_MARKS and words[at - 1].text.endswith("s"):
                    unclosed[opener] = at
                else:
                    del unclosed[opener]
    if closers:
        yield start, len(words)


def _is_decade(words: Sequence[Word]) -> bool:
    return any(re.fullmatch(r"\d0s", word.text) for word in words)


def _unusual(words: Sequence[Word]) -> Iterator[tuple[int, int]]:
    """Between two spaces: numbers, signs, abbreviations, and whatever a program may fill in."""
    starts = [at for at, word in enumerate(words) if word.gap or not at]
    for first, last in pairwise([*starts, len(words)]):
        start, end = first, last
        while start < end and (words[start].text in _OPENING or words[start].text == ","):
            start += 1
        while start < end and words[end - 1].text in _CLOSING:
            end -= 1
        core = straightened("".join("x" if one.fixed else one.shown for one in words[start:end]))
        if core and not _ORDINARY.fullmatch(core):
            abbreviated = end < last and words[end].text == "." and re.search(r"\.\D$", core)
            yield start, end + bool(abbreviated)
