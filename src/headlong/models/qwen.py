"""Qwen2, with biases on its queries, keys and values, and Qwen3, with norms on its heads."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from headlong.models.experts import ExpertSizes, mixture
from headlong.models.layers import Layers
from headlong.models.llama import Llama
from headlong.models.settings import integers


class _Qwen(Llama):
    defaults: Mapping[str, object] = MappingProxyType(
        {"max_position_embeddings": 32768, "num_key_value_heads": 32}
    )
    may_have_mlp_bias = False
    lists_layer_types = True

    def window(self) -> int | None:
        wanted = self.config.flag("use_sliding_window", False)
        return self.config.optional_size("sliding_window", 4096) if wanted else None

    def slides(self, index: int) -> bool:
        return index >= self.config.token("max_window_layers", 28)


class Qwen2(_Qwen):
    def attention_biases(self) -> tuple[bool, bool]:
        return True, False


class Qwen3(_Qwen):
    normalises_heads = True
    usual_head_size = 128


class Qwen3Moe(Qwen3):
    defaults = MappingProxyType(
        {
            **Qwen3.defaults,
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        }
    )
    aliases = MappingProxyType({"num_local_experts": "num_experts"})
    usual_head_size = 0
    ignores_layer_types = True

    def slides(self, index: int) -> bool:
        return True

    def add_feed_forward(self, layers: Layers, index: int) -> None:
        config, module = self.config, self.name(index, "mlp")
        between = (index + 1) % config.size("decoder_sparse_step", 1)
        if (
            between
            or index in integers(config, "mlp_only_layers")
            or not config.token("num_experts")
        ):
            super().add_feed_forward(layers, index)
            return
        sizes = ExpertSizes.read(config, "num_experts", "moe_intermediate_size")
        norm, _ = self.feed_forward_norms(index)
        experts = mixture(self, sizes, f"{module}.gate", f"{module}.experts", norm)
        layers.experts(replace(experts, renormalise=config.flag("norm_topk_prob", False)))
