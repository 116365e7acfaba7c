"""LFM2: most layers are a short convolution between two gates."""

from types import MappingProxyType

from headlong.models import operations as op
from headlong.models.blocks import projection
from headlong.models.layers import Layers
from headlong.models.recurrent import Hybrid
from headlong.models.settings import integers, optional_number


class Lfm2(Hybrid):
    defaults = MappingProxyType(
        {
            "max_position_embeddings": 128000,
            "num_key_value_heads": 8,
            "rope_theta": 1e6,
            "block_ffn_dim_multiplier": 1.0,
        }
    )
    aliases = MappingProxyType(
        {"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"}
    )
    names = MappingProxyType(
        {
            "input_layernorm": "operator_norm",
            "post_attention_layernorm": "ffn_norm",
            "self_attn.o_proj": "self_attn.out_proj",
            "self_attn.q_norm": "self_attn.q_layernorm",
            "self_attn.k_norm": "self_attn.k_layernorm",
            "mlp.gate_proj": "feed_forward.w1",
            "mlp.up_proj": "feed_forward.w3",
            "mlp.down_proj": "feed_forward.w2",
        }
    )
    final_norm_name = "embedding_norm"
    ties_by_default = True
    normalises_heads = True
    may_have_attention_bias = False
    epsilon_setting = ("norm_eps", 1e-5)
    recurrent_type = "conv"
    taps_setting = ("conv_L_cache", 3)

    def usually_attends(self, index: int) -> bool:
        key = "full_attn_idxs"
        return not self.config.has(key) or index in integers(self.config, key)

    def activation(self) -> op.Activation:
        return "silu"

    def mlp_size(self, index: int) -> int:
        size = super().mlp_size(index)
        if not self.config.flag("block_auto_adjust_ff_dim", True):
            return size
        size = 2 * size // 3
        if (factor := optional_number(self.config, "block_ffn_dim_multiplier")) is None:
            return size
        step = self.config.size("block_multiple_of", 256)
        return -(-int(factor * size) // step) * step

    def add_recurrence(self, layers: Layers, index: int) -> None:
        weights, width, module = self.weights, self.width, self.name(index, "conv")
        bias, (norm, _) = self.config.flag("conv_bias", False), self.attention_norms(index)
        parts = {f"{module}.in_proj": 3 * width}
        projected = layers.project(projection(weights, width, parts, norm=norm, bias=bias))
        before, after, values = (projected.columns(part * width, width) for part in range(3))
        layers.add(op.Multiply(values, values, before))
        out = self.convolve(layers, f"{module}.conv", values, bias, "none")
        layers.add(op.Multiply(out.columns(), out.columns(), after))
        layers.residual(projection(weights, width, {f"{module}.out_proj": width}, bias=bias), out)
