"""Drafters that are small decoders, and write one token after another."""

from dataclasses import dataclass

import torch

from headlong.core import checks
from headlong.core.method import count_option
from headlong.models.designs import DraftNetwork
from headlong.training.batches import Batch
from headlong.training.kind import Kind, chosen_layers, layers_option, spread_layers
from headlong.training.materials import Materials
from headlong.training.student import AttentionMask, Student


@dataclass(frozen=True, kw_only=True)
class StepwiseKind(Kind):
    def states(self, student: Student, batch: Batch) -> torch.Tensor:
        return student.run("step", AttentionMask(batch), batch.inputs)


@dataclass(frozen=True, kw_only=True)
class SmallKind(StepwiseKind):
    """FastDraft's alignment, on a few of the target's layers in place of a pre-trained model."""

    name = "small"

    layers: tuple[int, ...] = layers_option("The target's layers that it starts from.")

    def networks(self, materials: Materials) -> dict[str, DraftNetwork]:
        depth, operations = materials.depth, materials.first_layers(0)
        for layer in chosen_layers(self.layers, spread_layers(depth), depth):
            operations += materials.copied_layer(layer)
        return {"step": DraftNetwork(operations, materials.hidden)}


@dataclass(frozen=True, kw_only=True)
class AdapterKind(StepwiseKind):
    """Kangaroo's: the target's first layers as they are, and attention without a feed-forward."""

    name = "adapter"

    exit: int = count_option(1, 0, 4096, "How many of the target's layers come before it.")

    def networks(self, materials: Materials) -> dict[str, DraftNetwork]:
        last = materials.depth - 1
        shared = materials.first_layers(checks.integer("adapter's exit", self.exit, high=last))
        adapter = materials.copied_layer(last, feed_forward=False)
        return {"step": DraftNetwork([*shared, *adapter], materials.hidden)}
