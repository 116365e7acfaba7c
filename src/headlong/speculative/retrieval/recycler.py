"""Feeds the successor table from the target's passes, in a small share of their time."""

import time
from dataclasses import dataclass

from headlong.core.batch import Scores
from headlong.core.draft import NO_DRAFT, ROOT, Draft
from headlong.core.request import Request
from headlong.speculative.retrieval.successors import WIDTH, Successors, shares_of
from headlong.speculative.retrieval.suffix_index import Suffix
from headlong.speculative.target import Target

# Greedy decoding takes the best token far more often than its probability says.
_GREEDY_TEMPERATURE = 0.6
# Reading the best tokens of rows may take this share of the time of a pass.
_SHARE_OF_PASS = 0.02
_MAX_ROWS = 16
# A coarse clock may see no time pass.
_MIN_PRICE = 10e-6
_PRICE_RATE = 0.2
# A price that is too high to pay slowly falls, or one stall would end recycling for good.
_PRICE_KEPT = 0.998


@dataclass
class _Price:
    """Of recycling one row. It grows with the vocabulary, and with the way from a GPU."""

    seconds: float = 50e-6


class Recycler:
    def __init__(self, request: Request, target: Target, successors: Successors) -> None:
        self._successors = successors
        self._costs = target.curves.get(target.backend.decoder)
        self._price = target.tenant_state.of(_Price)
        self._temperature = max(request.options.temperature, _GREEDY_TEMPERATURE)
        # The last pass, and the node of its draft that the answer has reached.
        self._scores: Scores | None = None
        self._draft, self._node = NO_DRAFT, ROOT

    def observe(self, draft: Draft, scores: Scores) -> None:
        self._draft, self._node, self._scores = draft, ROOT, scores

    def advance(self, context: Suffix, token: int, foreseen: bool) -> None:
        """A token that was `foreseen` without the table is not worth the time to learn it."""
        if (scores := self._scores) is None:
            return
        if (node := self._draft.child(self._node, token)) is None:
            self._scores = None
        else:
            self._node = node
        if not foreseen and (node is not None or not self._recycled(context, scores)):
            self._successors.learn(context, [(token, 1.0)])

    def _recycled(self, context: Suffix, scores: Scores) -> bool:
        """Learns from the row where the draft failed, and from the rejected nodes after it.

        A back end has only some rows' logits at hand. Going back to earlier rows, or far ahead,
        could make it compute them again.
        """
        draft, failed, price = self._draft, self._node, self._price
        budget = self._costs.seconds(1) * _SHARE_OF_PASS if self._costs else 0.0
        rows = min(int(budget / price.seconds), _MAX_ROWS, len(draft) - failed)
        if not rows:
            price.seconds *= _PRICE_KEPT if budget else 1.0
            return False
        started = time.perf_counter()
        contexts = {failed: context}
        for node in range(failed, failed + rows):
            if node != failed:
                before = contexts.get(draft.parents[node], ())
                contexts[node] = (*before[-1:], draft.tokens[node])
            shares = shares_of(scores.rough_top(node + 1, WIDTH), self._temperature)
            self._successors.learn(contexts[node], shares)
        paid = max((time.perf_counter() - started) / rows, _MIN_PRICE)
        price.seconds += (paid - price.seconds) * _PRICE_RATE
        return True
