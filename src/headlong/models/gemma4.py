"""Gemma 4: wider heads in the full layers, shared KV, embeddings for each layer, and experts."""

from dataclasses import replace
from functools import cached_property
from types import MappingProxyType

import numpy as np

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor
from headlong.checkpoint.weights import Weights
from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.models import operations as op
from headlong.models.blocks import projection, scaled
from headlong.models.experts import ExpertSizes, mixture
from headlong.models.gemma import Gemma, Gemma3
from headlong.models.layers import Attention, Layers
from headlong.models.rotary import rope_of_layers, rope_table, with_usual_rope
from headlong.models.settings import MAX_EXTENT, unsupported

_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
    },
}


class Gemma4(Gemma):
    defaults = MappingProxyType(
        {
            **Gemma3.defaults,
            "vocab_size": 262144,
            "num_hidden_layers": 30,
            "sliding_window": 512,
            "hidden_size_per_layer_input": 256,
        }
    )
    normalises_heads = True
    norm_offset = 0

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(with_usual_rope(config, _ROPE), weights)
        shared = self.config.token("num_kv_shared_layers", 0)
        checks.integer(f"'num_kv_shared_layers' in {config.where}", shared, high=self.depth - 1)
        self.kv_layers = self.depth - shared
        # Each layer's own embedding of the token, side by side.
        self.input_size = self.config.token("hidden_size_per_layer_input", 0)
        self.layer_inputs = op.Buffer(self.depth * self.input_size)

    def embed(self, table: Tensor) -> Layers:
        layers, size, inputs = super().embed(table), self.input_size, self.layer_inputs
        if self.kv_layers < self.depth:
            layers.lasting += [rope.out for rope in self.rope_tables.values()]
        if not size:
            return layers
        if (rows := self.config.size("vocab_size_per_layer_input", 262144)) < table.shape[0]:
            raise unsupported(self.config, "a vocab_size_per_layer_input below vocab_size")
        second = self.weights.tensor("model.embed_tokens_per_layer.weight", rows, inputs.width)
        parts = {"model.per_layer_model_projection": inputs.width}
        mapping = replace(projection(self.weights, self.width, parts), scale=self.width**-0.5)
        # The sum of the two is divided by the root of 2.
        norm = scaled(self.norm_named("model.per_layer_projection_norm", size), 0.5**0.5)
        layers.add(op.Embed(second, (size / 2) ** 0.5, inputs, takes_vectors=False))
        layers.add(op.Normalise(norm, layers.project(mapping), inputs, True, groups=self.depth))
        layers.lasting.append(inputs)
        return layers

    def add_layer(self, layers: Layers, index: int) -> None:
        super().add_layer(layers, index)
        (scale,) = self.weights.floats(self.name(index, "layer_scalar"), 1).tolist()
        layers.add(op.Multiply(layers.hidden.columns(), layers.hidden.columns(), scale=scale))

    @cached_property
    def windows(self) -> list[int | None]:
        return [*super().windows[:-1], None]

    def slides(self, index: int) -> bool:
        return (index + 1) % 6 != 0

    def rope(self, sliding: bool, head_size: int) -> op.RopeTable:
        return rope_table(rope_of_layers(self.config, sliding, scaled=False), head_size)

    @cached_property
    def overrides(self) -> dict[int, Config]:
        """By layer. transformers 5 lists them; published configs give those of the full layers."""
        config = self.config
        if "per_layer_config" in config.values:
            listed = config.section("per_layer_config")
            numbers = {str(index): index for index in range(self.depth)}
            found = {
                numbers.get(str(key).lstrip("0") or "0", -1): listed.section(key)
                for key in listed.values
            }
            keys = {key for one in found.values() for key in one.values}
            if -1 in found or keys - {"head_dim", "num_key_value_heads"}:
                raise unsupported(config, "such a per_layer_config")
            return found
        full = {"head_dim": config.size("global_head_dim", 512, MAX_EXTENT)}
        if config.flag("attention_k_eq_v", False):
            full["num_key_value_heads"] = config.size("num_global_key_value_heads", self.heads.keys)
        return {i: Config(full, config.where) for i, one in enumerate(self.windows) if one is None}

    def heads_of(self, index: int) -> op.AttentionHeads:
        if (own := self.overrides.get(index)) is None:
            return self.heads
        keys = own.size("num_key_value_heads", self.heads.keys)
        return replace(
            self.heads, keys=keys, size=own.size("head_dim", self.heads.size, MAX_EXTENT)
        )

    @cached_property
    def kv_layer_of(self) -> list[int]:
        """A layer without keys of its own reads the last ones of its kind."""
        kinds = [(self.windows[index], self.heads_of(index)) for index in range(self.depth)]
        last = {kind: index for index, kind in enumerate(kinds[: self.kv_layers])}
        if last.keys() != set(kinds):
            raise HeadlongError(
                f"{self.config.where} leaves a type of layer without keys to share."
            )
        return [*range(self.kv_layers), *(last[kind] for kind in kinds[self.kv_layers :])]

    def add_attention(self, layers: Layers, index: int) -> None:
        attention = self.attention(index)
        if index in self.kv_layer_of[self.kv_layers :]:
            attention = replace(attention, kv_sharing="store")
        layers.self_attention(self.kv_layer_of[index], attention, last=index == self.kv_layers - 1)

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        if index >= self.kv_layers:
            return replace(attention, kv_sharing="reuse")
        if "v_proj" in self.parts(index):
            return attention
        # The values are the keys before their norm and RoPE.
        (queries, keys), bias = attention.inputs.weights, attention.inputs.bias
        bias = None if bias is None else np.concatenate([bias, bias[queries.shape[0] :]])
        inputs = replace(attention.inputs, weights=(queries, keys, keys), bias=bias)
        return replace(attention, inputs=inputs)

    def parts(self, index: int) -> dict[str, int]:
        alike = self.windows[index] is None and self.config.flag("attention_k_eq_v", False)
        count = 1 if index >= self.kv_layers else 2 if alike else 3
        return dict([*super().parts(index).items()][:count])

    def head_norms(self, index: int) -> list[op.Norm]:
        size = self.heads_of(index).size
        if index >= self.kv_layers:
            return [self.norm(index, "self_attn.q_norm", size)]
        return [*super().head_norms(index), op.Norm(np.ones(size, np.float32), self.epsilon)]

    def attention_scale(self) -> float:
        return 1.0

    def mlp_size(self, index: int) -> int:
        doubled = index >= self.kv_layers and self.config.flag("use_double_wide_mlp", False)
        return super().mlp_size(index) * (2 if doubled else 1)

    def add_feed_forward(self, layers: Layers, index: int) -> None:
        if self.config.flag("enable_moe_block", False):
            self.add_experts(layers, index)
        else:
            super().add_feed_forward(layers, index)
        if size := self.input_size:
            gate = {self.name(index, "per_layer_input_gate"): size}
            back = {self.name(index, "per_layer_projection"): self.width}
            gates = layers.project(projection(self.weights, self.width, gate))
            own = self.layer_inputs.columns(index * size, size)
            layers.add(op.Multiply(own, gates.columns(), gates.columns(), self.activation()))
            norm = self.norm(index, "post_per_layer_input_norm")
            layers.residual(projection(self.weights, size, back), gates, norm)

    def add_experts(self, layers: Layers, index: int) -> None:
        """They run beside the MLP. Each of the two has its own norms, and so has their sum."""
        before, after = self.feed_forward_norms(index)
        up, down = self.mlp(index, "mlp", self.mlp_size(index), before)
        total = layers.project(down, layers.project(up), "sum")
        layers.add(op.Normalise(self.norm(index, "post_feedforward_layernorm_1"), total, total))

        sizes = ExpertSizes.read(
            self.config, "num_experts", "moe_intermediate_size", "top_k_experts"
        )
        router, norm = self.name(index, "router"), self.norm(index, "pre_feedforward_layernorm_2")
        experts = mixture(self, sizes, f"{router}.proj", self.name(index, "experts"), norm)
        of_router = op.Norm(self.weights.floats(f"{router}.scale", self.width), self.epsilon)
        experts = replace(
            experts,
            router=replace(experts.router, norm=scaled(of_router, self.width**-0.5)),
            scales=self.weights.floats(f"{router}.per_expert_scale", sizes.experts),
        )
        layers.experts(experts, self.norm(index, "post_feedforward_layernorm_2"), out=total)
        layers.add(op.Normalise(after, total, layers.hidden, add_to_out=True))
