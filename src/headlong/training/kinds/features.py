"""EAGLE-3 and DFlash, which read the target's hidden states and keep a KV cache of their own."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch.nn import functional

from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.core.method import choice_option, count_option, number_option
from headlong.models.designs import MAX_SPAN
from headlong.models.drafters.design import BLOCK, CONTEXT, STEP, FeatureDesign, MarkovHead
from headlong.training.attention import AttentionMask
from headlong.training.batches import BEYOND, Batch
from headlong.training.builder import NetworkBuilder
from headlong.training.kind import (
    Ids,
    Kind,
    layers_option,
    rate_option,
    rows_option,
    shortlist_option,
    span_option,
    temperature_option,
    weighting_option,
)
from headlong.training.losses import TokenLosses
from headlong.training.recording import Recorded
from headlong.training.speculators import WINDOW, SpeculatorStudent, layer_config
from headlong.training.student import Student


@dataclass(frozen=True, kw_only=True)
class FeatureKind(Kind):
    answering_share = 0.35
    # The anchors of one example share its context's keys and values.
    max_anchors = 64

    loss: str = weighting_option("decay")
    temperature: float = temperature_option(0.5)
    rate: float = rate_option(0.08)
    rows: int = rows_option(768)
    shortlist: int = shortlist_option(8192)
    reads: tuple[int, ...] = layers_option("The layers whose outputs it reads; 0 embeds.", low=0)
    cross: tuple[int, ...] = layers_option(
        "The layers of the target's KV cache that it also attends to; 0 for none.", low=0
    )

    @abstractmethod
    def settings(self, builder: NetworkBuilder, shortlist: Ids) -> dict[str, object]:
        """Those of its config that are particular to it."""

    @abstractmethod
    def residual(self, builder: NetworkBuilder) -> float:
        """The size of the hidden state before the first block."""

    def aux_layers(self, depth: int) -> tuple[int, ...]:
        # The last output would have the prompt's rows go through all of the last layer.
        usual = sorted({depth // 2, 5 * depth // 6, depth - 1})
        return tuple(
            checks.integer("A layer of this model", n, 0, depth) for n in self.reads or usual
        )

    def variant(self, builder: NetworkBuilder) -> dict[str, object]:
        """Without the source, a drafter for an encoder-decoder could only guess."""
        count = len(builder.target.kv_shapes)
        usual = (
            [max(1, 2 * count // 3), max(1, 5 * count // 6)] if builder.target.has_encoder else []
        )
        layers = [
            checks.integer("A KV layer of this model", n, 0, count) for n in self.cross or usual
        ]
        return {"cross": sorted({n - 1 for n in layers if n})} if any(layers) else {}

    def recorded(self, builder: NetworkBuilder) -> Recorded:
        crossed = cast("list[int]", self.variant(builder).get("cross", []))
        return Recorded(frozenset(crossed), self.aux_layers(builder.depth), WINDOW)

    def student(
        self,
        builder: NetworkBuilder,
        shortlist: Ids,
        ngrams: Ids,
        device: torch.device,
        dtype: torch.dtype,
    ) -> Student:
        settings = self.settings(builder, shortlist)
        if variant := self.variant(builder):
            settings["variant"] = variant
        return SpeculatorStudent(
            builder, settings, shortlist, self.residual(builder), device, dtype
        )


@dataclass(frozen=True, kw_only=True)
class Eagle3Kind(FeatureKind):
    """With training-time test: each step takes the drafter's own state, and the true token."""

    name = "eagle3"

    span: int = span_option(3)
    step: str = choice_option(
        ["state", "token", "trigram", "cosine"], "What a drafted token's row is made of."
    )
    fusion: str = choice_option(["linear", "attention"], "How the layers' states are combined.")
    experts: int = count_option(1, 1, 2, "The experts in its feed-forward block.")
    regress: float = number_option(0.0, 0.0, 100.0, "The weight of a loss on hidden states.")

    def __post_init__(self) -> None:
        if self.fusion == "attention" and (self.step == "trigram" or len(self.reads) not in (0, 2)):
            raise HeadlongError("fusion=attention reads two layers, and goes with no trigrams.")

    def aux_layers(self, depth: int) -> tuple[int, ...]:
        layers = super().aux_layers(depth)
        if self.fusion == "attention":
            return layers[0], layers[-1]
        return (0, *filter(None, layers)) if self.step == "trigram" else layers

    def variant(self, builder: NetworkBuilder) -> dict[str, object]:
        own = {name: getattr(self, name) for name in ("step", "fusion", "experts")}
        changed = {name: one for name, one in own.items() if one != getattr(Eagle3Kind, name)}
        return super().variant(builder) | changed

    def residual(self, builder: NetworkBuilder) -> float:
        return 1.0

    def settings(self, builder: NetworkBuilder, shortlist: Ids) -> dict[str, object]:
        return {
            "kind": "eagle3",
            "architectures": ["Eagle3DraftModel"],
            "transformer_layer_config": layer_config(builder, "llama", 1),
            "eagle_aux_hidden_state_layer_ids": list(self.aux_layers(builder.depth)),
            "norm_before_residual": True,
        }

    def states(self, student: Student, batch: Batch) -> torch.Tensor:
        # A row stands where its hidden state does: one before its token.
        mask = AttentionMask(batch, own=student.context(CONTEXT, batch), lag=1)
        newest = (batch.cached - 1 - batch.start)[..., None].expand(-1, -1, batch.aux.shape[-1])
        vectors: torch.Tensor | None = batch.aux.gather(1, newest)[:, :, None]
        states = []
        for step, tokens in enumerate(torch.split(batch.inputs, 1, -1)):
            states.append(student.run(STEP if step else CONTEXT, mask, tokens, vectors))
            vectors = mask.feedback
        return torch.cat(states, 2)

    def compute_loss(self, student: Student, batch: Batch, progress: float) -> torch.Tensor:
        states = self.states(student, batch)
        loss = self.token_loss(student, batch, student.logits(states), batch.ahead, progress)
        if not self.regress:
            return loss
        written = batch.ahead != BEYOND
        ours, theirs = (
            functional.rms_norm(one[written].float(), [one.shape[-1]])
            for one in (states, batch.ahead_states)
        )
        return loss + self.regress * functional.smooth_l1_loss(ours, theirs)


@dataclass(frozen=True, kw_only=True)
class DFlashKind(FeatureKind):
    """With a Markov head, it is DSpark."""

    name = "dflash"

    span: int = count_option(6, 2, MAX_SPAN - 1, "How many tokens ahead it learns to draft.")
    depth: int = count_option(1, 1, 16, "Its layers.")
    markov: int = count_option(64, 0, 1024, "The rank of its Markov head; 0 for no DSpark heads.")

    def residual(self, builder: NetworkBuilder) -> float:
        tokens = range(0, builder.target.vocabulary, max(1, builder.target.vocabulary // 256))
        return float(builder.target.embeddings(tokens).std())

    def settings(self, builder: NetworkBuilder, shortlist: Ids) -> dict[str, object]:
        unlisted = np.setdiff1d(np.arange(builder.target.vocabulary), shortlist)
        settings = {
            "kind": "dspark" if self.markov else "dflash",
            "architectures": ["DSparkDraftModel" if self.markov else "DFlashDraftModel"],
            "transformer_layer_config": layer_config(builder, "qwen3", self.depth),
            "aux_hidden_state_layer_ids": list(self.aux_layers(builder.depth)),
            "block_size": self.span + (not self.markov),
            "sample_from_anchor": bool(self.markov),
            "sliding_window_non_causal": True,
            "mask_token_id": int(unlisted.max(initial=0)),
        }
        return settings | ({"markov_rank": self.markov} if self.markov else {})

    def states(self, student: Student, batch: Batch) -> torch.Tensor:
        design = cast("FeatureDesign", student.design)
        mask = AttentionMask(batch, bidirectional=True, own=student.context(CONTEXT, batch))
        masks = 0, design.block_size - 1
        tokens = functional.pad(batch.uncached[..., None], masks, value=design.mask_token)
        return student.run(BLOCK, mask, tokens)[:, :, design.first_prediction :]

    def logits(self, student: Student, batch: Batch) -> torch.Tensor:
        return _with_heads(student, batch, self.states(student, batch))[0]

    def compute_loss(self, student: Student, batch: Batch, progress: float) -> torch.Tensor:
        logits, confidence = _with_heads(student, batch, self.states(student, batch))
        losses = TokenLosses(student, batch, logits, batch.ahead)
        loss = losses.total(self.loss, self.temperature, progress)
        if confidence is None:
            return loss
        errors = functional.binary_cross_entropy_with_logits(
            confidence, losses.overlap(), reduction="none"
        )
        return loss + (errors * losses.weights(self.loss, progress)).sum()


def _with_heads(
    student: Student, batch: Batch, states: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The logits of the tokens, and those of the confidence."""
    design, logits = cast("FeatureDesign", student.design), student.logits(states)
    if not isinstance(markov := design.rescoring, MarkovHead) or design.confidence is None:
        return logits, None
    previous = functional.embedding(batch.inputs, student.tensor(markov.previous))
    following = student.tensor(markov.following).to(logits.dtype)
    logits = logits + functional.linear(previous.to(logits.dtype), following)
    weights, bias = map(student.tensor, (design.confidence.weights, design.confidence.bias))
    return logits, functional.linear(torch.cat([states, previous], -1), weights, bias)[..., 0]
