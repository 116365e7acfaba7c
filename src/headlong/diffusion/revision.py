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
from headlong.diffusion.rules import Commit, Filling, Proposal
from headlong.diffusion.state import Board
from headlong.kvcache.bidirectional import View
from headlong.search.context import Kit


@dataclass(frozen=True)
class Revising(Commit):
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

    def start(self, kit: Kit) -> Filling:
        if (masking := kit.target.backend.masking) and masking.shift:
            raise HeadlongError("cover needs a model whose rows speak of their own positions.")
        return self._fill

    def _fill(self, board: Board) -> Steps[None]:
        variants, sheet = board.kit.target.backend.variants, board.sheet
        assert variants is not None
        board.revisable, checked, seeds = True, Counter[int](), list[int]()
        while not board.done:
            block, state, view = board.block, board.state, board.view()
            masks, seeds = board.masks(span=block), [at for at in seeds if at in block]
            older = [at for at in block if at in board.filled and at not in (*masks, *seeds)]
            # The seeds' own slots keep their keys from the last pass, which all other rows see.
            others = View(view.visible, [at for at in view.computed if at not in seeds])
            rows = sheet.rows([state], [[*masks, *older]], others)
            rows.siblings = [sheet.masked_again(state, at, view) for at in seeds]
            scores = yield from board.run(replace(rows, stack=variants.attending))
            reading = board.read(scores, 0, masks, state)
            again = board.read(scores, len(masks) + len(older), seeds, state)

            new = surer_than(self.confidence, board.ranked(reading))[: self.most]
            board.fill([*new, *self._revisions(board, list(again.values()), len(new))], reading)
            checked.update(seeds)
            attention = variants.attention(scores)
            fit = [at for at in older if checked[at] < self.checks]
            seeds = _seeds(board, attention, [*masks, *older], fit, new)

    def _revisions(self, board: Board, again: list[Proposal], filled: int) -> list[Proposal]:
        """Fewer are masked again than the step has filled, so that it always gains."""
        differing = [one for one in again if one.token != board.state[one.position]]
        replaced = [one for one in differing if one.confidence > self.confidence]
        doubted = sorted(
            (one for one in differing if one.confidence <= self.confidence),
            key=lambda one: board.filled[one.position].confidence,
        )
        return [*replaced, *(one._replace(token=board.mask) for one in doubted[: filled - 1])]


def _seeds(
    board: Board, attention: Floats, rows: list[int], fit: list[int], new: Sequence[Proposal]
) -> list[int]:
    """`attention` has a row for each of `rows`, and a column for each position."""
    if not fit:
        return []
    still_open = [
        row for row, at in enumerate(rows) if at < board.end and board.state[at] == board.mask
    ]
    received = attention[still_open][:, fit].sum(axis=0)
    paid = attention[[rows.index(at) for at in fit]][:, [one.position for one in new]].sum(axis=1)
    doubts = -np.log([max(board.filled[at].confidence, 1e-30) for at in fit])
    risks = doubts * (1 + received) / (1 + paid)
    count = math.ceil(math.sqrt(np.count_nonzero(risks > risks.mean())))
    return [fit[at] for at in np.argsort(-risks, kind="stable")[:count]]
