"""Which tokens a Jacobi method needed to have right, to get each later one right."""

from collections.abc import Sequence
from dataclasses import dataclass

from headlong.core.trace import Pass


@dataclass(frozen=True)
class Dependence:
    # The pass from which on the token was right, counted from 1. It is 0 for a lucky first draft.
    settled: int
    # In that pass, this many first tokens were all right, and so were those at these later places.
    prefix: int
    others: list[int]


def dependencies(passes: Sequence[Pass], answer: Sequence[int]) -> list[Dependence]:
    """One for each token. Plain decoding would give each its own place as its prefix."""
    right = [_right_places(step, answer) for step in passes]
    found = []
    for number, step in enumerate(passes):
        for place in range(step.start, step.end):
            # A pass's draft is what the pass before it wrote.
            writer = number
            while writer >= 0 and place in right[writer]:
                writer -= 1
            known = right[writer] if writer >= 0 else set()
            prefix = passes[writer].start if writer >= 0 else 0
            while prefix < place and prefix in known:
                prefix += 1
            others = sorted(other for other in known if prefix < other < place)
            found.append(Dependence(writer + 1, prefix, others))
    return found


def _right_places(step: Pass, answer: Sequence[int]) -> set[int]:
    places = (step.start + depth - 1 for depth in step.draft.depths())
    drafted = zip(places, step.draft.tokens, strict=True)
    return {place for place, token in drafted if place < len(answer) and answer[place] == token}
