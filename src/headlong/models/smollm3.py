"""SmolLM3: Llama, with every fourth layer free of RoPE."""

from functools import cached_property
from types import MappingProxyType

from headlong.core.errors import HeadlongError
from headlong.models.llama import Llama
from headlong.models.settings import integers


class SmolLM3(Llama):
    defaults = MappingProxyType(
        {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6}
    )
    ties_by_default = True
    lists_layer_types = True

    @cached_property
    def rotating(self) -> list[int]:
        if not self.config.has("no_rope_layers"):
            every = self.config.size("no_rope_layer_interval", 4)
            return [(index + 1) % every for index in range(self.depth)]
        # Despite its name, it has a 1 for each layer with RoPE.
        if len(listed := integers(self.config, "no_rope_layers")) < self.depth:
            raise HeadlongError(
                f"{self.config.where} needs an entry of no_rope_layers for each layer."
            )
        return listed

    def rotates(self, index: int) -> bool:
        return self.rotating[index] != 0

    def window(self) -> int | None:
        return self.config.optional_size("sliding_window", None)

    def slides(self, index: int) -> bool:
        return self.config.flag("use_sliding_window", False) and not self.rotates(index)
