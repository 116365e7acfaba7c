"""Learned embeddings that make the frozen target draft further ahead, as in PaSS and PPD."""

from dataclasses import dataclass, replace

import torch

from headlong.core.batch import Floats
from headlong.models.designs import DrafterDesign, DraftNetwork
from headlong.training.attention import AttentionMask
from headlong.training.batches import Batch
from headlong.training.builder import NetworkBuilder, frozen
from headlong.training.kind import CacheKind, Ids, rate_option, span_option
from headlong.training.kinds.block import filled
from headlong.training.student import Student


@dataclass(frozen=True, kw_only=True)
class PromptKind(CacheKind):
    name = "prompt"
    answering_share = 0.1

    span: int = span_option(4)
    rate: float = rate_option(0.2)

    def networks(self, builder: NetworkBuilder) -> dict[str, DraftNetwork]:
        return {"block": DraftNetwork(builder.first_layers(builder.depth), builder.hidden)}

    def masks(self, builder: NetworkBuilder) -> Floats:
        return builder.masks(self.span - 1)

    def design(self, builder: NetworkBuilder, shortlist: Ids, ngrams: Ids) -> DrafterDesign:
        design = super().design(builder, shortlist, ngrams)
        return replace(design, head=frozen(design.head))

    def states(self, student: Student, batch: Batch) -> torch.Tensor:
        return filled(student, AttentionMask(batch))
