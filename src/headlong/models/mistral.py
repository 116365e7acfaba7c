"""Mistral: Llama with a sliding window."""

from types import MappingProxyType

from headlong.models.llama import Llama


class Mistral(Llama):
    defaults = MappingProxyType({"max_position_embeddings": 131072, "num_key_value_heads": 8})
    may_have_mlp_bias = False

    def window(self) -> int | None:
        return self.config.optional_size("sliding_window", 4096)

    def attention_biases(self) -> tuple[bool, bool]:
        return False, False
