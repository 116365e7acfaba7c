"""Drafters that start from the hidden state that gave the last token."""

from dataclasses import dataclass

import numpy as np
import torch

from headlong.core.method import count_option
from headlong.models import operations as op
from headlong.models.designs import MAX_SPAN, DraftNetwork
from headlong.speculative.trained.loaded import SERIAL
from headlong.training.attention import AttentionMask
from headlong.training.batches import Batch
from headlong.training.builder import NetworkBuilder, matrix
from headlong.training.kind import CacheKind, copied_layers, layers_option, span_option
from headlong.training.student import Student


def _parallel_heads(
    builder: NetworkBuilder, opening: list[op.Operation], count: int
) -> DraftNetwork:
    """One feed-forward layer with an output for each token, each added to the hidden state."""
    state, width = builder.hidden, builder.width
    out, copies = op.Buffer(count * width), np.tile(np.eye(width, dtype=np.float32), (count, 1))
    residual = op.Linear(op.Projection((matrix(copies),)), state, out)
    return DraftNetwork(
        [*opening, residual, *builder.feed_forward(state, 2 * width, out)], out, count
    )


@dataclass(frozen=True, kw_only=True)
class HeadsKind(CacheKind):
    """Blockwise parallel decoding."""

    name = "heads"
    answering_share = 0.5

    span: int = span_option(4)

    def networks(self, builder: NetworkBuilder) -> dict[str, DraftNetwork]:
        return {"heads": _parallel_heads(builder, [op.Load(builder.hidden)], self.span)}

    def states(self, student: Student, batch: Batch) -> torch.Tensor:
        return student.run(
            "heads", AttentionMask(batch), batch.inputs[..., :1], batch.states[:, :, None]
        )


@dataclass(frozen=True, kw_only=True)
class MlpKind(CacheKind):
    """Each stage takes the state of the one before, and the token that was drafted from it."""

    name = "mlp"
    answering_share = 0.5

    span: int = span_option(4)

    def networks(self, builder: NetworkBuilder) -> dict[str, DraftNetwork]:
        state, inner = builder.hidden, 2 * builder.width
        return {
            f"stage{stage}": DraftNetwork(
                [*builder.fusion(state), *builder.feed_forward(state, inner, state)], state
            )
            for stage in range(self.span)
        }

    def states(self, student: Student, batch: Batch) -> torch.Tensor:
        return torch.cat(_in_turn(student, batch, [f"stage{n}" for n in range(self.span)]), 2)


@dataclass(frozen=True, kw_only=True)
class HybridKind(CacheKind):
    """Gumiho: a transformer writes two tokens in turn, and parallel heads draft the rest."""

    name = "hybrid"

    span: int = count_option(6, SERIAL + 1, MAX_SPAN, "How many tokens ahead it learns to draft.")
    layers: tuple[int, ...] = layers_option("The target's layers that its transformer starts from.")

    def networks(self, builder: NetworkBuilder) -> dict[str, DraftNetwork]:
        state, depth = builder.hidden, builder.depth
        serial = [*builder.fusion(state), *builder.rope_tables()]
        serial += copied_layers(builder, self.layers, [depth - 2, depth - 1])
        heads = _parallel_heads(builder, builder.fusion(state, SERIAL), self.span - SERIAL)
        return {"serial": DraftNetwork(serial, state), "heads": heads}

    def states(self, student: Student, batch: Batch) -> torch.Tensor:
        serial = _in_turn(student, batch, ["serial"] * SERIAL)
        token = batch.inputs[..., SERIAL : SERIAL + 1]
        parallel = student.run("heads", AttentionMask(batch), token, torch.cat(serial, -1))
        return torch.cat([*serial, parallel], 2)


def _in_turn(student: Student, batch: Batch, networks: list[str]) -> list[torch.Tensor]:
    mask, tokens, states = AttentionMask(batch), batch.inputs, [batch.states[:, :, None]]
    for step, network in enumerate(networks):
        states.append(student.run(network, mask, tokens[..., step : step + 1], states[-1]))
    return states[1:]
