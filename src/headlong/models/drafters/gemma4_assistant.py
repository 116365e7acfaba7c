"""Gemma 4's assistant: narrow layers with only queries, which attend to the target's KV cache."""

from dataclasses import replace

import numpy as np

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor
from headlong.checkpoint.weights import Weights
from headlong.models import operations as op
from headlong.models.blocks import projection, tied_pair
from headlong.models.designs import DraftNetwork
from headlong.models.drafters.config import DrafterConfig
from headlong.models.drafters.design import (
    CONTEXT,
    STEP,
    TOKENS,
    DraftTarget,
    FeatureDesign,
    TokenClusters,
)
from headlong.models.drafters.eagle3 import USUAL_SPAN
from headlong.models.gemma4 import Gemma4
from headlong.models.layers import Layers
from headlong.models.settings import divisor


class Gemma4Assistant(Gemma4):
    def __init__(self, config: DrafterConfig, weights: Weights, target: DraftTarget) -> None:
        text = {**config.layers.values, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
        super().__init__(Config(text, config.layers.where), weights)
        self.kv_layers, self.settings, self.target = 0, config.settings, target

    def add_attention(self, layers: Layers, index: int) -> None:
        """To the target's last keys of the same type, sliding or full."""
        target, attention, heads = self.target, self.attention(index), self.heads_of(index)
        slides = attention.window is not None
        alike = [a.kv_layer for a in target.attentions if (a.window is not None) == slides]
        if not alike or target.kv_shapes[max(alike)] != (heads.keys, heads.size):
            raise target.misfit("its heads do not fit this model's keys")
        # Its own position has no key, and the window does not count it.
        window = attention.window and attention.window + 1
        layers.self_attention(max(alike), replace(attention, window=window))

    def design(self) -> FeatureDesign:
        target, wide, weights = self.target, self.target.width, self.weights
        layers = Layers(target.shared(TOKENS), self.heads, wide**0.5)
        state, joined, feedback = op.Buffer(wide), op.Buffer(2 * wide), op.Buffer(wide)
        embedded, layers.hidden = layers.hidden, op.Buffer(self.width)
        before = projection(weights, 2 * wide, {"pre_projection": self.width})
        layers.add(
            *self.rope_tables.values(),
            op.Multiply(embedded.columns(), joined.columns(0, wide)),
            op.Multiply(state.columns(), joined.columns(wide)),
            op.Linear(before, joined, layers.hidden),
        )
        for index in range(self.depth):
            self.add_layer(layers, index)
        layers.normalise(self.final_norm())
        after = projection(weights, self.width, {"post_projection": wide})
        layers.add(op.Linear(after, layers.hidden, feedback))
        operations, hidden = layers.program().operations, layers.hidden
        normalised = target.final_norm(state)
        head, clusters = self._head()
        return FeatureDesign(
            kind="gemma4_assistant",
            span=USUAL_SPAN,
            networks={
                name: DraftNetwork([op.Load(state), *start, *operations], hidden, feedback=feedback)
                for name, start in ((CONTEXT, normalised), (STEP, []))
            },
            head=op.Projection((head,)),
            aux_layers=(),
            rescoring=clusters,
        )

    def _head(self) -> tuple[Tensor, TokenClusters | None]:
        settings, size = self.settings, self.target.vocabulary
        names = ["model.embed_tokens.weight", "lm_head.weight"]
        _, head = tied_pair(
            settings.with_defaults({"vocab_size": size}), self.weights, names, self.width
        )
        if not settings.flag("use_ordered_embeddings", False):
            return head, None
        count = divisor(settings.with_defaults({"num_centroids": 2048}), "num_centroids", size)
        order = self.weights.tensor("masked_embedding.token_ordering", size, dtype="I64").stored
        if not 0 <= order.min() <= order.max() < size:
            raise self.target.misfit("its clusters name tokens that this model lacks")
        tokens = np.array(order).reshape(count, -1)
        active = settings.size("centroid_intermediate_top_k", 32, count)
        centroids = self.weights.tensor("masked_embedding.centroids.weight", count, self.width)
        return centroids, TokenClusters(tokens, head.stored[tokens], active)
