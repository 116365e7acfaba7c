"""Beam search, as transformers does it, and the points at which its relatives differ."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from headlong.core import _native
from headlong.core.batch import Steps
from headlong.core.method import number_option
from headlong.core.options import Options
from headlong.core.request import shared_length
from headlong.kvcache.token_tree import Path
from headlong.sampling.selector import Top
from headlong.search.base import Found, Search, Searching
from headlong.search.context import RequestContext
from headlong.search.scorer import PathScorer

DEFAULT_BEAMS = 4
# A draft also keeps up to this many candidates whose cost misses the beam by at most this much.
_SPARE_BEAMS, _CLOSE = 2, 0.25


class Beam(NamedTuple):
    """Beams sort best first, and by their tokens among equals."""

    cost: float
    path: Path
    # Whatever else the rule keeps for it.
    state: Any = None


def normalised(logprob: float, length: int, options: Options) -> float:
    return float(logprob / length**options.length_penalty)


class BeamRule:
    """How one request's beams grow, which of them stay, and when the search is over."""

    # Whether a beam's children never cost less than it does, and the cheapest always stay.
    by_cost_alone: ClassVar[bool] = True
    first = Beam(0.0, ())
    # Tokens whose scores are needed although they are not among the best.
    also: Sequence[int] = ()

    def __init__(self, context: RequestContext) -> None:
        self.options, self.limit = context.request.options, context.request.max_new_tokens
        self.width = self.options.num_beams or DEFAULT_BEAMS
        # Enough that the beam stays full even if every end token is among them.
        self.count = max(2, 1 + len(self.options.eos_token_id)) * self.width

    def children(self, beam: Beam, top: Top) -> list[Beam]:
        return [Beam(beam.cost - logprob, (*beam.path, token)) for token, logprob in top]

    def candidates(self, beams: Sequence[Beam], tops: Sequence[Top]) -> list[Beam]:
        """All children that may matter, sorted."""
        if self.by_cost_alone and not self.options.stop:
            # Building a path costs more than ruling it out by its cost.
            cheapest = _native.beam_step([beam.cost for beam in beams], tops, self.count)
            return sorted([Beam(cost, (*beams[at].path, token)) for cost, at, token in cheapest])
        pairs = zip(beams, tops, strict=True)
        return sorted([child for beam, top in pairs for child in self.children(beam, top)])

    def select(self, candidates: Iterable[Beam]) -> list[Beam]:
        """They come sorted, and leave so."""
        return list(islice(candidates, self.width))

    def score(self, beam: Beam) -> float:
        """Of a finished beam."""
        return normalised(-beam.cost, len(beam.path), self.options)

    def ceiling(self, finished: Sequence[Beam]) -> float:
        """No beam that costs more goes on, or finishes."""
        return math.inf

    def is_over(self, best: Beam, finished: Sequence[Beam]) -> bool:
        """`finished` is ranked."""
        if len(finished) < self.width:
            return False
        options = self.options
        to_the_limit = options.early_stopping == "never" and options.length_penalty > 0
        bound = normalised(-best.cost, self.limit if to_the_limit else len(best.path), options)
        return options.early_stopping is True or bound <= self.score(finished[self.width - 1])


@dataclass(frozen=True)
class BeamSearch(Search):
    name = "beam"
    summary = (
        "Keeps the num_beams likeliest paths, and gives the same ids as transformers. A draft runs "
        "the search ahead, and its beams are verified as one tree."
    )
    uses: ClassVar[tuple[str, ...]] = ("num_beams", "length_penalty", "early_stopping")

    def width(self, options: Options) -> int:
        return options.num_beams or DEFAULT_BEAMS

    def rule(self, context: RequestContext) -> BeamRule:
        return BeamRule(context)

    def start(self, context: RequestContext) -> Searching:
        rule = self.rule(context)
        return lambda scorer: _BeamRun(scorer, rule).search()


@dataclass(frozen=True)
class PatientBeamSearch(BeamSearch):
    name = "patience"
    summary = "Beam search that ends once factor times num_beams answers have finished."
    paper = "Kasai et al. (2022), Beam Decoding with Controlled Patience"
    uses = ("num_beams", "length_penalty")

    factor: float = number_option(2.0, 0.01, 64, "About 2 for translation, and 0.5 for summaries.")

    def rule(self, context: RequestContext) -> BeamRule:
        factor = self.factor

        class Patient(BeamRule):
            def is_over(self, best: Beam, finished: Sequence[Beam]) -> bool:
                wanted = max(factor * self.width, self.options.num_return_sequences)
                return len(finished) >= wanted

        return Patient(context)


class _BeamRun:
    def __init__(self, scorer: PathScorer, rule: BeamRule) -> None:
        self._scorer, self._rule = scorer, rule
        self._prunes = rule.by_cost_alone and scorer.selector.never_rises

    def search(self) -> Steps[list[Found]]:
        scorer, rule = self._scorer, self._rule
        beams, finished = [rule.first], list[Beam]()
        while beams:
            candidates, ceiling = (yield from self._expand(beams)), rule.ceiling(finished)
            candidates = [beam for beam in candidates if beam.cost <= ceiling]
            if done := [beam for beam in rule.select(candidates) if scorer.ended(beam.path)]:
                finished = sorted([*finished, *done], key=rule.score, reverse=True)
            beams = self._unfinished(candidates, rule.select)
            if not beams or rule.is_over(beams[0], finished):
                break
            paths = [beam.path for beam in beams]
            possible = sorted(paths + [beam.path for beam in finished[: rule.width]])
            scorer.keep(paths, possible[0][: shared_length(possible[0], possible[-1])])
        return [Found(beam.path, rule.score(beam)) for beam in finished]

    def _expand(self, beams: list[Beam]) -> Steps[list[Beam]]:
        scorer, width = self._scorer, self._rule.width
        known = [beam for beam in beams if scorer.knows(beam.path)]
        candidates = self._rule.candidates(known, [self._top(beam.path) for beam in known])
        if len(known) == len(beams):
            return candidates
        # A beam that already costs more than enough candidates do can have no child that stays.
        if self._prunes and len(full := self._unfinished(candidates, self._rule.select)) == width:
            beams = [beam for beam in beams if beam in known or beam.cost <= full[-1].cost]
        yield from scorer.score_beams(beams, self._top, self._draft_step, width)
        return self._rule.candidates(beams, [self._top(beam.path) for beam in beams])

    def _top(self, path: Path) -> Top:
        return self._scorer.top(path, self._rule.count, self._rule.also)

    def _unfinished(
        self, candidates: list[Beam], select: Callable[[Iterable[Beam]], list[Beam]]
    ) -> list[Beam]:
        return select(beam for beam in candidates if not self._scorer.ended(beam.path))

    def _draft_step(self, beams: Sequence[Beam], tops: Sequence[Top]) -> list[Beam]:
        rule, candidates = self._rule, self._rule.candidates(beams, tops)
        if not rule.by_cost_alone:
            return self._unfinished(candidates, rule.select)
        width = rule.width + _SPARE_BEAMS
        ahead = self._unfinished(candidates, lambda going: list(islice(going, width)))
        staying = ahead[: rule.width]
        return [beam for beam in ahead if beam.cost <= staying[-1].cost + _CLOSE]
