"""Gemma 3's text model: norms on both sides of each block, and mostly sliding windows."""

from types import MappingProxyType

from headlong.core.batch import Floats
from headlong.core.errors import NotNativeError
from headlong.models.llama import Llama
from headlong.models.operations import Architecture, Norm
from headlong.models.rotary import rope_of_layers, rotary_frequencies

_UNSUPPORTED = ["attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"]


class Gemma3(Llama):
    defaults = MappingProxyType({"max_position_embeddings": 131072, "num_key_value_heads": 4})
    may_have_mlp_bias = False
    usual_head_size = 256
    ties_by_default = True
    normalises_heads = True
    lists_layer_types = True
    activation_setting = ("hidden_activation", "gelu_pytorch_tanh")

    def architecture(self) -> Architecture:
        for key in _UNSUPPORTED:
            if self.config.values.get(key):
                raise NotNativeError(
                    f"The native engine lacks {key}, which {self.config.where} sets."
                )
        return super().architecture()

    def window(self) -> int | None:
        return self.config.optional_size("sliding_window", 4096)

    def slides(self, index: int) -> bool:
        return (index + 1) % self.config.size("sliding_window_pattern", 6) != 0

    def embedding_scale(self) -> float:
        return float(self.width**0.5)

    def attention_scale(self) -> float:
        return float(self.config.number("query_pre_attn_scalar", 256) ** -0.5)

    def frequencies(self, sliding: bool) -> Floats:
        # Before transformers 5, the bases stood at the top of the config.
        key, usual = ("rope_local_base_freq", 1e4) if sliding else ("rope_theta", 1e6)
        rope = rope_of_layers(self.config, sliding, scaled=not sliding)
        return rotary_frequencies(rope, self.heads.size, self.config.number(key, usual))

    def attention_norms(self, layer: str) -> tuple[Norm, Norm | None]:
        return self.norm(f"{layer}.input_layernorm"), self.norm(f"{layer}.post_attention_layernorm")

    def feed_forward_norms(self, layer: str) -> tuple[Norm, Norm | None]:
        before, after = (f"{layer}.{when}_feedforward_layernorm" for when in ("pre", "post"))
        return self.norm(before), self.norm(after)

    def norm(self, name: str, size: int | None = None) -> Norm:
        """Gemma stores a norm's weights less one."""
        stored = super().norm(name, size)
        return Norm(stored.weight + 1, stored.epsilon)
