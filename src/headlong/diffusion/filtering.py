"""A tiny network classifies which proposals are already final."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headlong.core.batch import Floats, Steps
from headlong.core.errors import HeadlongError
from headlong.core.method import model_option, number_option
from headlong.diffusion.rules import CommitRule, Filling
from headlong.diffusion.state import DenoisingState, Proposal
from headlong.diffusion.stops import LEARN2PD
from headlong.search.context import RequestContext


def confidences(canvas: DenoisingState, proposals: Sequence[Proposal], width: int) -> Floats:
    """The filter's input. A position that needs no proposal counts as certain."""
    values = np.ones(width, np.float32)
    for proposal in proposals:
        values[proposal.position - canvas.block.start] = proposal.confidence
    return values


@dataclass(frozen=True)
class Learn2PD(CommitRule):
    name = "learn2pd"
    summary = (
        "Fills the masks that a small trained classifier, the filter, judges final from the "
        "block's confidences. `headlong train --kind filter` trains one."
    )
    paper = LEARN2PD

    filter: str = model_option("The filter's folder.")
    threshold: float = number_option(0.96, 0, 1, "The filter's least probability to fill a mask.")

    def start(self, context: RequestContext) -> Filling:
        if not self.filter:
            raise HeadlongError("learn2pd needs the folder of a filter: learn2pd:filter=DIR.")
        first, first_bias, second, second_bias = context.services.filter(self.filter)
        width = len(second_bias)

        def fill(canvas: DenoisingState) -> Steps[None]:
            if canvas.block_length != width:
                raise HeadlongError(f"The filter was trained for a block_length of {width}.")
            while not canvas.done:
                (predicted,) = yield from canvas.look()
                proposals, start = canvas.ranked(predicted), canvas.block.start
                hidden = (first * confidences(canvas, proposals, width)).sum(axis=1) + first_bias
                logits = (second * np.maximum(hidden, 0)).sum(axis=1) + second_bias
                passing = (1 + np.tanh(logits / 2)) / 2 > self.threshold
                chosen = [one for one in proposals if passing[one.position - start]]
                canvas.fill(chosen or proposals[:1], predicted)

        return fill
