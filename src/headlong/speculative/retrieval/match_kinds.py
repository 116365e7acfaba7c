"""The kinds of match from which the aligner copies, and their prior acceptance rates."""

from bisect import bisect_right
from enum import IntEnum, auto
from typing import TypeAlias

from headlong.core.draft import Origin
from headlong.speculative.acceptance import AcceptanceModel


class MatchKind(IntEnum):
    """Why the model may be about to copy from a place."""

    # It has been copying up to here.
    ALIGNED = auto()
    # The answer's last tokens stand just before the place: a little ahead of where the copying
    # broke off, or anywhere else.
    AHEAD = auto()
    ELSEWHERE = auto()
    # The copying has just broken off. The model resumes where it left, skips a token or skips a
    # word.
    INSERTION = auto()
    NEW_TOKEN = auto()
    NEW_WORD = auto()
    # Nothing has been copied yet, and a text to be rewritten often starts at such a place.
    BEGINNING = auto()
    PARAGRAPH = auto()
    COLON = auto()
    FENCE = auto()


class EditKind(IntEnum):
    """What the model wrote where it stopped copying, beside what the source had there."""

    RESPELLING = 0
    MARK_FOR_WORD = 1
    WORD_FOR_MARK = 2
    OTHER = 3
    TWO_TOKENS = 4
    THREE_TOKENS = 5


# A match, the origin of its source, and a grade: of the run of matching tokens, or an EditKind; for
# a start, 0 at the answer's first token and 1 after an introduction.
Kind: TypeAlias = tuple[MatchKind, Origin, int]

_RUNS = (1, 2, 3, 4, 6, 10, 20, 50)


def run_grade(run: int) -> int:
    return bisect_right(_RUNS, run) - 1


_PRIORS: dict[MatchKind, tuple[float, ...]] = {
    MatchKind.ALIGNED: (0.75, 0.85, 0.85, 0.9, 0.93, 0.96, 0.98, 0.99),
    MatchKind.AHEAD: (0.5, 0.65, 0.75, 0.8, 0.9, 0.95, 0.97, 0.99),
    MatchKind.ELSEWHERE: (0.15, 0.4, 0.55, 0.65, 0.75, 0.85, 0.95, 0.98),
    MatchKind.INSERTION: (0.02, 0.5, 0.05, 0.15, 0.05, 0.02),
    MatchKind.NEW_TOKEN: (0.1, 0.05, 0.1, 0.1, 0.05, 0.02),
    MatchKind.NEW_WORD: (0.5, 0.2, 0.1, 0.25, 0.1, 0.1),
    MatchKind.BEGINNING: (0.1, 0.05),
    MatchKind.PARAGRAPH: (0.6, 0.4),
    MatchKind.COLON: (0.5, 0.2),
    MatchKind.FENCE: (0.7, 0.6),
}
# Whoever gives a prediction has a reason to expect it.
_PREDICTION_BEGINS = (0.9, 0.6)
_PREDICTION_GOES_ON = 0.96


def _prior(match: MatchKind, origin: Origin, grade: int) -> float:
    if origin is Origin.PREDICTION and match is MatchKind.BEGINNING:
        return _PREDICTION_BEGINS[grade]
    if origin is Origin.PREDICTION and match is MatchKind.ALIGNED:
        return max(_PREDICTION_GOES_ON, _PRIORS[match][grade])
    return _PRIORS[match][grade]


def match_acceptance() -> AcceptanceModel[Kind]:
    priors = {
        (match, origin, grade): _prior(match, origin, grade)
        for match, grades in _PRIORS.items()
        for origin in (Origin.INPUT, Origin.PREDICTION, Origin.OUTPUT)
        for grade in range(len(grades))
    }
    return AcceptanceModel(priors, confidence=6, memory=200)
