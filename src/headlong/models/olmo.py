"""OLMo 2, which normalises each block's output in place of its input, and OLMo 3, with windows."""

from headlong.models.llama import Llama
from headlong.models.operations import Norm, RopeTable
from headlong.models.rotary import rope_of_layers, rope_table

_OLMO3_BASE = 5e5


class Olmo2(Llama):
    may_have_mlp_bias = False
    epsilon_setting = ("rms_norm_eps", 1e-5)

    def attention_norms(self, index: int) -> tuple[None, Norm]:
        return None, self.norm(index, "post_attention_layernorm")

    def feed_forward_norms(self, index: int) -> tuple[None, Norm]:
        return None, self.norm(index, "post_feedforward_layernorm")

    def head_norms(self, index: int) -> list[Norm]:
        """Each spans all heads together."""
        sizes = self.parts(index)
        return [self.norm(index, f"self_attn.{part}_norm", sizes[f"{part}_proj"]) for part in "qk"]


class Olmo3(Olmo2):
    lists_layer_types = True

    def window(self) -> int | None:
        return self.config.optional_size("sliding_window", 4096)

    def slides(self, index: int) -> bool:
        return (index + 1) % 4 != 0

    def rope(self, sliding: bool, head_size: int) -> RopeTable:
        # transformers gives an older config's base and scaling only to the layers without a window.
        base = _OLMO3_BASE if sliding else self.config.number("rope_theta", _OLMO3_BASE)
        return rope_table(rope_of_layers(self.config, sliding, scaled=not sliding), head_size, base)
