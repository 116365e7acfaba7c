"""Mistral: Llama with a sliding window. Ministral 3 scales far queries, and Mixtral has experts."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.models.blocks import renamed
from headlong.models.experts import ExpertSizes, mixture
from headlong.models.layers import Attention, Layers
from headlong.models.llama import Llama
from headlong.models.rotary import original_length, rope_settings, with_usual_rope

_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
# From the names in files to those that other families use.
_MIXTRAL_NAMES = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
}


class Mistral(Llama):
    defaults: Mapping[str, object] = MappingProxyType(
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    )
    may_have_attention_bias = may_have_mlp_bias = False

    def window(self) -> int | None:
        return self.config.optional_size("sliding_window", None)


class Ministral3(Mistral):
    defaults = MappingProxyType(
        {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128}
    )
    epsilon_setting = ("rms_norm_eps", 1e-5)
    ignores_layer_types = True

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(with_usual_rope(config, _MINISTRAL_ROPE), weights)

    def attention(self, index: int) -> Attention:
        attention, rope, key = (
            super().attention(index),
            rope_settings(self.config),
            "llama_4_scaling_beta",
        )
        if not rope.values.get(key):
            return attention
        return replace(attention, query_scaling=(rope.number(key), original_length(self.config)))


class Mixtral(Mistral):
    defaults = MappingProxyType(
        {
            **Mistral.defaults,
            "sliding_window": None,
            "rope_theta": 1e6,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        }
    )
    aliases = MappingProxyType({"num_experts": "num_local_experts"})
    epsilon_setting = ("rms_norm_eps", 1e-5)
    ignores_layer_types = True

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, renamed(weights, _MIXTRAL_NAMES))

    def add_feed_forward(self, layers: Layers, index: int) -> None:
        sizes = ExpertSizes.read(self.config, "num_local_experts", "intermediate_size")
        module, (norm, _) = self.name(index, "mlp"), self.feed_forward_norms(index)
        layers.experts(mixture(self, sizes, f"{module}.gate", f"{module}.experts", norm))
