"""Llama, whose layout most decoder-only models share. Those override what they do differently."""

from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor
from headlong.checkpoint.weights import Weights
from headlong.models import operations as op
from headlong.models import settings
from headlong.models.blocks import projection, tied_pair
from headlong.models.layers import Attention, Layers
from headlong.models.rotary import rope_table
from headlong.models.settings import MAX_EXTENT


class Llama:
    # What transformers assumes for a key that the config lacks.
    defaults: Mapping[str, object] = MappingProxyType({"max_position_embeddings": 2048})
    # The second names of keys.
    aliases: Mapping[str, str] = MappingProxyType({})
    # The family's own names for the modules of a layer.
    names: Mapping[str, str] = MappingProxyType({})
    body, final_norm_name = "model", "norm"
    ties_by_default = False
    normalises_heads = False
    # Whether the family has these settings.
    may_have_attention_bias = may_have_mlp_bias = True
    # Where the config gives none; 0 stands for the width over the heads.
    usual_head_size = 0
    # Whether transformers fills in layer_types where the config lacks it, or else ignores it.
    lists_layer_types = ignores_layer_types = False
    activation_setting = ("hidden_act", "silu")
    epsilon_setting = ("rms_norm_eps", 1e-6)
    # Some families store a norm's weights less one.
    norm_offset = 0

    def __init__(self, config: Config, weights: Weights) -> None:
        config = config.with_aliases(self.aliases).with_defaults(self.defaults)
        self.config, self.weights = config, weights
        self.width = config.size("hidden_size")
        self.depth = config.size("num_hidden_layers", high=MAX_EXTENT)
        queries = config.size("num_attention_heads", high=MAX_EXTENT)
        size = config.size("head_dim", self.usual_head_size or self.width // queries, MAX_EXTENT)
        self.heads = op.AttentionHeads(queries, config.size("num_key_value_heads", queries), size)
        self.epsilon = config.number(*self.epsilon_setting)

    @classmethod
    def describe(cls, config: Config, weights: Weights) -> op.Architecture:
        return cls(config, weights).architecture()

    def architecture(self) -> op.Architecture:
        names = ["model.embed_tokens.weight", "lm_head.weight"]
        table, head = tied_pair(self.config, self.weights, names, self.width, self.ties_by_default)
        layers = self.layers(table)
        return op.Architecture(
            decoder=layers.program(),
            head=self.head(head),
            heads=self.heads,
            context_length=self.context_length(),
            other_kv_shapes=layers.other_kv_shapes,
        )

    def layers(self, table: Tensor) -> Layers:
        layers = self.embed(table)
        layers.add(*self.rope_tables.values())
        for index in range(self.depth):
            self.add_layer(layers, index)
        return layers

    def embed(self, table: Tensor) -> Layers:
        return Layers(table, self.heads)

    def head(self, weights: Tensor) -> op.Projection:
        return op.Projection((weights,), self.final_norm())

    def context_length(self) -> int:
        """transformers' cache forgets old keys by a window even if the model has none.

        Its answers are the model's only within that window.
        """
        config = self.config
        length = config.size("max_position_embeddings")
        if self.lists_layer_types or config.has("layer_types") or self.window() is not None:
            return length
        keys = filter(config.has, ["sliding_window", "attention_chunk_size"])
        return min([length, *map(config.size, keys)])

    def add_layer(self, layers: Layers, index: int) -> None:
        self.add_attention(layers, index)
        with layers.block(ends_layer=True):
            self.add_feed_forward(layers, index)

    def add_attention(self, layers: Layers, index: int) -> None:
        layers.self_attention(index, self.attention(index), last=index == self.depth - 1)

    def attention(self, index: int) -> Attention:
        heads, (before, after) = self.heads_of(index), self.attention_norms(index)
        bias_in, bias_out = self.attention_biases()
        output = {self.name(index, "self_attn.o_proj"): self.width}
        return Attention(
            self.attention_inputs(index, before, bias_in),
            projection(self.weights, heads.queries * heads.size, output, bias=bias_out),
            scale=self.attention_scale(),
            heads=heads,
            norms=self.head_norms(index),
            angles=self.rope_tables[self._rope_kind(index)].out if self.rotates(index) else None,
            window=self.windows[index],
            output_norm=after,
        )

    def attention_inputs(self, index: int, norm: op.Norm | None, bias: bool) -> op.Projection:
        parts = {self.name(index, f"self_attn.{name}"): n for name, n in self.parts(index).items()}
        return projection(self.weights, self.width, parts, norm=norm, bias=bias)

    def parts(self, index: int) -> dict[str, int]:
        """The modules that give the queries, keys and values, and their outputs."""
        heads = self.heads_of(index)
        keys = heads.keys * heads.size
        return {"q_proj": heads.queries * heads.size, "k_proj": keys, "v_proj": keys}

    def heads_of(self, index: int) -> op.AttentionHeads:
        return self.heads

    def attention_scale(self) -> float:
        return float(self.heads.size**-0.5)

    def attention_biases(self) -> tuple[bool, bool]:
        """Of the queries, keys and values, and of the output."""
        return (self.may_have_attention_bias and self.config.flag("attention_bias", False),) * 2

    @cached_property
    def windows(self) -> list[int | None]:
        """Each layer's sliding window."""
        window = self.window()
        if window is None or self.ignores_layer_types or not self.config.has("layer_types"):
            return [window if self.slides(index) else None for index in range(self.depth)]
        known = "full_attention", "sliding_attention"
        kinds = settings.layer_types(self.config, self.depth, known)
        return [window if kind == "sliding_attention" else None for kind in kinds]

    def window(self) -> int | None:
        return None

    def slides(self, index: int) -> bool:
        """Whether the layer has the window, where the config does not list the layers' types."""
        return True

    @cached_property
    def rope_tables(self) -> dict[tuple[bool, int], op.RopeTable]:
        kinds = {self._rope_kind(index) for index in range(self.depth) if self.rotates(index)}
        return {kind: self.rope(*kind) for kind in sorted(kinds)}

    def _rope_kind(self, index: int) -> tuple[bool, int]:
        return self.windows[index] is not None, self.heads_of(index).size

    def rotates(self, index: int) -> bool:
        return True

    def rope(self, sliding: bool, head_size: int) -> op.RopeTable:
        return rope_table(self.config, head_size)

    def add_feed_forward(self, layers: Layers, index: int) -> None:
        before, after = self.feed_forward_norms(index)
        up, down = self.mlp(index, "mlp", self.mlp_size(index), before)
        layers.residual(down, layers.project(up), after)

    def mlp(
        self, index: int, module: str, size: int, norm: op.Norm | None
    ) -> tuple[op.Projection, op.Projection]:
        weights, bias = self.weights, self.may_have_mlp_bias and self.config.flag("mlp_bias", False)
        gate, up, down = (self.name(index, f"{module}.{p}_proj") for p in ("gate", "up", "down"))
        parts, then = {gate: 2 * size} if gate == up else {gate: size, up: size}, self.activation()
        return (
            projection(
                weights, self.width, parts, norm=norm, bias=bias, activation=then, gated=True
            ),
            projection(weights, size, {down: self.width}, bias=bias),
        )

    def mlp_size(self, index: int) -> int:
        return self.config.size("intermediate_size")

    def activation(self) -> op.Activation:
        return settings.activation_named(self.config.text(*self.activation_setting), self.config)

    def attention_norms(self, index: int) -> tuple[op.Norm | None, op.Norm | None]:
        """Of the block's input and of its output."""
        return self.norm(index, "input_layernorm"), None

    def feed_forward_norms(self, index: int) -> tuple[op.Norm | None, op.Norm | None]:
        return self.norm(index, "post_attention_layernorm"), None

    def head_norms(self, index: int) -> list[op.Norm]:
        parts, size = "qk" if self.normalises_heads else "", self.heads_of(index).size
        return [self.norm(index, f"self_attn.{part}_norm", size) for part in parts]

    def final_norm(self) -> op.Norm:
        return self.norm_named(f"{self.body}.{self.final_norm_name}", self.width)

    def norm(self, index: int, module: str, size: int | None = None) -> op.Norm:
        return self.norm_named(self.name(index, module), size or self.width)

    def norm_named(self, name: str, size: int) -> op.Norm:
        weight = self.weights.floats(f"{name}.weight", size)
        return op.Norm(weight + self.norm_offset if self.norm_offset else weight, self.epsilon)

    def name(self, index: int, module: str) -> str:
        """Of a layer's module. Two that have the same name are stored fused."""
        return f"{self.body}.layers.{index}.{self.names.get(module, module)}"
