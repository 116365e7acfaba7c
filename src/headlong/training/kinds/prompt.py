"""Learned embeddings that make the frozen target guess further ahead, as in PaSS and PPD."""

from dataclasses import dataclass, replace

import torch

from headlong.core.batch import Floats
from headlong.models.designs import DrafterDesign, DraftNetwork
from headlong.training.batches import Batch
from headlong.training.kind import Ids, Kind, rate_option, span_option
from headlong.training.kinds.block import filled
from headlong.training.materials import Materials, frozen
from headlong.training.student import AttentionMask, Student


@dataclass(frozen=True, kw_only=True)
class PromptKind(Kind):
    name = "prompt"
    answering_share = 0.1

    span: int = span_option(4)
    rate: float = rate_option(0.2)

    def networks(self, materials: Materials) -> dict[str, DraftNetwork]:
        return {"block": DraftNetwork(materials.first_layers(materials.depth), materials.hidden)}

    def masks(self, materials: Materials) -> Floats:
        return materials.masks(self.span - 1)

    def design(self, materials: Materials, shortlist: Ids, ngrams: Ids) -> DrafterDesign:
        design = super().design(materials, shortlist, ngrams)
        return replace(design, head=frozen(design.head))

    def states(self, student: Student, batch: Batch) -> torch.Tensor:
        return filled(student, AttentionMask(batch))
