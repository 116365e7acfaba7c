"""Granite 4: attention or Mamba-2 in each layer, then a shared MLP and perhaps experts."""

import math
from types import MappingProxyType

from headlong.models import operations as op
from headlong.models import settings
from headlong.models.blocks import projection
from headlong.models.granite import GraniteMoe
from headlong.models.layers import Layers
from headlong.models.recurrent import Hybrid

# As config.json, transformers 5's config.json and a model object spell it.
_NO_LIMITS = None, [0, math.inf], [0, {"__float__": "Infinity"}], (0, math.inf)


class GraniteMoeHybrid(GraniteMoe, Hybrid):
    defaults = MappingProxyType({**GraniteMoe.defaults, "mamba_n_heads": 128, "mamba_n_groups": 1})
    aliases = MappingProxyType({"layers_block_type": "layer_types"})
    names = MappingProxyType(
        {
            "shared_mlp.gate_proj": "shared_mlp.input_linear",
            "shared_mlp.up_proj": "shared_mlp.input_linear",
            "shared_mlp.down_proj": "shared_mlp.output_linear",
        }
    )
    taps_setting = ("mamba_d_conv", 4)

    def usually_attends(self, index: int) -> bool:
        return False

    def rotates(self, index: int) -> bool:
        return self.config.values.get("position_embedding_type") == "rope"

    def add_feed_forward(self, layers: Layers, index: int) -> None:
        norm, _ = self.feed_forward_norms(index)
        size = self.config.size("shared_intermediate_size", 1024)
        # A GGUF file has its gate and up matrices apart, under Llama's names.
        apart = self.weights.has(self.name(index, "mlp.gate_proj.weight"))
        up, down = self.mlp(index, "mlp" if apart else "shared_mlp", size, norm)
        shared = layers.project(up)
        if self.config.token("num_local_experts"):
            super().add_feed_forward(layers, index)
        layers.residual(down, shared)

    def add_recurrence(self, layers: Layers, index: int) -> None:
        config, weights, module = self.config, self.weights, self.name(index, "mamba")
        if config.values.get("time_step_limit") not in _NO_LIMITS:
            raise settings.unsupported(config, "time_step_limit")
        inner = config.size("mamba_expand", 2) * self.width
        heads = settings.divisor(config, "mamba_n_heads", inner)
        groups = settings.divisor(config, "mamba_n_groups", heads)
        keys, bias = (
            groups * config.size("mamba_d_state", 256),
            config.flag("mamba_proj_bias", False),
        )

        # The gates z; then x, B and C, which are the values, keys and queries; then the time steps.
        parts = {f"{module}.in_proj": 2 * inner + 2 * keys + heads}
        norm, _ = self.attention_norms(index)
        projected = layers.project(projection(weights, self.width, parts, norm=norm, bias=bias))
        mixed = self.convolve(
            layers,
            f"{module}.conv1d",
            projected.columns(inner, inner + 2 * keys),
            config.flag("mamba_conv_bias", True),
            self.activation(),
        )
        out = layers.buffer("scanned", inner)
        scan = op.Scan(
            mixed.columns(inner + keys),
            mixed.columns(inner, keys),
            mixed.columns(0, inner),
            projected.columns(projected.width - heads),
            out,
            groups,
            *self.decay(module, heads),
            next(self.state_layers),
            skip=weights.floats(f"{module}.D", heads),
        )
        layers.add(scan)
        layers.add(op.Multiply(out.columns(), out.columns(), projected.columns(0, inner), "silu"))
        by_group = weights.floats(f"{module}.norm.weight", inner).reshape(groups, -1)
        for group, weight in enumerate(by_group):
            layers.add(
                op.Normalise(op.Norm(weight, self.epsilon), out, out, offset=group * len(weight))
            )
        layers.residual(
            projection(weights, inner, {f"{module}.out_proj": self.width}, bias=bias), out
        )
