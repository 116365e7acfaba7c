"""gpt-oss: experts with biases and a clamped activation, attention sinks, and short windows."""

from dataclasses import replace
from types import MappingProxyType

import numpy as np

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor
from headlong.checkpoint.weights import Weights
from headlong.core.batch import Floats
from headlong.models import operations as op
from headlong.models.blocks import projection
from headlong.models.experts import ExpertSizes, expert_weights, flattened
from headlong.models.layers import Attention, Layers, Mixture
from headlong.models.llama import Llama
from headlong.models.mxfp4 import read_mxfp4
from headlong.models.rotary import with_usual_rope
from headlong.models.settings import unsupported

_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
# What the activation "clamped_swiglu" has.
_SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
# The rows of the gate and of the up matrix alternate.
_GATE, _UP = slice(0, None, 2), slice(1, None, 2)


class GptOss(Llama):
    defaults = MappingProxyType(
        {
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "attention_bias": True,
            "rope_theta": 150000.0,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
        }
    )
    aliases = MappingProxyType({"num_experts": "num_local_experts"})
    epsilon_setting = ("rms_norm_eps", 1e-5)
    lists_layer_types = True

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(with_usual_rope(config, _ROPE), weights)
        self.sizes = ExpertSizes.read(self.config, "num_local_experts", "intermediate_size")
        for key, usual in _SWIGLU.items():
            if (value := config.number(key, usual)) != usual:
                raise unsupported(config, f"{key}={value:g}")

    def window(self) -> int | None:
        return self.config.optional_size("sliding_window", 128)

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    def attention(self, index: int) -> Attention:
        sinks = self.weights.floats(self.name(index, "self_attn.sinks"), self.heads.queries)
        return replace(super().attention(index), sinks=sinks)

    def add_feed_forward(self, layers: Layers, index: int) -> None:
        module, (norm, _) = self.name(index, "mlp"), self.feed_forward_norms(index)
        logits = {f"{module}.router": self.sizes.experts}
        router = projection(self.weights, self.width, logits, norm=norm, bias=True)
        (gates, ups, downs), biases = self.experts(f"{module}.experts")
        up_bias, down_bias = np.concatenate(biases[:2]).ravel(), biases[2].ravel()
        up = op.Projection((gates, ups), norm, up_bias, "clamped_swiglu", gated=True)
        layers.experts(
            Mixture(router, up, op.Projection((downs,), None, down_bias), self.sizes.active)
        )

    def experts(self, module: str) -> tuple[list[Tensor], list[Floats]]:
        """The weights and the biases of gate, up and down."""
        weights, width, (count, _, inner) = self.weights, self.width, self.sizes
        if weights.has(f"{module}.gate_proj.stacked"):
            sizes = {"gate_proj": inner, "up_proj": inner, "down_proj": width}
            biases = [weights.floats(f"{module}.{p}.stacked_bias", count, sizes[p]) for p in sizes]
            return expert_weights(weights, module, self.sizes, width), biases
        fused, down = f"{module}.gate_up_proj", f"{module}.down_proj"
        matrices = [self.matrix(fused, 2 * inner, width, rows) for rows in (_GATE, _UP)]
        matrices.append(self.matrix(down, width, inner, slice(None)))
        both = weights.floats(f"{fused}_bias", count, 2 * inner)
        return matrices, [
            both[:, _GATE],
            both[:, _UP],
            weights.floats(f"{down}_bias", count, width),
        ]

    def matrix(self, name: str, outputs: int, inputs: int, rows: slice) -> Tensor:
        shape = self.sizes.experts, outputs, inputs
        if self.weights.has(f"{name}_blocks"):
            return read_mxfp4(self.weights, name, shape, rows)
        inputs_first = self.weights.tensor(name, self.sizes.experts, inputs, outputs)
        return flattened(inputs_first.derived(shape, lambda stored: stored.swapaxes(1, 2)), rows)
