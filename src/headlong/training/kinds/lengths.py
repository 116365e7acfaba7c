"""Three predictors of how far a stepwise drafter should go. The drafter itself stays frozen."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional

from headlong.core.errors import HeadlongError, brief
from headlong.core.method import text_option
from headlong.models import operations as op
from headlong.models.designs import DrafterDesign, DraftNetwork
from headlong.training.attention import AttentionMask
from headlong.training.batches import BEYOND, Batch
from headlong.training.builder import NetworkBuilder, frozen
from headlong.training.kind import Ids, rate_option, run_lengths
from headlong.training.kinds.stepwise import StepwiseKind
from headlong.training.student import Student

# A draft that is too short wastes a pass of the target, and one that is too long only a step.
_SHORTFALL_WEIGHT = 2.0


@dataclass(frozen=True, kw_only=True)
class LengthsKind(StepwiseKind):
    name = "lengths"
    selected_by_loss = True
    answering_share = 0.4

    drafter: str = text_option("", "The folder of a drafter of the kind small or adapter.")
    rate: float = rate_option(0.01)

    def __post_init__(self) -> None:
        if not self.drafter:
            raise HeadlongError("The kind lengths needs a drafter, as in lengths:drafter=DIR.")
        unused = "loss", "shortlist", "temperature"
        if any(getattr(self, name) != getattr(StepwiseKind, name) for name in unused):
            raise HeadlongError(
                "The kind lengths drafts no tokens: leave out loss, shortlist and temperature."
            )

    def earlier_drafters(self) -> list[str]:
        return [self.drafter]

    def networks(self, builder: NetworkBuilder) -> dict[str, DraftNetwork]:
        return {
            "step": self._drafter(builder).networks["step"],
            "token": _predictor(builder, []),
            "round": _predictor(builder, []),
            "block": _predictor(builder, _attention(builder, self.span)),
        }

    def design(self, builder: NetworkBuilder, shortlist: Ids, ngrams: Ids) -> DrafterDesign:
        networks = self.networks(builder)
        return replace(self._drafter(builder), kind=self.name, span=self.span, networks=networks)

    def compute_loss(self, student: Student, batch: Batch, progress: float) -> torch.Tensor:
        states = self.states(student, batch)
        drafted = student.draft_tokens(states)
        right = drafted == batch.ahead
        lengths = run_lengths(right)
        # Up to its first wrong token, these are the rows that the drafter would run by itself.
        places = torch.arange(self.span, device=right.device)
        reached = (places <= lengths[..., None]) & (batch.ahead != BEYOND)
        by_token, by_block = (
            functional.binary_cross_entropy_with_logits(
                _predictions(student, name, batch, drafted, states)[reached], right[reached].float()
            )
            for name in ("token", "block")
        )
        uncached, state = batch.inputs[..., :1], batch.states[:, :, None]
        excess = _predictions(student, "round", batch, uncached, state)[..., 0] - lengths
        by_round = torch.maximum(excess, -_SHORTFALL_WEIGHT * excess).mean() / self.span
        return by_token + by_block + by_round

    def _drafter(self, builder: NetworkBuilder) -> DrafterDesign:
        design = builder.earlier_design(self.drafter)
        if "step" not in design.networks:
            raise HeadlongError(
                f"{brief(self.drafter)} is of the kind {design.kind}, whose drafts have one "
                "length. Name a drafter of the kind small or adapter."
            )
        return frozen(design)


def _predictions(
    student: Student, name: str, batch: Batch, tokens: torch.Tensor, states: torch.Tensor
) -> torch.Tensor:
    hidden = student.run(name, AttentionMask(batch, apart=True), tokens, states)
    return student.logits(hidden, name)[..., 0].float()


def _predictor(builder: NetworkBuilder, attention: list[op.Operation]) -> DraftNetwork:
    """From a hidden state and a token to one number."""
    hidden, width = builder.hidden, builder.width
    layers = [*builder.fusion(hidden), *attention, *builder.feed_forward(hidden, width, hidden)]
    head = op.Projection((builder.random(1, width),), builder.norm(), np.zeros(1, np.float32))
    return DraftNetwork(layers, hidden, head=head)


def _attention(builder: NetworkBuilder, span: int) -> list[op.Operation]:
    """Among the tokens of one draft, which know their places in it."""
    hidden, width, heads = builder.hidden, builder.width, builder.heads
    inner, size = heads.keys * heads.size, builder.state_size / 2
    projected, mixed = op.Buffer(3 * inner), op.Buffer(inner)
    qkv = op.Projection((builder.random(3 * inner, width),), builder.norm())
    output = op.Projection((builder.random(width, inner, size),))
    return [
        op.AddPositions(builder.random(span, width, size * width**0.5 / 4), 0, hidden),
        op.Linear(qkv, hidden, projected),
        op.StoreKV(projected, inner, 0),
        op.Attend(projected, mixed, 0, heads.keys, heads.size**-0.5),
        op.Linear(output, mixed, hidden, add_to_out=True),
    ]
