"""Drafters that are small decoders, and write one token after another."""

from dataclasses import dataclass

import torch

from headlong.core import checks
from headlong.core.method import count_option
from headlong.models.designs import DraftNetwork
from headlong.speculative.trained.sorted_exits import exit_names
from headlong.training.attention import AttentionMask
from headlong.training.batches import Batch
from headlong.training.builder import NetworkBuilder
from headlong.training.kind import (
    CacheKind,
    chosen_layers,
    copied_layers,
    layers_option,
    temperature_option,
)
from headlong.training.student import Student


@dataclass(frozen=True, kw_only=True)
class StepwiseKind(CacheKind):
    def states(self, student: Student, batch: Batch) -> torch.Tensor:
        return student.run("step", AttentionMask(batch), batch.inputs)


@dataclass(frozen=True, kw_only=True)
class SmallKind(StepwiseKind):
    """FastDraft's alignment, on a few of the target's layers in place of a pre-trained model."""

    name = "small"

    temperature: float = temperature_option(1.0)
    layers: tuple[int, ...] = layers_option("The target's layers that it starts from.")

    def networks(self, builder: NetworkBuilder) -> dict[str, DraftNetwork]:
        operations = [*builder.first_layers(0), *copied_layers(builder, self.layers)]
        return {"step": DraftNetwork(operations, builder.hidden)}


@dataclass(frozen=True, kw_only=True)
class AdapterKind(StepwiseKind):
    """Kangaroo's: the target's first layers as they are, and attention without a feed-forward."""

    name = "adapter"

    exit: int = count_option(1, 0, 4096, "How many of the target's layers come before it.")

    def networks(self, builder: NetworkBuilder) -> dict[str, DraftNetwork]:
        last = builder.depth - 1
        shared = builder.first_layers(checks.integer("adapter's exit", self.exit, high=last))
        adapter = builder.copied_layer(last, feed_forward=False)
        return {"step": DraftNetwork([*shared, *adapter], builder.hidden)}


@dataclass(frozen=True, kw_only=True)
class SortedKind(CacheKind):
    """`small` with an exit after each layer, all through one head."""

    name = "sorted"

    layers: tuple[int, ...] = layers_option("The target's layers that it starts from.")

    def networks(self, builder: NetworkBuilder) -> dict[str, DraftNetwork]:
        layers = chosen_layers(builder, self.layers)
        operations, networks = builder.first_layers(0), {}
        for name, layer in zip(exit_names(len(layers)), layers, strict=True):
            operations = [*operations, *builder.copied_layer(layer)]
            networks[name] = DraftNetwork(operations, builder.hidden)
        return networks

    def states(self, student: Student, batch: Batch) -> torch.Tensor:
        return student.run(list(student.design.networks)[-1], AttentionMask(batch), batch.inputs)

    def compute_loss(self, student: Student, batch: Batch, progress: float) -> torch.Tensor:
        exits = student.run_nested(AttentionMask(batch), batch.inputs)
        losses = [
            self.token_loss(student, batch, student.logits(states), batch.ahead, progress)
            for states in exits
        ]
        return torch.stack(losses).mean()
