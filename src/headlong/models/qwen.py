"""Qwen2, with biases on its queries, keys and values, and Qwen3, with norms on its heads."""

from types import MappingProxyType

from headlong.models.llama import Llama


class _Qwen(Llama):
    defaults = MappingProxyType({"max_position_embeddings": 32768, "num_key_value_heads": 32})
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
