"""Works an answer into the words that it answers. It changes words, and nothing around them."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from headlong.editing.piece import UnusableError
from headlong.editing.words import WORD, Word, split_words, straightened

_PUNCTUATION = frozenset(",.;:!?")
# How alike a few words must be to a stand-in, to be taken for the model's spelling of it.
_RECOGNISABLE = 0.7
# A line end moves at most this many words on, to find a space.
_LINE_END_REACH = 3
# The most words that a correction adds or leaves out in one place.
_LARGEST_CORRECTION = 6


def merge(old: Sequence[Word], answer: str) -> list[Word]:
    new = _with_fixed_words(old, split_words(answer))
    # For each old word, the first and the last of the new words that take its place.
    places: list[tuple[int, int]] = []
    spaced_as_before: set[int] = set()
    for tag, start, end, new_start, new_end in _differences(_keys(old), _keys(new)):
        count, new_count = end - start, new_end - new_start
        if tag != "equal" and _loses_emphasis(old[start:end], new_count):
            raise UnusableError("The answer has lost words that have markup.")
        for step in range(count):
            first, last = step * new_count // count, -(-(step + 1) * new_count // count) - 1
            places.append((new_start + first, new_start + last))
            if tag == "equal":
                word, at = old[start + step], new_start + step
                stays = step > 0 and _keeps_gap(old[start + step - 1], word)
                new[at] = replace(new[at], text=word.text, gap=word.gap if stays else new[at].gap)
                spaced_as_before.update([start + step] * stays)

    for index, (word, (first, last)) in enumerate(zip(old, places, strict=True)):
        opens, closes = min(first, len(new) - 1), max(last, 0)
        new[opens] = replace(new[opens], opening=new[opens].opening + word.opening)
        new[closes] = replace(new[closes], closing=new[closes].closing + word.closing)
        if index and index not in spaced_as_before and word.gap not in ("", " "):
            _place_gap(word.gap, new, first)
    return new


def _loses_emphasis(words: Sequence[Word], new_count: int) -> bool:
    """Whether marks open and close within words that go, with no telling which take their place."""
    first = next((at for at, word in enumerate(words) if word.opening), len(words))
    last = max((at for at, word in enumerate(words) if word.closing), default=-1)
    all_of_them = last - first + 1 == len(words) and new_count > 0
    return first <= last and new_count != len(words) and not all_of_them


def check_mere_correction(old: Sequence[Word], new: Sequence[Word]) -> None:
    """Words before or after the text are a model's own, and no correction drops a sentence."""
    keys, new_keys = ([word.shown.casefold() for word in words] for words in (old, new))
    for _, start, end, new_start, new_end in _differences(keys, new_keys):
        gone, come = (
            sum(key[0].isalnum() for key in run)
            for run in (keys[start:end], new_keys[new_start:new_end])
        )
        at_an_end = start == 0 or not any(key[0].isalnum() for key in keys[end:])
        if come - gone > (1 if at_an_end else _LARGEST_CORRECTION):
            raise UnusableError("The answer adds words of its own.")
        sentence_ends = sum(key in ".!?" for key in keys[max(0, start - 1) : end + 1]) + (not start)
        if gone - come > _LARGEST_CORRECTION or (gone and not come and sentence_ends > 1):
            raise UnusableError("The answer leaves out a part of the text.")


def _differences(
    old: Sequence[str], new: Sequence[str]
) -> Sequence[tuple[str, int, int, int, int]]:
    return SequenceMatcher(None, old, new, autojunk=False).get_opcodes()


def _keys(words: Sequence[Word]) -> list[str]:
    return [f"\0{word.start}" if word.fixed else straightened(word.shown) for word in words]


def _keeps_gap(before: Word, word: Word) -> bool:
    """Between two words that both stay, a model may only mend the spaces around punctuation."""
    beside_punctuation = word.text in _PUNCTUATION or (
        before.text in _PUNCTUATION and not word.fixed
    )
    return word.gap not in ("", " ") or not beside_punctuation


def _place_gap(gap: str, words: list[Word], first: int) -> None:
    """A text that has grown shorter may lose a line end that only wrapped it."""
    for at in range(max(first, 1), min(first + _LINE_END_REACH, len(words))):
        if words[at].gap == " ":
            words[at] = replace(words[at], gap=gap)
            return
    if gap.strip(" ").startswith("\t"):
        raise UnusableError("The answer leaves no place for a tab.")


def _with_fixed_words(old: Sequence[Word], new: list[Word]) -> list[Word]:
    """Puts each fixed word where the answer has its stand-in."""
    owners, parts = [], []
    for index, word in enumerate(old):
        for part in WORD.findall(word.shown) if word.fixed else [word.shown]:
            owners.append(index)
            parts.append(straightened(part))
    # For each new word, the old one of which it is an unchanged part.
    claims: list[int | None] = [None] * len(new)
    for tag, start, end, new_start, new_end in _differences(parts, _keys(new)):
        if tag == "equal":
            claims[new_start:new_end] = owners[start:end]
    runs: dict[int, tuple[int, Word]] = {}
    for index, word in enumerate(old):
        if word.fixed:
            start, end = _find(word, index, new, claims)
            claims = [-1 if start <= at < end else claim for at, claim in enumerate(claims)]
            runs[start] = end, replace(word, gap=new[start].gap, opening="", closing="")
    for start, (end, word) in sorted(runs.items(), reverse=True):
        new[start:end] = [word]
    made_up = {word.shown for word in old if word.fixed and word.shown.startswith("Z")}
    if made_up.difference(word.text for word in old).intersection(word.text for word in new):
        raise UnusableError("The answer repeats code, a link or characters that must stay.")
    return new


def _find(word: Word, index: int, new: list[Word], claims: list[int | None]) -> tuple[int, int]:
    """The run of new words that is most like its stand-in, of those that no other word claims."""
    wanted, size = _essence(word.shown), len(WORD.findall(word.shown))
    own = [at for at, claim in enumerate(claims) if claim == index]
    if len(own) == size == own[-1] - own[0] + 1:
        return own[0], own[-1] + 1
    best, run = (_RECOGNISABLE, -size), None
    for start in range(len(new)):
        for end in range(start + 1, min(start + size + 2, len(new)) + 1):
            if claims[end - 1] not in (None, index):
                break
            found = _essence("".join(part.text for part in new[start:end]))
            merit = SequenceMatcher(None, wanted, found).ratio(), -abs(end - start - size)
            if merit > best:
                best, run = merit, (start, end)
    if run is None:
        raise UnusableError(f"The answer has lost {word.text[:60]!r}.")
    return run


def _essence(text: str) -> str:
    return "".join(straightened(text).casefold().replace("`", "").split())
