"""Phi-3 and Phi-4: Llama with fused matrices, and perhaps partial RoPE, LongRoPE or a window."""

from types import MappingProxyType

from headlong.checkpoint.config import Config
from headlong.models.llama import Llama
from headlong.models.operations import RopeTable
from headlong.models.rotary import rope_settings, rope_table


class Phi3(Llama):
    defaults = MappingProxyType(
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    )
    names = MappingProxyType(dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], "mlp.gate_up_proj"))
    may_have_attention_bias = may_have_mlp_bias = False
    epsilon_setting = ("rms_norm_eps", 1e-5)
    ignores_layer_types = True

    def parts(self, index: int) -> dict[str, int]:
        return {"qkv_proj": sum(super().parts(index).values())}

    def window(self) -> int | None:
        return self.config.optional_size("sliding_window", None)

    def rope(self, sliding: bool, head_size: int) -> RopeTable:
        config, rope = self.config, rope_settings(self.config)
        # The first checkpoints gave LongRoPE these names.
        if rope.text("rope_type", rope.text("type", "")) in ("su", "yarn"):
            scaling = {**rope.values, "rope_type": "longrope"}
            config = Config({**config.values, "rope_scaling": scaling}, config.where)
        return rope_table(config, head_size, partial=True)
