"""Beam search in the order of the scores, which leaves out the beams that cannot win."""

import heapq
from collections import Counter
from dataclasses import dataclass
from functools import partial

from headlong.core.batch import Steps
from headlong.core.errors import HeadlongError
from headlong.sampling.selector import TokenSelector
from headlong.search.base import Found, Searching
from headlong.search.context import RequestContext
from headlong.search.methods.beam import BeamRule, BeamSearch
from headlong.search.scorer import PathScorer


@dataclass(frozen=True)
class BestFirst(BeamSearch):
    name = "best-first"
    summary = (
        "Always extends the likeliest path, at most num_beams of each length. It finds the answers "
        "of beam search with a length_penalty of 0, and scores fewer paths."
    )
    paper = "Meister et al. (2020), Best-First Beam Search"
    uses = ("num_beams",)

    def start(self, context: RequestContext) -> Searching:
        if not (context.request.options.guides or TokenSelector(context.request).never_rises):
            raise HeadlongError(
                "best-first needs scores that never rise. Leave out positive biases and negative "
                "penalties, or set renormalize_logits."
            )
        return partial(_search, BeamRule(context))


def _search(rule: BeamRule, scorer: PathScorer) -> Steps[list[Found]]:
    queue, found = [rule.first], list[Found]()
    # By length: the paths that have left the queue, and those of them that went on.
    seen, extended = Counter[int](), Counter[int]()
    while queue and len(found) < rule.options.num_return_sequences:
        beam = heapq.heappop(queue)
        length = len(beam.path)
        seen[length] += 1
        if scorer.ended(beam.path):
            found += [Found(beam.path, -beam.cost)] * (seen[length] <= rule.width)
        elif extended[length] < rule.width:
            extended[length] += 1
            yield from scorer.score_chains([beam.path])
            for child in rule.children(beam, scorer.top(beam.path, rule.count)):
                heapq.heappush(queue, child)
    return found
