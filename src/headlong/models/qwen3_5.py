"""Qwen3.5: gated delta nets, and gated attention in every fourth layer. It may have experts."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.models import operations as op
from headlong.models import settings
from headlong.models.blocks import projection
from headlong.models.experts import ExpertSizes, mixture
from headlong.models.layers import Attention, Layers
from headlong.models.multimodal import text_weights
from headlong.models.recurrent import Hybrid
from headlong.models.rotary import rope_table

_L2_EPSILON = 1e-6


class Qwen35(Hybrid):
    defaults: Mapping[str, object] = MappingProxyType(
        {
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "partial_rotary_factor": 0.25,
            "linear_num_key_heads": 16,
        }
    )
    usual_head_size = 256
    normalises_heads = True
    norm_offset = 1
    taps_setting = ("linear_conv_kernel_dim", 4)

    def __init__(self, config: Config, weights: Weights) -> None:
        # Saved by itself, the text model keeps the names that it has in the multimodal one.
        super().__init__(config, text_weights(weights))

    def usually_attends(self, index: int) -> bool:
        return (index + 1) % self.config.size("full_attention_interval", 4) == 0

    def rope(self, sliding: bool, head_size: int) -> op.RopeTable:
        """For text, the three positions of multimodal RoPE are equal."""
        return rope_table(self.config, head_size, partial=True)

    def parts(self, index: int) -> dict[str, int]:
        return super().parts(index) | {"q_proj": 2 * self.heads.queries * self.heads.size}

    def attention(self, index: int) -> Attention:
        """q_proj gives each head's query and then its gate."""
        attention, heads = super().attention(index), self.heads
        (both, keys, values), bias = attention.inputs.weights, attention.inputs.bias
        by_head = np.arange(both.shape[0]).reshape(heads.queries, 2, heads.size)
        queries, gates = by_head[:, 0].ravel(), by_head[:, 1].ravel()
        if bias is not None:
            bias = np.concatenate([bias[queries], bias[by_head.size :], bias[gates]])
        weights = both.rows(queries), keys, values, both.rows(gates)
        inputs = replace(attention.inputs, weights=weights, bias=bias)
        return replace(attention, inputs=inputs, gated=True)

    def add_recurrence(self, layers: Layers, index: int) -> None:
        config, weights, module = self.config, self.weights, self.name(index, "linear_attn")
        heads = config.size("linear_num_value_heads", 32, settings.MAX_EXTENT)
        key_heads = settings.divisor(config, "linear_num_key_heads", heads)
        key_size, value_size = (
            config.size(f"linear_{of}_head_dim", 128) for of in ("key", "value")
        )
        keys, values, (norm, _) = (
            key_heads * key_size,
            heads * value_size,
            self.attention_norms(index),
        )

        parts = {f"{module}.in_proj_qkv": 2 * keys + values, f"{module}.in_proj_z": values}
        projected = layers.project(projection(weights, self.width, parts, norm=norm))
        parts = {f"{module}.in_proj_a": heads, f"{module}.in_proj_b": heads}
        small = replace(projection(weights, self.width, parts, norm=norm), quantizable=False)
        steps = layers.project(small, role="steps")
        inputs, gates = (
            projected.columns(0, 2 * keys + values),
            projected.columns(2 * keys + values),
        )
        mixed = self.convolve(layers, f"{module}.conv1d", inputs, False, self.activation())
        # Keys get the length 1, and queries the length 1 / sqrt(size).
        for offset, weight in (0, 1 / key_size), (keys, key_size**-0.5):
            unit = op.Norm(np.full(key_size, weight, np.float32), _L2_EPSILON / key_size)
            layers.add(op.Normalise(unit, mixed, mixed, offset=offset, groups=key_heads))
        out = layers.buffer("scanned", values)
        scan = op.Scan(
            mixed.columns(0, keys),
            mixed.columns(keys, keys),
            mixed.columns(2 * keys),
            steps.columns(0, heads),
            out,
            key_heads,
            *self.decay(module, heads),
            next(self.state_layers),
            betas=steps.columns(heads),
            # GGUF files put the value heads in another order.
            tiled=config.flag("tiled_value_heads", False),
        )
        # Unlike the other norms, this one is stored as it is.
        of_heads = op.Norm(weights.floats(f"{module}.norm.weight", value_size), self.epsilon)
        layers.add(scan, op.Normalise(of_heads, out, out, groups=heads))
        layers.add(op.Multiply(out.columns(), out.columns(), gates, "silu"))
        layers.residual(projection(weights, values, {f"{module}.out_proj": self.width}), out)


class Qwen35Moe(Qwen35):
    defaults = MappingProxyType(
        {
            **Qwen35.defaults,
            "num_key_value_heads": 2,
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
        }
    )

    def add_feed_forward(self, layers: Layers, index: int) -> None:
        module, (norm, _) = self.name(index, "mlp"), self.feed_forward_norms(index)
        size = self.config.size("shared_expert_intermediate_size", 512)
        up, down = self.mlp(index, "mlp.shared_expert", size, norm)
        gate = projection(self.weights, self.width, {f"{module}.shared_expert_gate": 1}, norm=norm)
        shared = layers.project(up)
        gates = layers.project(replace(gate, quantizable=False), role="gate")
        layers.add(op.Multiply(shared.columns(), shared.columns(), gates.columns(), "sigmoid"))
        sizes = ExpertSizes.read(self.config, "num_experts", "moe_intermediate_size")
        layers.experts(mixture(self, sizes, f"{module}.gate", f"{module}.experts", norm))
        layers.residual(down, shared)
