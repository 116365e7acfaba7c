"""What a kind of drafter must say: how it is built, and what it drafts at an anchor."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import numpy.typing as npt
import torch
from torch.nn import functional

from headlong.core import checks
from headlong.core.batch import Floats
from headlong.core.method import choice_option, count_option, number_option
from headlong.models import operations as op
from headlong.models.designs import DrafterDesign, DraftNetwork
from headlong.speculative.trained.loaded import MAX_SPAN
from headlong.training.batches import BEYOND, Batch
from headlong.training.builder import NetworkBuilder
from headlong.training.student import Student

Ids = npt.NDArray[np.int32]


def span_option(default: int) -> int:
    return count_option(default, 2, MAX_SPAN, "How many tokens ahead it learns to draft.")


def rate_option(default: float) -> float:
    return number_option(
        default, 0.0, 1.0, "The peak learning rate, as a share of each weight's size."
    )


def layers_option(description: str) -> tuple[int, ...]:
    def read(name: str, text: str) -> tuple[int, ...]:
        numbers = [int(n) if n.isdecimal() and len(n) < 10 else n for n in text.split("+")]
        layers = tuple(checks.integer(f"Each of {name}", number, low=1) for number in numbers)
        if len(set(layers)) < len(layers):
            raise checks.refuse(name, "different layers", text)
        return layers

    return field(default=(), metadata={"read": read, "description": description})


def copied_layers(
    builder: NetworkBuilder, given: tuple[int, ...], usual: list[int] | None = None
) -> list[op.Operation]:
    """Options count layers from 1."""
    depth = builder.depth
    # The first reads the embeddings as the target does, and the late ones' keys say the most.
    usual = usual or [0, 2 * depth // 3 - 1, 5 * depth // 6 - 1]
    layers = [checks.integer("A layer of this model", layer, 1, depth) - 1 for layer in given]
    layers = layers or sorted({min(max(layer, 0), depth - 1) for layer in usual})
    return [operation for layer in layers for operation in builder.copied_layer(layer)]


@dataclass(frozen=True, kw_only=True)
class Kind(ABC):
    """A subclass is a frozen dataclass whose fields are the kind's options."""

    name: ClassVar[str]
    # The most of a run's time that goes to the target's answers. Cheap steps need more of them.
    answering_share: ClassVar[float] = 0.2
    # Whether its best checkpoint has the lowest held-out loss, not the most tokens a pass.
    selected_by_loss: ClassVar[bool] = False

    span: int = span_option(8)
    loss: str = choice_option(
        ["even", "reach"], "reach weighs each token by the chance that a draft gets so far."
    )
    rate: float = rate_option(0.02)
    rows: int = count_option(512, 1, 2**16, "The draft tokens in one step.")
    shortlist: int = count_option(4096, 1, 2**24, "The most tokens that it can draft.")

    @abstractmethod
    def networks(self, builder: NetworkBuilder) -> Mapping[str, DraftNetwork]: ...

    @abstractmethod
    def states(self, student: Student, batch: Batch) -> torch.Tensor:
        """[B, N, K, width]: the LM head's input for each token ahead, under teacher forcing."""

    def masks(self, builder: NetworkBuilder) -> Floats | None:
        return None

    def earlier_drafters(self) -> list[str]:
        """The names of those that it starts from."""
        return []

    def design(self, builder: NetworkBuilder, shortlist: Ids, ngrams: Ids) -> DrafterDesign:
        return DrafterDesign(
            kind=self.name,
            span=self.span,
            networks=dict(self.networks(builder)),
            masks=self.masks(builder),
            head=builder.head(shortlist),
            shortlist=shortlist,
            ngrams=ngrams,
        )

    def kv_layers(self, builder: NetworkBuilder) -> set[int]:
        """The layers of the target's KV cache that it attends to."""
        writing = [net for net in self.networks(builder).values() if net.head is None]
        operations = (one for net in writing for one in net.operations)
        return {one.kv_layer for one in operations if isinstance(one, op.Attend)}

    def compute_loss(self, student: Student, batch: Batch, progress: float) -> torch.Tensor:
        """`progress` goes from 0 to 1."""
        return self.token_loss(student, batch, self.states(student, batch), batch.ahead)

    def token_loss(
        self, student: Student, batch: Batch, states: torch.Tensor, wanted: torch.Tensor
    ) -> torch.Tensor:
        places = student.places(wanted)
        counted = places != BEYOND
        weights = (
            reach(batch.probabilities)
            if self.loss == "reach"
            else torch.ones_like(batch.probabilities)
        )
        losses = functional.cross_entropy(
            student.logits(states[counted]), places[counted], reduction="none"
        )
        return losses @ weights[counted] / weights[counted].sum().clamp(min=1e-6)

    def accepted(self, student: Student, batch: Batch) -> torch.Tensor:
        """[B, N]: how many tokens of its likeliest chain the target would accept."""
        return run_lengths(student.draft_tokens(self.states(student, batch)) == batch.ahead)


def reach(probabilities: torch.Tensor) -> torch.Tensor:
    """PARD-2's weights: the product of the target's probabilities for the tokens before each."""
    return functional.pad(probabilities[..., :-1], (1, 0), value=1.0).cumprod(-1)


def run_lengths(right: torch.Tensor) -> torch.Tensor:
    return right.long().cumprod(-1).sum(-1)
