"""DFlash fills a block of masks in one pass. DSpark and DFlash 2 then rescore from the left."""

from dataclasses import replace

import numpy as np

from headlong.checkpoint.tensors import Stored
from headlong.core import checks
from headlong.core.batch import Floats
from headlong.models import operations as op
from headlong.models.blocks import projection
from headlong.models.designs import MAX_SPAN, DraftNetwork
from headlong.models.drafters.design import (
    BLOCK,
    CONTEXT,
    CandidateSelector,
    ConfidenceHead,
    FeatureDesign,
    MarkovHead,
)
from headlong.models.drafters.layers import DrafterLayers
from headlong.models.layers import Attention, Layers
from headlong.models.settings import divisor, optional_number

_MAX_TAPS = 8
# A score that leaves a key no weight, and is finite in every precision.
_UNSEEN = -1e9


class DFlash(DrafterLayers):
    @property
    def block_size(self) -> int:
        usual = 8 if self.drafter.is_speculators else 16
        return self.settings.size("block_size", usual, high=MAX_SPAN)

    def design(self) -> FeatureDesign:
        settings, kind, target = self.settings, self.drafter.kind, self.target
        aux_layers, shortlist = self.drafter.aux_layers(target), self.shortlist()
        first = int(not settings.flag("sample_from_anchor", kind == "dspark"))
        mask = checks.integer(
            f"'mask_token_id' in {settings.where}",
            settings.token("mask_token_id"),
            high=target.vocabulary - 1,
        )
        markov = self.markov_head(len(shortlist) or target.vocabulary) if kind == "dspark" else None
        scale = settings.number("output_multiplier", 1.0)
        return FeatureDesign(
            kind=kind,
            span=checks.integer("The tokens in a block", self.block_size - first, low=1),
            networks={CONTEXT: self.context(len(aux_layers)), BLOCK: self.block()},
            head=op.Projection((self.head_weights(),), scale=scale),
            shortlist=shortlist,
            aux_layers=aux_layers,
            kv_shapes=self.kv_shapes,
            window=self.widest_window(),
            block_size=self.block_size,
            mask_token=mask,
            first_prediction=first,
            rescoring=self.selector() if kind == "dflash2" else markov,
            confidence=self.confidence_head(markov) if kind == "dspark" else None,
        )

    def context(self, count: int) -> DraftNetwork:
        """Every layer takes its keys and values from the same projection of the target's states."""
        heads, states = self.heads, op.Buffer(count * self.target.width)
        hidden, stored = op.Buffer(self.width), op.Buffer(2 * heads.keys * heads.size)
        operations: list[op.Operation] = [
            op.Load(states),
            op.Linear(self.linear("fc", states.width, self.width), states, hidden),
            op.Normalise(self.norm_named("hidden_norm", self.width), hidden, hidden),
            *self.rope_tables.values(),
        ]
        for index in range(self.depth):
            attention = self.attention(index)
            assert attention.angles is not None
            parts = {self.name(index, f"self_attn.{n}_proj"): stored.width // 2 for n in "kv"}
            layer = projection(self.weights, self.width, parts, bias=self.attention_biases()[0])
            size = None if attention.angles.width == heads.size else heads.size
            operations += [
                op.Linear(layer, hidden, stored),
                op.Normalise(attention.norms[1], stored, stored, groups=heads.keys),
                op.Rope(stored, heads.keys, attention.angles, size),
                op.StoreKV(stored, 0, self.first_kv_layer + index),
            ]
        return DraftNetwork(operations, hidden)

    def block(self) -> DraftNetwork:
        layers = Layers(self.table(), self.heads, self.settings.number("input_embedding_scale", 1))
        layers.add(*self.rope_tables.values(), *self.rope_of_target())
        for index in range(self.depth):
            if self.drafter.kind == "dflash2":
                self._add_convolved_layer(layers, index)
                continue
            layers.self_attention(self.first_kv_layer + index, self.attention(index))
            self.add_cross_attention(layers, index)
            self.add_feed_forward(layers, index)
        layers.normalise(self.final_norm())
        return DraftNetwork(layers.program().operations, layers.hidden)

    def attention(self, index: int) -> Attention:
        """A pass lets the block's rows see each other, so a causal layer hides those ahead."""
        attention, settings = super().attention(index), self.settings
        causal = slides = attention.window is not None
        if self.drafter.is_speculators:
            causal &= not settings.flag("sliding_window_non_causal", self.drafter.kind == "dflash2")
        else:
            causal = settings.flag("is_causal", slides)
        hiding = np.tile(np.array([0, 0, _UNSEEN], np.float32), (self.heads.queries, 1))
        # The window ends with the block, and `speculators` counts it back from the anchor.
        window = attention.window and attention.window + self.block_size
        return replace(attention, window=window, distance_bias=hiding if causal else None)

    def _add_convolved_layer(self, layers: Layers, index: int) -> None:
        attention, branch = self.attention(index), layers.buffer("branch", self.width)
        source, after = self._convolved(layers, index, "attention_conv", "input_layernorm", branch)
        inputs = replace(attention.inputs, norm=None)
        attention = replace(attention, inputs=inputs, source=source, out=branch)
        layers.self_attention(self.first_kv_layer + index, attention)
        layers.add(after)
        norm = "post_attention_layernorm"
        source, after = self._convolved(layers, index, "mlp_conv", norm, branch)
        up, down = self.mlp(index, "mlp", self.mlp_size(index), None)
        layers.add(op.Linear(down, layers.project(up, source), branch), after)

    def _convolved(
        self, layers: Layers, index: int, module: str, norm: str, branch: op.Buffer
    ) -> tuple[op.Buffer, op.ConvolveBlock]:
        """A sublayer's input, and what adds its output in `branch` to the hidden state."""
        settings = self.settings.with_defaults({"conv_group_size": 16})
        taps, name = settings.size("conv_kernel_size", 2, _MAX_TAPS), self.name(index, module)
        side = taps * self.width // divisor(settings, "conv_group_size", self.width)
        before, after = self.weights.floats(f"{name}.base_kernel", 2, taps, self.width)
        normalised, source = (layers.buffer(role, self.width) for role in ("normalised", "source"))
        layers.add(op.Normalise(self.norm(index, norm), layers.hidden, normalised))
        layer = self.linear(f"{name}.kernel_projection", self.width, 2 * side)
        corrections, block = layers.project(layer, normalised, "corrections"), self.block_size
        layers.add(
            op.ConvolveBlock(normalised, source, before, corrections.columns(0, side), block)
        )
        return source, op.ConvolveBlock(
            branch, layers.hidden, after, corrections.columns(side), block, add_to_out=True
        )

    def markov_head(self, rows: int) -> MarkovHead | None:
        if not (rank := self.settings.token("markov_rank", 256)):
            return None
        shapes = {
            "vanilla": None,
            "gated": ("gate_proj", rank, self.width + rank),
            "rnn": ("joint_proj", 3 * rank, self.width + 2 * rank),
        }
        kind = self.settings.text("markov_head_type", "vanilla")
        mixing: tuple[Floats, Floats] | None = None
        if shape := shapes[checks.choice("markov_head_type", kind, shapes)]:
            name, outputs, inputs = shape
            weights = self.weights.floats(f"markov_head.{name}.weight", outputs, inputs)
            mixing = weights, self.weights.floats(f"markov_head.{name}.bias", outputs)
        previous = self._kept("markov_head.markov_w1.weight", self.target.vocabulary, rank)
        return MarkovHead(
            kind, previous, self._kept("markov_head.markov_w2.weight", rows, rank), mixing
        )

    def confidence_head(self, markov: MarkovHead | None) -> ConfidenceHead | None:
        if not self.settings.flag("enable_confidence_head", True):
            return None
        with_markov = markov and self.settings.flag("confidence_head_with_markov", True)
        inputs = self.width + (markov.previous.shape[1] if markov and with_markov else 0)
        weights = self.weights.floats("confidence_head.proj.weight", 1, inputs)
        return ConfidenceHead(weights, self.weights.floats("confidence_head.proj.bias", 1))

    def selector(self) -> CandidateSelector:
        settings, vocabulary = self.settings, self.target.vocabulary
        self.target.require("tokens", settings.size("draft_vocab_size", vocabulary), vocabulary)
        rank, name = settings.size("selector_rank", 256), "candidate_selector"
        capped = settings.values.get("final_logit_softcapping")
        return CandidateSelector(
            self._kept(f"{name}.predecessor_codebook", vocabulary, rank),
            self._kept(f"{name}.successor_codebook", vocabulary, rank),
            self.weights.floats(f"{name}.hidden_projection.weight", rank, self.width),
            settings.size("selector_top_k", 16, vocabulary),
            optional_number(settings, "final_logit_softcapping") if capped else None,
        )

    def _kept(self, name: str, *shape: int) -> Stored:
        """As stored, and in memory of its own if it came from a file."""
        stored = self.weights.tensor(name, *shape).stored
        return stored if stored.flags.owndata else stored.copy()
