"""Beam search for text whose surprisal is spread evenly."""

from dataclasses import dataclass
from typing import NamedTuple

from headlong.core.method import choice_option, number_option
from headlong.sampling.selector import Top
from headlong.search.context import RequestContext
from headlong.search.methods.beam import Beam, BeamRule, BeamSearch


class _Surprisals(NamedTuple):
    last: float = 0.0
    total: float = 0.0
    # The sums of their squares, of their squared steps, and of their squared excess over the least.
    square: float = 0.0
    steps: float = 0.0
    greedy: float = 0.0
    most: float = 0.0

    def after(self, new: float, least: float) -> "_Surprisals":
        return _Surprisals(
            new,
            self.total + new,
            self.square + new**2,
            self.steps + (new - self.last) ** 2,
            self.greedy + (new - least) ** 2,
            max(self.most, new),
        )

    def unevenness(self, kind: str, length: int) -> float:
        if kind == "variance":
            return self.square / length - (self.total / length) ** 2
        if kind == "local":
            return self.steps / length
        return {"square": self.square, "max": self.most, "greedy": self.greedy}[kind]


@dataclass(frozen=True)
class UidBeamSearch(BeamSearch):
    name = "uid"
    summary = (
        "Beam search with a penalty for uneven surprisal: the sum of its squares, its variance, "
        "its maximum, its squared steps, or its squared excess over the greedy choice. The paper "
        "uses a length_penalty of 0."
    )
    paper = "Meister et al. (2020), If Beam Search is the Answer, What was the Question?"

    kind: str = choice_option(("square", "variance", "max", "local", "greedy"), "The measure.")
    weight: float = number_option(0.2, 0, 1e6, "Its weight.")

    def rule(self, context: RequestContext) -> BeamRule:
        return _Regularised(context, self)


class _Regularised(BeamRule):
    # The variance can fall.
    by_cost_alone = False
    first = Beam(0.0, (), _Surprisals())

    def __init__(self, context: RequestContext, method: UidBeamSearch) -> None:
        super().__init__(context)
        self._method = method

    def children(self, beam: Beam, top: Top) -> list[Beam]:
        method, children = self._method, []
        for token, logprob in top:
            state = beam.state.after(-logprob, -top[0][1])
            penalty = method.weight * state.unevenness(method.kind, len(beam.path) + 1)
            children.append(Beam(state.total + penalty, (*beam.path, token), state))
        return children
