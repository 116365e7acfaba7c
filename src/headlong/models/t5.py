"""T5: the original, and version 1.1 with its gated feed-forward layers, as in Flan-T5.

ByT5 is version 1.1 on bytes, and mT5 differs from it only in its defaults.
"""

import math

import numpy as np
import numpy.typing as npt

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor
from headlong.checkpoint.weights import Weights
from headlong.core.batch import Floats
from headlong.core.errors import HeadlongError
from headlong.models.blocks import projection
from headlong.models.layers import Attention, Layers
from headlong.models.operations import Architecture, AttentionHeads, Norm, Program, Projection
from headlong.models.settings import MAX_EXTENT, activation_named

_ALIASES = {
    "head_dim": "d_kv",
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
}
# transformers ties these whatever the config says, but for those that are stored apart.
_TIED = [
    "shared.weight",
    "encoder.embed_tokens.weight",
    "decoder.embed_tokens.weight",
    "lm_head.weight",
]


def describe(config: Config, weights: Weights) -> Architecture:
    return _T5(config.with_aliases(_ALIASES), weights).architecture()


def describe_multilingual(config: Config, weights: Weights) -> Architecture:
    values = {"feed_forward_proj": "gated-gelu", **config.values, "scale_decoder_outputs": False}
    return describe(Config(values, config.where), weights)


def distance_buckets(buckets: int, reach: int, bidirectional: bool) -> npt.NDArray[np.int64]:
    """The bucket of each key from `reach` before its query to `reach` after it."""
    offsets = np.arange(-reach, reach + 1)
    one_side = buckets // 2 if bidirectional else buckets
    exact = one_side // 2
    if not 0 < exact < reach:
        raise HeadlongError(f"config.json asks for {buckets} buckets over a distance of {reach}.")
    distances = np.abs(offsets) if bidirectional else np.maximum(-offsets, 0)
    # Float32 throughout, as in training: some distances fall exactly on a bucket's edge.
    ratios = np.maximum(distances, exact).astype(np.float32) / np.float32(exact)
    logarithms = np.log(ratios.astype(np.float64)).astype(np.float32)
    steps = logarithms / np.float32(math.log(reach / exact)) * np.float32(one_side - exact)
    far = np.minimum(exact + steps.astype(np.int64), one_side - 1)
    bucket = np.where(distances < exact, distances, far)
    return np.where(bidirectional & (offsets > 0), bucket + one_side, bucket)


class _T5:
    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.weights = config, weights
        self.width, self.vocabulary = config.size("d_model"), config.size("vocab_size")
        count = config.size("num_heads", high=MAX_EXTENT)
        self.heads = AttentionHeads(count, count, config.size("d_kv", high=MAX_EXTENT))
        self.inner = count * self.heads.size
        self.encoder_depth = config.size("num_layers", high=MAX_EXTENT)
        self.decoder_depth = config.size("num_decoder_layers", self.encoder_depth, MAX_EXTENT)

    def architecture(self) -> Architecture:
        # Only the original was trained with a tied head, and scales the head's input to suit.
        tied = self.config.flag("tie_word_embeddings", True)
        scale = self.width**-0.5 if self.config.flag("scale_decoder_outputs", tied) else 1.0
        return Architecture(
            encoder=self.encoder(),
            decoder=self.decoder(),
            head=Projection((self.table("lm_head"),), self.norm("decoder.final_layer_norm", scale)),
            heads=self.heads,
            context_length=self.config.size("n_positions", 1024),
        )

    def table(self, name: str) -> Tensor:
        return self.weights.tied(f"{name}.weight", _TIED, self.vocabulary, self.width)

    def encoder(self) -> Program:
        layers = Layers(self.table("encoder.embed_tokens"), self.heads)
        bias = self.distance_bias("encoder")
        for index in range(self.encoder_depth):
            layer = f"encoder.block.{index}.layer"
            # No layer's keys outlive it, so all use KV layer 0.
            layers.self_attention(0, self.attention(f"{layer}.0", "SelfAttention", "qkv", bias))
            layers.feed_forward(*self.feed_forward(f"{layer}.1"))
        norm = self.norm("encoder.final_layer_norm")
        cross = [f"decoder.block.{i}.layer.1.EncDecAttention" for i in range(self.decoder_depth)]
        layers.store_cross_kv([self.fused(name, "kv", norm) for name in cross])
        return layers.program()

    def decoder(self) -> Program:
        layers = Layers(self.table("decoder.embed_tokens"), self.heads)
        bias = self.distance_bias("decoder")
        for index in range(self.decoder_depth):
            layer = f"decoder.block.{index}.layer"
            layers.self_attention(index, self.attention(f"{layer}.0", "SelfAttention", "qkv", bias))
            layers.cross_attention(index, self.attention(f"{layer}.1", "EncDecAttention", "q"))
            layers.feed_forward(*self.feed_forward(f"{layer}.2"))
        return layers.program()

    def norm(self, name: str, scale: float = 1.0) -> Norm:
        weight = self.weights.floats(f"{name}.weight", self.width) * np.float32(scale)
        return Norm(weight, self.config.number("layer_norm_epsilon", 1e-6))

    def fused(self, name: str, parts: str, norm: Norm) -> Projection:
        outputs = {f"{name}.{part}": self.inner for part in parts}
        return projection(self.weights, self.width, outputs, norm=norm)

    def attention(self, layer: str, kind: str, parts: str, bias: Floats | None = None) -> Attention:
        return Attention(
            self.fused(f"{layer}.{kind}", parts, self.norm(f"{layer}.layer_norm")),
            projection(self.weights, self.inner, {f"{layer}.{kind}.o": self.width}),
            scale=1.0,
            distance_bias=bias,
        )

    def feed_forward(self, layer: str) -> tuple[Projection, Projection]:
        kind, size = self.config.text("feed_forward_proj", "relu"), self.config.size("d_ff")
        gated = self.config.flag("is_gated_act", kind.startswith("gated-"))
        name = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        parts = ["wi_0", "wi_1"] if gated else ["wi"]
        up = projection(
            self.weights,
            self.width,
            {f"{layer}.DenseReluDense.{part}": size for part in parts},
            norm=self.norm(f"{layer}.layer_norm"),
            activation=activation_named(self.config.text("dense_act_fn", name), self.config),
            gated=gated,
        )
        return up, projection(self.weights, size, {f"{layer}.DenseReluDense.wo": self.width})

    def distance_bias(self, module: str) -> Floats:
        buckets = self.config.size("relative_attention_num_buckets", 32)
        reach = self.config.size("relative_attention_max_distance", 128, high=2**15)
        name = f"{module}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        by_bucket = self.weights.floats(name, buckets, self.heads.queries)
        by_distance = by_bucket[distance_buckets(buckets, reach, bidirectional=module == "encoder")]
        return np.ascontiguousarray(by_distance.T)
