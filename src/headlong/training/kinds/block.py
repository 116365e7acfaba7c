"""The drafter of Generalized Aggressive Decoding: it fills a block of masks in one pass."""

from dataclasses import dataclass, replace
from typing import cast

import torch

from headlong.core.batch import GIVEN, Floats
from headlong.core.method import number_option
from headlong.models import operations as op
from headlong.models.designs import DrafterDesign, DraftNetwork
from headlong.training.attention import AttentionMask
from headlong.training.batches import BEYOND, Batch
from headlong.training.builder import NetworkBuilder
from headlong.training.kind import CacheKind, copied_layers, layers_option
from headlong.training.student import Student

# The paper's share of revealed tokens falls from 0.5 to 0.3.
_LAST_GLANCING = 0.6


@dataclass(frozen=True, kw_only=True)
class BlockKind(CacheKind):
    name = "block"

    layers: tuple[int, ...] = layers_option("The target's layers that it starts from.")
    glancing: float = number_option(
        0.5, 0.0, 1.0, "Tokens revealed for each wrong draft token, at first."
    )

    def networks(self, builder: NetworkBuilder) -> dict[str, DraftNetwork]:
        layers = map(_bidirectional, copied_layers(builder, self.layers))
        return {"block": DraftNetwork([*builder.first_layers(0), *layers], builder.hidden)}

    def masks(self, builder: NetworkBuilder) -> Floats:
        return builder.masks(self.span - 1)

    def states(self, student: Student, batch: Batch) -> torch.Tensor:
        return filled(student, AttentionMask(batch, bidirectional=True))

    def compute_loss(self, student: Student, batch: Batch, progress: float) -> torch.Tensor:
        if not self.glancing:
            return super().compute_loss(student, batch, progress)
        with torch.no_grad():
            drafted = student.draft_tokens(self.states(student, batch))
        share = self.glancing * (1 - progress * (1 - _LAST_GLANCING))
        shown = glanced(drafted, batch.ahead, share)
        states = filled(student, AttentionMask(batch, bidirectional=True), shown)
        wanted = batch.ahead.masked_fill(shown, BEYOND)
        return self.token_loss(student, batch, student.logits(states), wanted, progress)


def filled(
    student: Student, mask: AttentionMask, shown: torch.Tensor | None = None
) -> torch.Tensor:
    """Runs the uncached token and the masks. Each row drafts the token that the next stands for."""
    design = cast("DrafterDesign", student.design)
    assert design.masks is not None
    tokens = mask.batch.inputs
    tokens[..., 1:] = GIVEN if shown is None else tokens[..., 1:].where(shown[..., :-1], GIVEN)
    masks = torch.nn.functional.pad(student.tensor(design.masks), (0, 0, 1, 0))
    return student.run("block", mask, tokens, masks)


def glanced(drafted: torch.Tensor, ahead: torch.Tensor, share: float) -> torch.Tensor:
    """Picks tokens at random, `share` of them for each wrong draft token. The last has no mask."""
    written = ahead != BEYOND
    counts = (share * ((drafted != ahead) & written).sum(-1, keepdim=True)).long()
    written[..., -1] = False
    order = torch.rand(ahead.shape, device=ahead.device).where(written, 2.0).argsort(-1)
    return (order.argsort(-1) < counts) & written


def _bidirectional(operation: op.Operation) -> op.Operation:
    """A decoder's bias knows no keys ahead. They start with that of those as far behind."""
    if not isinstance(operation, op.Attend) or operation.distance_bias is None:
        return operation
    bias, reach = operation.distance_bias.copy(), operation.distance_bias.shape[1] // 2
    bias[:, reach + 1 :] = bias[:, :reach][:, ::-1]
    return replace(operation, distance_bias=bias)
