"""A few options for each token ahead, and the paths through them."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from headlong.core.draft import Origin
from headlong.speculative.nodes import DraftNode
from headlong.speculative.trained.calibration import Calibration
from headlong.speculative.trained.rescoring import NgramRescorer
from headlong.speculative.trees import Branch, likeliest_first

# Tokens with their probabilities, the likeliest first.
Column: TypeAlias = Sequence[tuple[int, float]]


class LatticePosition(NamedTuple):
    column: int
    before: tuple[int, int]


@dataclass(frozen=True)
class LatticeScoring:
    """What turns a drafter's probabilities into chances."""

    ngrams: NgramRescorer
    ngram_weight: float
    # For guesses that were made knowing all tokens before them, and for the others.
    informed: Calibration
    blind: Calibration
    end_tokens: Container[int]


@dataclass(frozen=True)
class DraftLattice:
    """The first `informed` columns were each guessed knowing the best token of those before."""

    columns: Sequence[Column]
    informed: int
    root: LatticePosition
    judgement: LatticeScoring

    def tree(self, depth: int) -> Iterator[DraftNode]:
        return likeliest_first(self._branches, depth, self.judgement.end_tokens)

    def chain(self, depth: int) -> list[int]:
        tokens: list[int] = []
        place: LatticePosition | None = self.root
        while place and len(tokens) < depth and (options := self._options(place)):
            token = max(options, key=lambda option: option[1])[0]
            if token in self.judgement.end_tokens:
                break
            tokens.append(token)
            place = self._after(place, token)
        return tokens

    def check(self, place: LatticePosition, token: int) -> LatticePosition | None:
        """Learns that this token was right here. Returns the next place, if it can be checked."""
        calibration, offered = self._calibration(place), False
        for option, probability in self._options(place):
            calibration.record(probability, option == token)
            offered |= option == token
        return self._after(place, token) if offered else None

    def _branches(self, state: LatticePosition | None) -> Iterator[Branch[LatticePosition]]:
        place = state or self.root
        chance = self._calibration(place).chance
        for token, probability in self._options(place):
            yield token, chance(probability), Origin.MODEL, self._after(place, token)

    def _after(self, place: LatticePosition, token: int) -> LatticePosition:
        column, (_, last) = place
        # Later columns took the best token for granted, so any other is a leaf.
        astray = column + 1 < self.informed and token != self.columns[column][0][0]
        return LatticePosition(len(self.columns) if astray else column + 1, (last, token))

    def _options(self, place: LatticePosition) -> Column:
        if place.column >= len(self.columns):
            return ()
        options, judgement = self.columns[place.column], self.judgement
        if place.column < self.informed or len(options) < 2 or not judgement.ngram_weight:
            return options
        return judgement.ngrams.rescored(place.before, options, judgement.ngram_weight)

    def _calibration(self, place: LatticePosition) -> Calibration:
        return self.judgement.informed if place.column < self.informed else self.judgement.blind
