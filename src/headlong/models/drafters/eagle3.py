"""EAGLE-3: one layer over a hidden state and the next token, which feeds its output back."""

from dataclasses import replace

from headlong.checkpoint.weights import Weights
from headlong.models import operations as op
from headlong.models.blocks import projection
from headlong.models.designs import DraftNetwork
from headlong.models.drafters.config import DrafterConfig
from headlong.models.drafters.design import CONTEXT, STEP, DraftTarget, FeatureDesign
from headlong.models.drafters.layers import DrafterLayers
from headlong.models.layers import Layers

# How far a published one drafts at most. Its config does not say.
USUAL_SPAN = 8


class Eagle3(DrafterLayers):
    def __init__(self, config: DrafterConfig, weights: Weights, target: DraftTarget) -> None:
        super().__init__(config, weights, target)
        self.aux_layers = config.aux_layers(target, (2, target.depth // 2, target.depth - 3))
        self.embedding = self.table()
        self.feeds_back_normalised = self.settings.flag("norm_output", False)

    def design(self) -> FeatureDesign:
        norm = None if self.feeds_back_normalised else self.final_norm()
        return FeatureDesign(
            kind="eagle3",
            span=USUAL_SPAN,
            networks={CONTEXT: self.network(first=True), STEP: self.network(first=False)},
            head=op.Projection((self.head_weights(),), norm),
            shortlist=self.shortlist(),
            aux_layers=self.aux_layers,
            kv_shapes=self.kv_shapes,
            window=self.widest_window(),
        )

    def network(self, *, first: bool) -> DraftNetwork:
        layers, embedded = self.start()
        if first:
            layers.add(op.Load(states := op.Buffer(len(self.aux_layers) * self.target.width)))
            self.add_fusion(layers, states)
        else:
            layers.add(op.Load(layers.hidden))
        self.add_layers(layers, embedded)
        self.finish(layers)
        return DraftNetwork(layers.program().operations, layers.hidden, feedback=layers.hidden)

    def start(self) -> tuple[Layers, op.Buffer]:
        """With the embeddings, and a hidden state that is yet to be written."""
        layers = Layers(self.embedding, self.heads)
        embedded, layers.hidden = layers.hidden, op.Buffer(self.width)
        crossing = self.rope_of_target()
        layers.add(*self.rope_tables.values(), *crossing)
        layers.lasting += [table.out for table in crossing]
        return layers, embedded

    def add_fusion(self, layers: Layers, states: op.Buffer) -> None:
        width = self.target.width
        if self.settings.flag("norm_before_fc", False):
            layers.add(op.Normalise(self.norm_named("input_norm", states.width), states, states))
        for part in range(states.width // width) if self.settings.flag("fc_norm", False) else ():
            norm = self.norm_named(f"fc_norm.{part}", width)
            layers.add(op.Normalise(norm, states, states, offset=part * width))
        layers.add(op.Linear(self.linear("fc", states.width, self.width), states, layers.hidden))

    def add_layers(self, layers: Layers, embedded: op.Buffer) -> None:
        for index in range(self.depth):
            attention = self.attention(index)
            if self.joins(index):
                attention = replace(attention, source=self._joined(layers, embedded, index))
            last = index == self.depth - 1
            layers.self_attention(self.first_kv_layer + index, attention, last=last)
            self.add_cross_attention(layers, index)
            self.add_feed_forward(layers, index)

    def finish(self, layers: Layers) -> None:
        layers.normalise(self.final_norm() if self.feeds_back_normalised else None)

    def joins(self, index: int) -> bool:
        """Whether the layer reads the embedding beside the hidden state. All of DeepSpec's do."""
        return index == 0 or self.weights.has(self.name(index, "hidden_norm.weight"))

    def attention_inputs(self, index: int, norm: op.Norm | None, bias: bool) -> op.Projection:
        if not self.joins(index):
            return super().attention_inputs(index, norm, bias)
        parts = {self.name(index, f"self_attn.{name}"): n for name, n in self.parts(index).items()}
        return projection(self.weights, 2 * self.width, parts, bias=bias)

    def _joined(self, layers: Layers, embedded: op.Buffer, index: int) -> op.Buffer:
        joined, hidden = layers.buffer("joined", 2 * self.width), layers.hidden
        in_place = self.settings.flag("norm_before_residual", False)
        normalised = hidden if in_place else layers.buffer("normalised", self.width)
        layers.add(
            op.Normalise(self.norm(index, "input_layernorm"), embedded, joined),
            op.Normalise(self.norm(index, "hidden_norm"), hidden, normalised),
            op.Multiply(normalised.columns(), joined.columns(self.width)),
        )
        return joined
