"""Fills many masks a step, and verifies committed tokens again in the same passes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from headlong.core.batch import Floats, Steps
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, number_option
from headlong.diffusion.commits import above_threshold
from headlong.diffusion.rules import CommitRule, Filling
from headlong.diffusion.state import DenoisingState, Proposal, Proposals
from headlong.kvcache.bidirectional import CacheView
from headlong.search.context import RequestContext


@dataclass(frozen=True)
class Cover(CommitRule):
    name = "cover"
    summary = (
        "Fills by threshold, and in the same pass predicts a few committed tokens again, chosen by "
        "confidence and attention. Each is kept, replaced or masked again."
    )
    paper = "COVER: Cache Override Verification for Efficient Revision (2026)"
    needs_exact_keys = True

    confidence: float = number_option(0.85, 0, 1, "The threshold to fill or replace a token.")
    most: int = count_option(15, 1, 2**16, "The most masks that a step fills.")
    checks: int = count_option(3, 0, 64, "How often a token may be verified again.")

    def states(self) -> int:
        return 2

    def start(self, context: RequestContext) -> Filling:
        if (masking := context.target.backend.masking) and masking.shift:
            raise HeadlongError("cover needs a model whose logits predict their own positions.")
        return self._fill

    def _fill(self, canvas: DenoisingState) -> Steps[None]:
        variants, cache = canvas.context.target.backend.variants, canvas.cache
        assert variants is not None
        canvas.revisable, verified, seeds = True, Counter[int](), list[int]()
        while not canvas.done:
            block, state, view = canvas.block, canvas.state, canvas.view()
            masks, seeds = canvas.masks(span=block), [at for at in seeds if at in block]
            older = [at for at in block if at in canvas.filled and at not in (*masks, *seeds)]
            # Seeds are the tokens to verify. All other rows see their KV from the last pass.
            others = CacheView(view.visible, [at for at in view.computed if at not in seeds])
            rows = cache.rows([state], [[*masks, *older]], others)
            rows.siblings = [cache.masked_again(state, at, view) for at in seeds]
            scores = yield from canvas.run(replace(rows, runner=variants.attending))
            predicted = canvas.read(scores, 0, masks, state)
            again = canvas.read(scores, len(masks) + len(older), seeds, state)

            new = above_threshold(self.confidence, canvas.ranked(predicted))[: self.most]
            canvas.fill([*new, *self._revisions(canvas, again, len(new))], predicted)
            verified.update(seeds)
            attention = variants.attention(scores)
            eligible = [at for at in older if verified[at] < self.checks]
            seeds = _seeds(canvas, attention, [*masks, *older], eligible, new)

    def _revisions(self, canvas: DenoisingState, again: Proposals, filled: int) -> list[Proposal]:
        """Fewer are masked again than the step has filled, so that it always gains."""
        differing = [one for one in again.values() if one.token != canvas.state[one.position]]
        replaced = [one for one in differing if one.confidence > self.confidence]
        remasked = sorted(
            (one for one in differing if one.confidence <= self.confidence),
            key=lambda one: canvas.filled[one.position].confidence,
        )
        return [*replaced, *(one._replace(token=canvas.mask) for one in remasked[: filled - 1])]


def _seeds(
    canvas: DenoisingState,
    attention: Floats,
    rows: list[int],
    eligible: list[int],
    new: Sequence[Proposal],
) -> list[int]:
    """`attention` has a row for each of `rows`, and a column for each position."""
    if not eligible:
        return []
    masks = set(canvas.masks())
    still_open = [row for row, at in enumerate(rows) if at in masks]
    received = attention[still_open][:, eligible].sum(axis=0)
    paid = attention[[rows.index(at) for at in eligible]][:, [one.position for one in new]].sum(
        axis=1
    )
    surprisals = -np.log([max(canvas.filled[at].confidence, 1e-30) for at in eligible])
    risks = surprisals * (1 + received) / (1 + paid)
    count = math.ceil(math.sqrt(np.count_nonzero(risks > risks.mean())))
    return [eligible[at] for at in np.argsort(-risks, kind="stable")[:count]]
