"""ModernBERT, with the head that fills gaps."""

from dataclasses import replace

import numpy as np

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.core import checks
from headlong.core.batch import Masking
from headlong.models import blocks, settings
from headlong.models.layers import Attention, Layers
from headlong.models.operations import Architecture, Norm, Projection, RopeTable
from headlong.models.rotary import rope_of_layers, rope_table, without_long_rope


def describe(config: Config, weights: Weights) -> Architecture:
    width, vocabulary = config.size("hidden_size"), config.size("vocab_size")
    depth = config.size("num_hidden_layers", high=settings.MAX_EXTENT)
    inner = config.size("intermediate_size")
    heads = settings.equal_heads(config, "num_attention_heads", width)

    def norm(name: str) -> Norm:
        biased = config.flag("norm_bias", False)
        bias = weights.floats(f"{name}.bias", width) if biased else np.zeros(width, np.float32)
        return Norm(weights.floats(f"{name}.weight", width), config.number("norm_eps", 1e-5), bias)

    def linear(
        name: str, inputs: int, outputs: int, bias: str, before: Norm | None = None
    ) -> Projection:
        return blocks.projection(
            weights, inputs, {name: outputs}, norm=before, bias=config.flag(bias, False)
        )

    names = ["model.embeddings.tok_embeddings.weight", "decoder.weight"]
    table, decoder = blocks.tied_pair(config, weights, names, width)
    radius = config.size("sliding_window", max(1, config.size("local_attention", 128) // 2))
    layers = Layers(table, heads)
    layers.normalise(norm("model.embeddings.norm"))
    ropes = {local: _rope(config, local, heads.size) for local in (False, True)}
    layers.add(*ropes.values())
    for index, local in enumerate(_local_layers(config, depth)):
        layer = f"model.layers.{index}"
        before = norm(f"{layer}.attn_norm") if index else None
        attention = Attention(
            linear(f"{layer}.attn.Wqkv", width, 3 * width, "attention_bias", before),
            linear(f"{layer}.attn.Wo", width, width, "attention_bias"),
            scale=heads.size**-0.5,
            angles=ropes[local].out,
            radius=radius if local else None,
        )
        layers.self_attention(index, attention, last=index == depth - 1)
        up = linear(f"{layer}.mlp.Wi", width, 2 * inner, "mlp_bias", norm(f"{layer}.mlp_norm"))
        halves = up.weights[0].rows(slice(inner)), up.weights[0].rows(slice(inner, None))
        activation = settings.activation_named(config.text("hidden_activation", "gelu"), config)
        layers.feed_forward(
            replace(up, weights=halves, activation=activation, gated=True),
            linear(f"{layer}.mlp.Wo", inner, width, "mlp_bias"),
        )
    dense = linear("head.dense", width, width, "classifier_bias", norm("model.final_norm"))
    activation = settings.activation_named(config.text("classifier_activation", "gelu"), config)
    layers.transform(replace(dense, activation=activation))
    bias = weights.floats("decoder.bias", vocabulary) if config.flag("decoder_bias", True) else None
    return Architecture(
        decoder=without_long_rope(layers.program()),
        head=Projection((decoder,), norm("head.norm"), bias),
        heads=heads,
        context_length=config.size("max_position_embeddings", 8192),
        masking=Masking(None, fills_gaps=True),
    )


def _local_layers(config: Config, depth: int) -> list[bool]:
    every = config.size("global_attn_every_n_layers", 3)
    if not config.has("layer_types"):
        return [index % every > 0 for index in range(depth)]
    kinds = checks.items("layer_types", config.values["layer_types"], "a list")
    checks.integer(f"The number of layer_types in {config.where}", len(kinds), depth, depth)
    return [kind == "sliding_attention" for kind in kinds]


def _rope(config: Config, local: bool, head_size: int) -> RopeTable:
    # Before transformers 5, the bases stood at the top of the config.
    key, usual = ("local_rope_theta", 1e4) if local else ("global_rope_theta", 16e4)
    rope = rope_of_layers(config, local, scaled=True)
    return rope_table(rope, head_size, config.number(key, usual))
