"""A tiny network says which proposals are already final."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headlong.core.batch import Floats, Steps
from headlong.core.errors import HeadlongError
from headlong.core.method import model_option, number_option
from headlong.diffusion.rules import CommitRule, Filling, Proposal
from headlong.diffusion.state import DenoisingState
from headlong.diffusion.stops import LEARN2PD
from headlong.search.context import RequestContext


def confidences(denoising: DenoisingState, proposals: Sequence[Proposal], width: int) -> Floats:
    """What the filter reads. A position that needs no proposal counts as certain."""
    values = np.ones(width, np.float32)
    for proposal in proposals:
        values[proposal.position - denoising.block.start] = proposal.confidence
    return values


@dataclass(frozen=True)
class Learn2PD(CommitRule):
    name = "learn2pd"
    summary = (
        "A network of two layers reads the confidences of the block, and the masks that it takes "
        "to be final are filled. `headlong train --kind filter` makes one."
    )
    paper = LEARN2PD

    filter: str = model_option("The filter's folder.")
    threshold: float = number_option(0.96, 0, 1, "How sure the filter must be.")

    def start(self, context: RequestContext) -> Filling:
        if not self.filter:
            raise HeadlongError(
                f"{self.name} needs the folder of a filter: {self.name}:filter=DIR."
            )
        first, first_bias, second, second_bias = context.services.filter(self.filter)
        width = len(second_bias)

        def fill(denoising: DenoisingState) -> Steps[None]:
            if denoising.block_length != width:
                raise HeadlongError(f"The filter was trained for a block_length of {width}.")
            while not denoising.done:
                (reading,) = yield from denoising.look()
                proposals, start = denoising.ranked(reading), denoising.block.start
                hidden = (first * confidences(denoising, proposals, width)).sum(axis=1) + first_bias
                logits = (second * np.maximum(hidden, 0)).sum(axis=1) + second_bias
                passing = (1 + np.tanh(logits / 2)) / 2 > self.threshold
                chosen = [one for one in proposals if passing[one.position - start]]
                denoising.fill(chosen or proposals[:1], reading)

        return fill
