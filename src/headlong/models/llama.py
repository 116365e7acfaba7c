"""Llama, whose layout most decoder-only models share. Those override what they do differently."""

from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.core import checks
from headlong.core.batch import Floats
from headlong.core.errors import HeadlongError
from headlong.models.blocks import MAX_EXTENT, Layers, activation_named, projection, tied_pair
from headlong.models.operations import Architecture, AttentionHeads, Buffer, Norm, Projection
from headlong.models.rotary import rotary_frequencies


class Llama:
    # What transformers assumes for a key that the config lacks.
    defaults: Mapping[str, object] = MappingProxyType({"max_position_embeddings": 2048})
    ties_by_default = False
    normalises_heads = False
    # Whether the family has the setting mlp_bias.
    may_have_mlp_bias = True
    # Where the config gives none; 0 stands for the width over the heads.
    usual_head_size = 0
    # Whether transformers fills in layer_types, where the config lacks it.
    lists_layer_types = False
    activation_setting = ("hidden_act", "silu")

    def __init__(self, config: Config, weights: Weights) -> None:
        config = config.with_defaults(self.defaults)
        self.config, self.weights = config, weights
        self.width = config.size("hidden_size")
        self.depth = config.size("num_hidden_layers", high=MAX_EXTENT)
        queries = config.size("num_attention_heads", high=MAX_EXTENT)
        size = config.size("head_dim", self.usual_head_size or self.width // queries, MAX_EXTENT)
        self.heads = AttentionHeads(queries, config.size("num_key_value_heads", queries), size)

    @classmethod
    def describe(cls, config: Config, weights: Weights) -> Architecture:
        return cls(config, weights).architecture()

    def architecture(self) -> Architecture:
        names = ["model.embed_tokens.weight", "lm_head.weight"]
        table, head = tied_pair(self.config, self.weights, names, self.width, self.ties_by_default)
        layers = Layers(table, self.heads, self.embedding_scale())
        angles = {
            sliding: layers.rope_table(self.frequencies(sliding))
            for sliding in {window is not None for window in self.windows}
        }
        for index, window in enumerate(self.windows):
            self.add_attention(layers, index, angles[window is not None], window)
            self.add_feed_forward(layers, f"model.layers.{index}")
        return Architecture(
            decoder=layers.program(),
            head=Projection((head,), self.norm("model.norm")),
            heads=self.heads,
            context_length=self.context_length(),
        )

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

    def add_attention(self, layers: Layers, index: int, angles: Buffer, window: int | None) -> None:
        layer, heads = f"model.layers.{index}", self.heads
        name = f"{layer}.self_attn"
        queries, keys = heads.queries * heads.size, heads.keys * heads.size
        parts = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        bias_in, bias_out = self.attention_biases()
        head_norms = None
        if self.normalises_heads:
            head_norms = (
                self.norm(f"{name}.q_norm", heads.size),
                self.norm(f"{name}.k_norm", heads.size),
            )
        before, after = self.attention_norms(layer)
        layers.self_attention(
            index,
            projection(self.weights, self.width, parts, norm=before, bias=bias_in),
            projection(self.weights, queries, {f"{name}.o_proj": self.width}, bias=bias_out),
            scale=self.attention_scale(),
            angles=angles,
            window=window,
            head_norms=head_norms,
            output_norm=after,
            last=index == self.depth - 1,
        )

    def add_feed_forward(self, layers: Layers, layer: str) -> None:
        inner = self.config.size("intermediate_size")
        bias = self.may_have_mlp_bias and self.config.flag("mlp_bias", False)
        before, after = self.feed_forward_norms(layer)
        up = projection(
            self.weights,
            self.width,
            {f"{layer}.mlp.gate_proj": inner, f"{layer}.mlp.up_proj": inner},
            norm=before,
            bias=bias,
            activation=activation_named(self.config.text(*self.activation_setting), self.config),
            gated=True,
        )
        down = projection(self.weights, inner, {f"{layer}.mlp.down_proj": self.width}, bias=bias)
        layers.feed_forward(up, down, after)

    @cached_property
    def windows(self) -> list[int | None]:
        """Each layer's sliding window."""
        window = self.window()
        if window is None or not self.config.has("layer_types"):
            return [window if self.slides(index) else None for index in range(self.depth)]
        kinds = checks.items("layer_types", self.config.values["layer_types"], "a list")
        if len(kinds) != self.depth or any(
            k not in ("full_attention", "sliding_attention") for k in kinds
        ):
            raise HeadlongError(
                f"{self.config.where} needs a known entry of layer_types for each layer."
            )
        return [window if kind == "sliding_attention" else None for kind in kinds]

    def window(self) -> int | None:
        return None

    def slides(self, index: int) -> bool:
        """Whether the layer has the window, where the config does not list the layers' types."""
        return True

    def embedding_scale(self) -> float:
        return 1.0

    def attention_scale(self) -> float:
        return float(self.heads.size**-0.5)

    def attention_biases(self) -> tuple[bool, bool]:
        """Of the queries, keys and values, and of the output."""
        return (self.config.flag("attention_bias", False),) * 2

    def frequencies(self, sliding: bool) -> Floats:
        return rotary_frequencies(self.config, self.heads.size)

    def attention_norms(self, layer: str) -> tuple[Norm, Norm | None]:
        """Of the block's input and of its output."""
        return self.norm(f"{layer}.input_layernorm"), None

    def feed_forward_norms(self, layer: str) -> tuple[Norm, Norm | None]:
        return self.norm(f"{layer}.post_attention_layernorm"), None

    def norm(self, name: str, size: int | None = None) -> Norm:
        weight = self.weights.floats(f"{name}.weight", size or self.width)
        return Norm(weight, self.config.number("rms_norm_eps", 1e-6))
