"""What EAGLE-3 and DFlash have in common: Llama's layers, embeddings and an LM head."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from headlong.checkpoint.tensors import Tensor, widen
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongError, brief
from headlong.models import operations as op
from headlong.models.blocks import projection
from headlong.models.drafters.config import DrafterConfig
from headlong.models.drafters.design import HEAD, TOKENS, DraftTarget
from headlong.models.layers import Layers
from headlong.models.llama import Llama
from headlong.models.rotary import rope_table
from headlong.models.settings import integers

_COMPARED_TOKENS = 64
# The cosine between stored embeddings and the target's: above the first they are a copy, which the
# target may hold quantized, and below the second they are no fine-tune of it either.
_SAME, _RELATED = 0.99, 0.5


class DrafterLayers(Llama):
    def __init__(self, config: DrafterConfig, weights: Weights, target: DraftTarget) -> None:
        family = config.layers.text("model_type", "qwen3")
        if family not in ("llama", "qwen3"):
            raise HeadlongError(
                f"{target.name} has layers of the type {brief(family)}, and a drafter's must be "
                "llama or qwen3."
            )
        self.normalises_heads = family == "qwen3" or config.kind != "eagle3"
        self.usual_head_size = 128 * (family == "qwen3")
        super().__init__(config.layers, weights)
        self.drafter, self.settings, self.target = config, config.settings, target
        # What `headlong train` may add to the published network.
        self.variant = self.settings.section("variant")
        self.first_kv_layer = len(target.kv_shapes)

    @property
    def kv_shapes(self) -> list[op.KVShape]:
        return [op.KVShape(self.heads.keys, self.heads.size)] * self.depth

    def window(self) -> int | None:
        return self.config.optional_size("sliding_window", None)

    def slides(self, index: int) -> bool:
        return False

    def widest_window(self) -> int | None:
        return None if None in self.windows else self.window()

    def rope(self, sliding: bool, head_size: int) -> op.RopeTable:
        return rope_table(self.config, head_size, partial=True)

    def linear(self, name: str, inputs: int, outputs: int) -> op.Projection:
        return projection(self.weights, inputs, {name: outputs})

    def table(self) -> Tensor:
        """The target's embeddings serve in place of a copy of them."""
        target, name = self.target, "embed_tokens.weight"
        if not self.weights.has(name):
            target.require("numbers in an embedding", self.width, target.width)
            return target.shared(TOKENS)
        own = self.weights.tensor(name, target.vocabulary, self.width)
        if self.width != target.width:
            return own
        tokens = range(0, target.vocabulary, max(1, target.vocabulary // _COMPARED_TOKENS))
        ours, theirs = widen(own.stored[tokens]).ravel(), target.embeddings(tokens).ravel()
        cosine = ours @ theirs / max(1e-30, float(np.linalg.norm(ours) * np.linalg.norm(theirs)))
        frozen = self.drafter.is_speculators or self.settings.has("num_target_layers")
        if cosine < _RELATED and frozen and not self.settings.flag("embed_requires_grad", False):
            raise target.misfit("its copy of the embeddings is not this model's")
        return target.shared(TOKENS) if cosine > _SAME else own

    def shortlist(self) -> npt.NDArray[np.int32]:
        """Empty if it has the whole vocabulary."""
        vocabulary = self.target.vocabulary
        if (size := self.settings.size("draft_vocab_size", vocabulary)) == vocabulary:
            return np.zeros(0, np.int32)
        tokens = np.arange(size) + self.weights.tensor("d2t", size, dtype="I64").stored
        if not 0 <= tokens.min() <= tokens.max() < vocabulary:
            raise self.target.misfit("its d2t names tokens that this model lacks")
        return tokens.astype(np.int32)

    def head_weights(self) -> Tensor:
        size = self.settings.size("draft_vocab_size", self.target.vocabulary)
        if size != self.target.vocabulary or self.weights.has("lm_head.weight"):
            return self.weights.tensor("lm_head.weight", size, self.width)
        self.target.require("inputs of the LM head", self.width, self.target.width)
        return self.target.shared(HEAD)

    def rope_of_target(self) -> list[op.RopeTable]:
        """Those that its cross-attention needs."""
        tables = filter(None, map(self._target_rope, integers(self.variant, "cross")))
        return list({table.out: table for table in tables}.values())

    def add_cross_attention(self, layers: Layers, index: int) -> None:
        """To the target's own keys and values: those of its encoder's output, if it has one."""
        target = self.target
        for number, kv_layer in enumerate(integers(self.variant, "cross")):
            if kv_layer >= len(target.kv_shapes):
                raise target.misfit(f"it attends to KV layer {kv_layer}, which this model lacks")
            count = next(one.heads for one in target.attentions if one.kv_layer == kv_layer)
            size, name = target.kv_shapes[kv_layer].size, self.name(index, f"cross_attn.{number}")
            inputs = self.linear(f"{name}.q_proj", self.width, count * size)
            queries = layers.project(
                replace(inputs, norm=self.norm_named(f"{name}.norm", self.width))
            )
            if table := self._target_rope(kv_layer):
                head_size = None if table.out.width == size else size
                layers.add(op.Rope(queries, count, table.out, head_size))
            mixed = layers.buffer("attended", count * size)
            layers.add(op.Attend(queries, mixed, kv_layer, count, size**-0.5, cross=True))
            # The sizes of the targets' values differ a hundredfold.
            norm = self.norm_named(f"{name}.o_norm", mixed.width)
            output = self.linear(f"{name}.o_proj", mixed.width, self.width)
            layers.residual(replace(output, norm=norm), mixed)

    def _target_rope(self, kv_layer: int) -> op.RopeTable | None:
        """That with which the target rotates this layer's keys."""
        decoder = self.target.decoder
        for before, one in pairwise(decoder):
            if isinstance(one, op.StoreKV) and one.kv_layer == kv_layer:
                if self.target.has_encoder or not isinstance(before, op.Rope):
                    return None
                tables = (table for table in decoder if isinstance(table, op.RopeTable))
                return next(table for table in tables if table.out is before.angles)
        return None
