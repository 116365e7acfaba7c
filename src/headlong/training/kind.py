"""What a kind of drafter must say: how it is built, and what it drafts at an anchor."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import numpy.typing as npt
import torch

from headlong.core import checks
from headlong.core.batch import Floats
from headlong.core.method import choice_option, count_option, number_option
from headlong.models import operations as op
from headlong.models.designs import MAX_SPAN, DrafterDesign, DraftNetwork
from headlong.training.batches import Batch
from headlong.training.builder import NetworkBuilder
from headlong.training.losses import WEIGHTINGS, TokenLosses
from headlong.training.recording import Recorded
from headlong.training.student import Student

Ids = npt.NDArray[np.int32]


def span_option(default: int) -> int:
    return count_option(default, 2, MAX_SPAN, "How many tokens ahead it learns to draft.")


def rate_option(default: float) -> float:
    return number_option(
        default, 0.0, 1.0, "The peak learning rate, as a share of each weight's size."
    )


def weighting_option(default: str) -> str:
    others = [one for one in WEIGHTINGS if one != default]
    return choice_option([default, *others], "How much each token ahead counts.")


def temperature_option(default: float) -> float:
    return number_option(
        default, 0.0, 2.0, "Of the target's distributions that it learns; 0 for just its tokens."
    )


def rows_option(default: int) -> int:
    return count_option(default, 1, 2**16, "The draft tokens in one step.")


def shortlist_option(default: int) -> int:
    return count_option(default, 1, 2**24, "The most tokens that it can draft.")


def layers_option(description: str, low: int = 1) -> tuple[int, ...]:
    def read(name: str, text: str) -> tuple[int, ...]:
        numbers = [int(n) if n.isdecimal() and len(n) < 10 else n for n in text.split("+")]
        layers = tuple(checks.integer(f"Each of {name}", number, low=low) for number in numbers)
        if len(set(layers)) < len(layers):
            raise checks.refuse(name, "different layers", text)
        return layers

    return field(default=(), metadata={"read": read, "description": description})


def chosen_layers(
    builder: NetworkBuilder, given: tuple[int, ...], usual: list[int] | None = None
) -> list[int]:
    """Options count layers from 1."""
    depth = builder.depth
    # The first reads the embeddings as the target does, and the late ones' keys say the most.
    usual = usual or [0, 2 * depth // 3 - 1, 5 * depth // 6 - 1]
    layers = [checks.integer("A layer of this model", layer, 1, depth) - 1 for layer in given]
    return layers or sorted({min(max(layer, 0), depth - 1) for layer in usual})


def copied_layers(
    builder: NetworkBuilder, given: tuple[int, ...], usual: list[int] | None = None
) -> list[op.Operation]:
    layers = chosen_layers(builder, given, usual)
    return [operation for layer in layers for operation in builder.copied_layer(layer)]


@dataclass(frozen=True, kw_only=True)
class Kind(ABC):
    """A subclass is a frozen dataclass whose fields are the kind's options."""

    name: ClassVar[str]
    # The most of a run's time that goes to the target's answers. Cheap steps need more of them.
    answering_share: ClassVar[float] = 0.2
    # Whether its best checkpoint has the lowest held-out loss, not the most tokens a pass.
    selected_by_loss: ClassVar[bool] = False
    # The anchors of one example share the cost of fetching its keys, but teach much the same.
    max_anchors: ClassVar[int] = 8

    span: int = span_option(8)
    loss: str = weighting_option("even")
    temperature: float = temperature_option(0.0)
    rate: float = rate_option(0.02)
    rows: int = rows_option(512)
    shortlist: int = shortlist_option(4096)

    @abstractmethod
    def recorded(self, builder: NetworkBuilder) -> Recorded:
        """What it needs of the target's answers."""

    @abstractmethod
    def student(
        self,
        builder: NetworkBuilder,
        shortlist: Ids,
        ngrams: Ids,
        device: torch.device,
        dtype: torch.dtype,
    ) -> Student: ...

    @abstractmethod
    def states(self, student: Student, batch: Batch) -> torch.Tensor:
        """[B, N, K, width]: the LM head's input for each token ahead, under teacher forcing."""

    def earlier_drafters(self) -> list[str]:
        """The names of those that it starts from."""
        return []

    def logits(self, student: Student, batch: Batch) -> torch.Tensor:
        return student.logits(self.states(student, batch))

    def compute_loss(self, student: Student, batch: Batch, progress: float) -> torch.Tensor:
        """`progress` goes from 0 to 1."""
        return self.token_loss(student, batch, self.logits(student, batch), batch.ahead, progress)

    def token_loss(
        self,
        student: Student,
        batch: Batch,
        logits: torch.Tensor,
        wanted: torch.Tensor,
        progress: float,
    ) -> torch.Tensor:
        losses = TokenLosses(student, batch, logits, wanted)
        return losses.total(self.loss, self.temperature, progress)

    def accepted(self, student: Student, batch: Batch) -> torch.Tensor:
        """[B, N]: how many tokens of its likeliest chain the target would accept."""
        return run_lengths(student.best_tokens(self.logits(student, batch)) == batch.ahead)


@dataclass(frozen=True, kw_only=True)
class CacheKind(Kind):
    """It has no KV cache but the target's, and is stored as its operations."""

    @abstractmethod
    def networks(self, builder: NetworkBuilder) -> Mapping[str, DraftNetwork]: ...

    def masks(self, builder: NetworkBuilder) -> Floats | None:
        return None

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

    def recorded(self, builder: NetworkBuilder) -> Recorded:
        writing = [net for net in self.networks(builder).values() if net.head is None]
        operations = (one for net in writing for one in net.operations)
        return Recorded(frozenset(one.kv_layer for one in operations if isinstance(one, op.Attend)))

    def student(
        self,
        builder: NetworkBuilder,
        shortlist: Ids,
        ngrams: Ids,
        device: torch.device,
        dtype: torch.dtype,
    ) -> Student:
        return Student(self.design(builder, shortlist, ngrams), builder.heads, device, dtype)


def run_lengths(right: torch.Tensor) -> torch.Tensor:
    return right.long().cumprod(-1).sum(-1)
