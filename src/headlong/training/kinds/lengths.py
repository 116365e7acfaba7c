"""Three judges of how far a stepwise drafter should go. The drafter itself stays as it is."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional

from headlong.core.errors import HeadlongError, brief
from headlong.core.method import text_option
from headlong.models import operations as op
from headlong.models.designs import DrafterDesign, DraftNetwork
from headlong.training.batches import BEYOND, Batch
from headlong.training.kind import Ids, rate_option, run_lengths
from headlong.training.kinds.stepwise import StepwiseKind
from headlong.training.materials import Materials, frozen
from headlong.training.student import AttentionMask, Student

# A draft that is too short wastes a pass of the target, and one that is too long only a step.
_SHORTFALL_WEIGHT = 2.0


@dataclass(frozen=True, kw_only=True)
class LengthsKind(StepwiseKind):
    name = "lengths"
    judged_by_error = True
    answering_share = 0.4

    drafter: str = text_option("", "The folder of a drafter of the kind small or adapter.")
    rate: float = rate_option(0.01)

    def __post_init__(self) -> None:
        if not self.drafter:
            raise HeadlongError("The kind lengths needs a drafter, as in lengths:drafter=DIR.")
        if (self.loss, self.shortlist) != (StepwiseKind.loss, StepwiseKind.shortlist):
            raise HeadlongError("The kind lengths guesses no tokens: leave out loss and shortlist.")

    def earlier_drafters(self) -> list[str]:
        return [self.drafter]

    def networks(self, materials: Materials) -> dict[str, DraftNetwork]:
        return {
            "step": self._drafter(materials).networks["step"],
            "token": _judge(materials, []),
            "round": _judge(materials, []),
            "block": _judge(materials, _attention(materials, self.span)),
        }

    def design(self, materials: Materials, shortlist: Ids, ngrams: Ids) -> DrafterDesign:
        networks = self.networks(materials)
        return replace(self._drafter(materials), kind=self.name, span=self.span, networks=networks)

    def error(self, student: Student, batch: Batch, progress: float) -> torch.Tensor:
        states = self.states(student, batch)
        guesses = student.guesses(states)
        right = guesses == batch.ahead
        lengths = run_lengths(right)
        # Up to its first wrong guess, these are the rows that the drafter would run by itself.
        places = torch.arange(self.span, device=right.device)
        reached = (places <= lengths[..., None]) & (batch.ahead != BEYOND)
        by_token, by_block = (
            functional.binary_cross_entropy_with_logits(
                _verdicts(student, judge, batch, guesses, states)[reached], right[reached].float()
            )
            for judge in ("token", "block")
        )
        unread, state = batch.inputs[..., :1], batch.states[:, :, None]
        excess = _verdicts(student, "round", batch, unread, state)[..., 0] - lengths
        by_round = torch.maximum(excess, -_SHORTFALL_WEIGHT * excess).mean() / self.span
        return by_token + by_block + by_round

    def _drafter(self, materials: Materials) -> DrafterDesign:
        design = materials.earlier_design(self.drafter)
        if "step" not in design.networks:
            raise HeadlongError(
                f"{brief(self.drafter)} is of the kind {design.kind}, whose drafts have one "
                "length. Name a drafter of the kind small or adapter."
            )
        return frozen(design)


def _verdicts(
    student: Student, judge: str, batch: Batch, tokens: torch.Tensor, states: torch.Tensor
) -> torch.Tensor:
    hidden = student.run(judge, AttentionMask(batch, apart=True), tokens, states)
    return student.logits(hidden, judge)[..., 0]


def _judge(materials: Materials, attention: list[op.Operation]) -> DraftNetwork:
    """From a hidden state and a token to one number."""
    hidden, width = materials.hidden, materials.width
    layers = [*materials.fusion(hidden), *attention, *materials.feed_forward(hidden, width, hidden)]
    head = op.Projection((materials.random(1, width),), materials.norm(), np.zeros(1, np.float32))
    return DraftNetwork(layers, hidden, head=head)


def _attention(materials: Materials, span: int) -> list[op.Operation]:
    """Among the tokens of one draft, which know their places in it."""
    hidden, width, heads = materials.hidden, materials.width, materials.heads
    inner, size = heads.keys * heads.size, materials.state_size / 2
    projected, mixed = op.Buffer(3 * inner), op.Buffer(inner)
    asking = op.Projection((materials.random(3 * inner, width),), materials.norm())
    answering = op.Projection((materials.random(width, inner, size),))
    return [
        op.AddPositions(materials.random(span, width, size * width**0.5 / 4), 0, hidden),
        op.Linear(asking, hidden, projected),
        op.StoreKV(projected, inner, 0),
        op.Attend(projected, mixed, 0, heads.keys, heads.size**-0.5),
        op.Linear(answering, mixed, hidden, add_to_out=True),
    ]
