"""Beam search in the order of the scores, which leaves out the beams that cannot win."""

import heapq
from collections import Counter
from dataclasses import dataclass
from functools import partial

from headlong.core.batch import Steps
from headlong.core.errors import HeadlongError
from headlong.core.options import Options
from headlong.sampling.selector import Chooser
from headlong.search.base import Found, Search, Searching
from headlong.search.context import Kit
from headlong.search.methods.beam import USUAL_BEAMS, Rule
from headlong.search.scorer import Explorer


@dataclass(frozen=True)
class BestFirst(Search):
    name = "best-first"
    summary = (
        "Always extends the likeliest path, at most num_beams of each length. It finds the answers "
        "of beam search with a length_penalty of 0, from fewer rows."
    )
    paper = "Meister et al. (2020), Best-First Beam Search"
    uses = ("num_beams",)

    def width(self, options: Options) -> int:
        return options.num_beams or USUAL_BEAMS

    def start(self, kit: Kit) -> Searching:
        if not (kit.request.options.guides or Chooser(kit.request).never_rises):
            raise HeadlongError(
                "best-first needs scores that never rise. Leave out positive biases and negative "
                "penalties, or set renormalize_logits."
            )
        return partial(_search, Rule(kit))


def _search(rule: Rule, explorer: Explorer) -> Steps[list[Found]]:
    queue, found = [rule.first], list[Found]()
    # By length: the paths that have left the queue, and those of them that went on.
    seen, extended = Counter[int](), Counter[int]()
    while queue and len(found) < rule.options.num_return_sequences:
        beam = heapq.heappop(queue)
        length = len(beam.path)
        seen[length] += 1
        if explorer.ended(beam.path):
            found += [Found(beam.path, -beam.cost)] * (seen[length] <= rule.width)
        elif extended[length] < rule.width:
            extended[length] += 1
            yield from explorer.score_chains([beam.path])
            for child in rule.children(beam, explorer.top(beam.path, rule.count)):
                heapq.heappush(queue, child)
    return found
