"""Separates the edited text in an answer from the model's chatter, such as "Sure!"."""

import re
from collections import Counter
from difflib import SequenceMatcher, get_close_matches

from headlong.editing.briefs import Brief
from headlong.editing.piece import EMPTY, UnusableError
from headlong.editing.words import straightened, written_length

_DONE = "corrected|revised|rewritten|simplified|edited|updated|translated|fixed|improved|proofread"
_THING = "text|sentences?|paragraph|version|passage|file|code|translation|corrections?"
_INTRODUCTION = re.compile(
    rf"""[\s*#]*(?:
        (?:sure|certainly|of\ course|okay|absolutely)\b[^\n.!:]{{0,60}}[.!:]
        | (?:here(?:['\u2019]s|\ is|\ are)|below\ is)\b[^\n:]{{0,100}}:
        | here(?:['\u2019]s|\ is)\b[^\n.]{{0,60}}\b(?:{_THING})\.
        | (?:the\ |a\ )?(?:{_DONE}|correct|new|simpler)\ (?:{_THING})
          (?:[^\n:"]{{0,40}}:|\ (?:is|would\ be)(?=\ ["\u201c]))
        | (?:{_DONE}|{_THING}|answer|output|result)\**:
    )(?:\*\*(?=\s))?\s*""",
    re.IGNORECASE | re.VERBOSE,
)
_TALK = re.compile(
    rf"""\b(?:
        (?:{_DONE}|original|given|provided)\ (?:{_THING}) | (?:{_THING})\ (?:you\ )?provided
        | (?:text|sentence|paragraph)\ (?:is|looks|seems)\ (?:already\ |grammatically\ )*
          (?:correct|fine|clear)
        | no\ (?:\w+\ ){{0,3}}(?:error|mistake|change|correction)s?
          \ (?:is|are|was|were|needed|found)
        | no\ (?:\w+\ ){{0,3}}(?:errors|mistakes|changes|corrections)
        | this\ (?:version|revision|rewrite) | (?:text|sentence)\ should\ (?:be|read)
        | (?:changed|replaced)\ "\w+
        | I(?:'ve|\ have)?\ (?:{_DONE}|changed|replaced|made\ (?:\w+\ ){{1,3}}changes)
        | I(?:'m|\ am)\ sorry | I\ apologi[sz]e | as\ an\ AI | language\ model
        | I\ (?:cannot|can't)\ (?:help|assist|provide) | please\ provide | let\ me\ know
        | hope\ (?:this|that)\ helps | happy\ to\ help | reply\ with\ the
    )\b""",
    re.IGNORECASE | re.VERBOSE,
)
_REMARK = re.compile(r"[\s*#(]*(?:notes?|explanation|changes|corrections)\b[^\n:]{0,30}:", re.I)
_FENCED = re.compile(r"^[ \t]*(`{3,}|~{3,})[^\n`]*\n(.*?)(?:^[ \t]*)?\1[`~]*[ \t]*$", re.M | re.S)
_MAX_INTRODUCTION_LENGTH = 100
_QUOTES = '"\u201c\u201d'
# Trigrams say little about a text shorter than this.
_SHORT_TEXT, _SAME_SHORT_TEXT = 40, 0.65
_SAME_PHRASE = 0.78
# Beyond a few words, no rewriting makes a text so many times longer.
_MAX_GROWTH, _FREE_GROWTH = 3, 24

CHATTER = "The answer is talk, not the text."


def similarity(first: str, second: str) -> float:
    """From 0 to 1: the Dice coefficient of two texts' character trigrams."""
    texts = [f" {' '.join(straightened(text).casefold().split())} " for text in (first, second)]
    one, other = (Counter(zip(text, text[1:], text[2:], strict=False)) for text in texts)
    shared = 2 * (one & other).total() / max(1, one.total() + other.total())
    if max(map(len, texts)) > _SHORT_TEXT:
        return shared
    letters = SequenceMatcher(None, texts[0], texts[1]).ratio()
    return max(shared, letters) if letters >= _SAME_SHORT_TEXT else shared


def announces(line: str) -> bool:
    return bool(_INTRODUCTION.match(line))


def remarks(line: str, asked: str) -> bool:
    return bool(_REMARK.match(line)) or _talks(line, asked)


def _talks(text: str, asked: str) -> bool:
    """Whether it has a model's turn of phrase that the text lacks, even misspelt."""
    words = straightened(asked).casefold().split()
    for phrase in map(str.casefold, _TALK.findall(straightened(text))):
        size = len(phrase.split())
        runs = [" ".join(words[at : at + size]) for at in range(len(words))]
        if not get_close_matches(phrase, runs, 1, _SAME_PHRASE):
            return True
    return False


def _without_introduction(answer: str, asked: str) -> str:
    """The text that was asked about may start like an introduction itself."""
    own = announces(asked) or ": " in asked[:_MAX_INTRODUCTION_LENGTH]
    while found := _INTRODUCTION.match(answer):
        rest = answer[found.end() :]
        wrote = similarity(found[0], asked[: found.end()]) >= _SAME_SHORT_TEXT
        replaces = ": " in asked[:_MAX_INTRODUCTION_LENGTH] and ":" not in rest
        if (own or wrote) and (replaces or similarity(rest, asked) <= similarity(answer, asked)):
            break
        answer = rest
    return answer


def prose_of(answer: str, asked: str, brief: Brief) -> str:
    """The text in an answer, on one line."""
    if not answer.strip():
        raise UnusableError(EMPTY)
    if blocks := [found[2] for found in _FENCED.finditer(answer)]:
        answer = max(blocks, key=lambda block: similarity(block, asked))
    answer = _without_introduction(answer.strip(), asked)
    if brief.prefix and not asked.startswith(brief.prefix):
        answer = answer.removeprefix(f"{brief.prefix}:")
    lines = [line.strip() for line in answer.splitlines() if line.strip()]
    del lines[
        next((at for at, one in enumerate(lines) if at and remarks(one, asked)), len(lines)) :
    ]
    # Whatever its words, a first line with a colon that the text lacks only announces the text.
    if len(lines) > 1 and lines[0].endswith(":") and ":" not in asked:
        del lines[0]
    text = " ".join(lines)
    if len(lines) > 1 and similarity(text, asked) <= similarity(" ".join(lines[:-1]), asked):
        raise UnusableError(CHATTER)
    if _is_quoted(text) and _quotes(text) >= _quotes(asked) + 2 and not _is_quoted(asked):
        text = text[1:-1]
    echoes = len(brief.prefix) > _FREE_GROWTH and brief.prefix in text and brief.prefix not in asked
    if not text.strip() or echoes or _talks(text, asked) or text.count("```") > asked.count("```"):
        raise UnusableError(CHATTER)
    if written_length(text) > _MAX_GROWTH * written_length(asked) + _FREE_GROWTH:
        raise UnusableError(CHATTER)
    check_similarity(text, asked, brief)
    return text


def check_similarity(text: str, asked: str, brief: Brief) -> None:
    if (found := similarity(text, asked)) < brief.min_similarity:
        raise UnusableError(
            f"The answer is too unlike the text: {found:.2f}, and min_similarity is "
            f"{brief.min_similarity:g}."
        )


def _quotes(text: str) -> int:
    return sum(map(text.count, _QUOTES))


def _is_quoted(text: str) -> bool:
    return len(text) > 1 and text[0] in _QUOTES and text[-1] in _QUOTES
