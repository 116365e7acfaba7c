"""Gemma 2 and 3: norms on both sides of each block, and sliding windows in some layers."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from headlong.checkpoint.tensors import Tensor
from headlong.models import operations as op
from headlong.models.blocks import scaled
from headlong.models.layers import Attention, Layers
from headlong.models.llama import Llama
from headlong.models.rotary import rope_of_layers, rope_table
from headlong.models.settings import optional_number, unsupported

# A config inside another may leave out even these.
_SIZES = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
}


class Gemma(Llama):
    """What all generations since the second share."""

    may_have_mlp_bias = False
    usual_head_size = 256
    ties_by_default = True
    lists_layer_types = True
    activation_setting = ("hidden_activation", "gelu_pytorch_tanh")
    norm_offset = 1

    def embed(self, table: Tensor) -> Layers:
        # "vision" affects only the tokens of images.
        if (self.config.values.get("use_bidirectional_attention") or "vision") != "vision":
            raise unsupported(self.config, "use_bidirectional_attention")
        return Layers(table, self.heads, self.width**0.5)

    def head(self, weights: Tensor) -> op.Projection:
        if (cap := optional_number(self.config, "final_logit_softcapping")) is None:
            return super().head(weights)
        norm = scaled(self.final_norm(), 1 / cap)
        return op.Projection((weights,), norm, activation="tanh", scale=cap)

    def window(self) -> int | None:
        return self.config.optional_size("sliding_window", None)

    def attention_scale(self) -> float:
        return float(self.config.number("query_pre_attn_scalar", 256) ** -0.5)

    def attention_norms(self, index: int) -> tuple[op.Norm, op.Norm]:
        return self.norm(index, "input_layernorm"), self.norm(index, "post_attention_layernorm")

    def feed_forward_norms(self, index: int) -> tuple[op.Norm, op.Norm]:
        before, after = (f"{when}_feedforward_layernorm" for when in ("pre", "post"))
        return self.norm(index, before), self.norm(index, after)


class Gemma2(Gemma):
    defaults = MappingProxyType(
        {
            **_SIZES,
            "vocab_size": 256000,
            "max_position_embeddings": 8192,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        }
    )

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    def attention(self, index: int) -> Attention:
        cap = optional_number(self.config, "attn_logit_softcapping")
        return replace(super().attention(index), softcap=cap)


class Gemma3(Gemma):
    defaults: Mapping[str, object] = MappingProxyType(
        {**_SIZES, "vocab_size": 262208, "max_position_embeddings": 131072}
    )
    normalises_heads = True

    def slides(self, index: int) -> bool:
        return (index + 1) % self.config.size("sliding_window_pattern", 6) != 0

    def rope(self, sliding: bool, head_size: int) -> op.RopeTable:
        # Before transformers 5, the bases stood at the top of the config.
        key, usual = ("rope_local_base_freq", 1e4) if sliding else ("rope_theta", 1e6)
        rope = rope_of_layers(self.config, sliding, scaled=not sliding)
        return rope_table(rope, head_size, self.config.number(key, usual))
