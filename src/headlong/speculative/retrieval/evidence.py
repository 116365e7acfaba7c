"""The kinds of evidence that retrieval has for a token, and their prior weights.

Evidence adds up to a weight for each token, beside a weight of 1 for all the tokens that have
none. A token's probability is its part of the total.
"""

from bisect import bisect_right
from itertools import accumulate, chain
from typing import TypeAlias

from headlong.speculative.acceptance import AcceptanceModel
from headlong.speculative.retrieval.suffix_index import WHOLE

# A kind, the token that it speaks for, and its weight.
Evidence: TypeAlias = tuple[int, int, float]

# The grades of the aligner's probability, of a match's length, and of how often a context was seen.
_PROBABILITIES = (0.3, 0.9)
_LENGTHS = (3, 4, 5, 8, 16, 32, WHOLE)
_COUNTS = (2, 4, 10)

# A source's kinds are its grades, twice: for a token that is new, and for one that an earlier
# source has spoken for. The aligner's evidence is its own odds, graded by their size.
_PRIORS = (
    (0.8, 1.0, 1.0),
    (0.05, 0.15, 0.3, 0.45, 0.8, 3, 8, 40, 0.6, 0.8, 1.5, 2.5, 5, 9, 20, 90),
    (0.05, 0.15, 0.3, 0.45, 0.8, 3, 8, 40, 0.6, 0.8, 1.5, 2.5, 5, 9, 20, 90),
    (0.3, 0.4, 0.55, 0.6, 0.13, 0.33, 0.55, 0.9),
    (0.09, 0.2, 0.3, 0.6, 0.12, 0.35, 0.5, 0.7),
    (0.06, 0.15, 0.35, 0.6, 0.08, 0.3, 0.4, 0.5),
)
COPIED, EARLIER, IN_CORPUS, AFTER_PAIR, AFTER_TOKEN, TRIGRAM, _ = accumulate(
    map(len, _PRIORS), initial=0
)
SECONDED_MATCH, SECONDED_SHARE = len(_LENGTHS) + 1, len(_COUNTS) + 1


def probability_grade(probability: float) -> int:
    return bisect_right(_PROBABILITIES, probability)


def length_grade(length: int) -> int:
    return bisect_right(_LENGTHS, length)


def count_grade(seen: int) -> int:
    return bisect_right(_COUNTS, seen)


def evidence_acceptance() -> AcceptanceModel[int]:
    return AcceptanceModel(dict(enumerate(chain(*_PRIORS))), confidence=3, memory=30)
