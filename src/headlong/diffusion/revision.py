"""Fills boldly, and checks earlier tokens again in the same passes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from headlong.core.batch import Floats, Steps
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, number_option
from headlong.diffusion.commits import surer_than
from headlong.diffusion.rules import CommitRule, Filling, Proposal
from headlong.diffusion.state import DenoisingState
from headlong.kvcache.bidirectional import CacheView
from headlong.search.context import RequestContext


@dataclass(frozen=True)
class Cover(CommitRule):
    name = "cover"
    summary = (
        "Fills by threshold, and has each pass predict a few earlier tokens of the block anew, "
        "from a mask that only their own rows see. They are chosen by their doubt and the last "
        "layer's attention. Each stays, is replaced, or is masked again."
    )
    paper = "COVER: Cache Override Verification for Efficient Revision (2026)"
    needs_exact_keys = True

    confidence: float = number_option(0.85, 0, 1, "The threshold, also for a replacement.")
    most: int = count_option(15, 1, 2**16, "The most masks that a step fills.")
    checks: int = count_option(3, 0, 64, "How often a token may be checked.")

    def states(self) -> int:
        return 2

    def start(self, context: RequestContext) -> Filling:
        if (masking := context.target.backend.masking) and masking.shift:
            raise HeadlongError("cover needs a model whose rows speak of their own positions.")
        return self._fill

    def _fill(self, denoising: DenoisingState) -> Steps[None]:
        variants, cache = denoising.context.target.backend.variants, denoising.cache
        assert variants is not None
        denoising.revisable, checked, seeds = True, Counter[int](), list[int]()
        while not denoising.done:
            block, state, view = denoising.block, denoising.state, denoising.view()
            masks, seeds = denoising.masks(span=block), [at for at in seeds if at in block]
            older = [at for at in block if at in denoising.filled and at not in (*masks, *seeds)]
            # The seeds' own slots keep their keys from the last pass, which all other rows see.
            others = CacheView(view.visible, [at for at in view.computed if at not in seeds])
            rows = cache.rows([state], [[*masks, *older]], others)
            rows.siblings = [cache.masked_again(state, at, view) for at in seeds]
            scores = yield from denoising.run(replace(rows, runner=variants.attending))
            reading = denoising.read(scores, 0, masks, state)
            again = denoising.read(scores, len(masks) + len(older), seeds, state)

            new = surer_than(self.confidence, denoising.ranked(reading))[: self.most]
            denoising.fill(
                [*new, *self._revisions(denoising, list(again.values()), len(new))], reading
            )
            checked.update(seeds)
            attention = variants.attention(scores)
            fit = [at for at in older if checked[at] < self.checks]
            seeds = _seeds(denoising, attention, [*masks, *older], fit, new)

    def _revisions(
        self, denoising: DenoisingState, again: list[Proposal], filled: int
    ) -> list[Proposal]:
        """Fewer are masked again than the step has filled, so that it always gains."""
        differing = [one for one in again if one.token != denoising.state[one.position]]
        replaced = [one for one in differing if one.confidence > self.confidence]
        doubted = sorted(
            (one for one in differing if one.confidence <= self.confidence),
            key=lambda one: denoising.filled[one.position].confidence,
        )
        return [*replaced, *(one._replace(token=denoising.mask) for one in doubted[: filled - 1])]


def _seeds(
    denoising: DenoisingState,
    attention: Floats,
    rows: list[int],
    fit: list[int],
    new: Sequence[Proposal],
) -> list[int]:
    """`attention` has a row for each of `rows`, and a column for each position."""
    if not fit:
        return []
    still_open = [
        row
        for row, at in enumerate(rows)
        if at < denoising.end and denoising.state[at] == denoising.mask
    ]
    received = attention[still_open][:, fit].sum(axis=0)
    paid = attention[[rows.index(at) for at in fit]][:, [one.position for one in new]].sum(axis=1)
    doubts = -np.log([max(denoising.filled[at].confidence, 1e-30) for at in fit])
    risks = doubts * (1 + received) / (1 + paid)
    count = math.ceil(math.sqrt(np.count_nonzero(risks > risks.mean())))
    return [fit[at] for at in np.argsort(-risks, kind="stable")[:count]]
