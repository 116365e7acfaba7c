"""A lattice: a column of candidate tokens for each position ahead, and the paths through them."""

import math
from bisect import bisect_right
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, TypeAlias

from headlong.core import _native
from headlong.core.batch import Scores
from headlong.core.draft import Origin
from headlong.sampling.selector import TokenSelector
from headlong.speculative.acceptance import AcceptanceModel
from headlong.speculative.nodes import DraftNode
from headlong.speculative.trained.rescoring import NgramRescorer
from headlong.speculative.trees import Branch, likeliest_first

# Tokens with their probabilities, the likeliest first.
Column: TypeAlias = Sequence[tuple[int, float]]


BUCKETS = (0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 0.95)
MAX_CHANCE = 0.99
_OPTIONS = _native.DraftTree.OPTIONS
# Even the n-grams seldom raise a token from below this to where it earns a row.
_MIN_PROBABILITY = 0.005


def likeliest_options(
    selector: TokenSelector,
    scores: Scores,
    row: int,
    answer: Sequence[int],
    count: int = _OPTIONS,
    least: float = _MIN_PROBABILITY,
) -> Column:
    """Empty if the request's options ban every token."""
    if not (choices := selector.top_choices(scores, row, answer, count)):
        return []
    peak = choices[0][1]
    # Noise leaves only these tokens comparable.
    total = peak + math.log(sum(math.exp(score - peak) for _, score in choices))
    if selector.sampler is None:
        total = max(total, scores.log_sum_exp(row))
    best, *others = [(token, math.exp(max(score - total, -80))) for token, score in choices]
    return [best, *(one for one in others if one[1] >= least)]


def probability_acceptance() -> AcceptanceModel[tuple[bool, int]]:
    """By whether the drafter knew all tokens before the position, and by its own probability."""
    kinds = product((False, True), range(len(BUCKETS) + 1))
    return AcceptanceModel(dict.fromkeys(kinds, 1.0), confidence=3, memory=150)


class LatticePosition(NamedTuple):
    column: int
    before: tuple[int, int]


@dataclass(frozen=True)
class LatticeScoring:
    """What turns a drafter's probabilities into chances."""

    ngrams: NgramRescorer
    ngram_weight: float
    acceptance: AcceptanceModel[tuple[bool, int]]
    end_tokens: Container[int]

    def chance(self, probability: float, informed: bool) -> float:
        factor = self.acceptance.estimates[informed, bisect_right(BUCKETS, probability)]
        return min(probability * factor, MAX_CHANCE)


@dataclass(frozen=True)
class DraftLattice:
    """The first `informed` columns were each guessed knowing the best token of those before."""

    columns: Sequence[Column]
    informed: int
    root: LatticePosition
    scoring: LatticeScoring

    def tree(self, depth: int) -> Iterator[DraftNode]:
        return likeliest_first(self._branches, depth, self.scoring.end_tokens)

    def chain(self, depth: int) -> list[int]:
        tokens: list[int] = []
        position: LatticePosition | None = self.root
        while position and len(tokens) < depth and (options := self._options(position)):
            token = max(options, key=lambda option: option[1])[0]
            if token in self.scoring.end_tokens:
                break
            tokens.append(token)
            position = self._after(position, token)
        return tokens

    def check(self, position: LatticePosition, token: int) -> LatticePosition | None:
        """Records that this token was right. Returns the next position, if it was offered."""
        informed, offered = position.column < self.informed, False
        for option, probability in self._options(position):
            kind = informed, bisect_right(BUCKETS, probability)
            self.scoring.acceptance.record(kind, option == token, probability)
            offered |= option == token
        return self._after(position, token) if offered else None

    def _branches(self, state: LatticePosition | None) -> Iterator[Branch[LatticePosition]]:
        position = state or self.root
        for token, probability in self._options(position):
            chance = self.scoring.chance(probability, position.column < self.informed)
            yield token, chance, Origin.MODEL, self._after(position, token)

    def _after(self, position: LatticePosition, token: int) -> LatticePosition:
        column, (_, last) = position
        # Later columns took the best token for granted, so any other is a leaf.
        astray = column + 1 < self.informed and token != self.columns[column][0][0]
        return LatticePosition(len(self.columns) if astray else column + 1, (last, token))

    def _options(self, position: LatticePosition) -> Column:
        if position.column >= len(self.columns):
            return ()
        options, scoring = self.columns[position.column], self.scoring
        if position.column < self.informed or len(options) < 2 or not scoring.ngram_weight:
            return options
        return scoring.ngrams.rescored(position.before, options, scoring.ngram_weight)
