"""Llama, and the models that share its layout, such as SmolLM2."""

from functools import partial

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.models.blocks import MOST_OF_A_KIND, Layers, activation_named, projection
from headlong.models.operations import Architecture, Heads, Norm, Projection
from headlong.models.rotary import rotary_frequencies


def describe(config: Config, weights: Weights) -> Architecture:
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    depth = config.size("num_hidden_layers", high=MOST_OF_A_KIND)
    query_heads = config.size("num_attention_heads", high=MOST_OF_A_KIND)
    heads = Heads(
        queries=query_heads,
        keys=config.size("num_key_value_heads", query_heads),
        size=config.size("head_dim", width // query_heads, high=MOST_OF_A_KIND),
    )
    queries, keys = heads.queries * heads.size, heads.keys * heads.size
    vocabulary = config.size("vocab_size")
    activation = activation_named(config.text("hidden_act", "silu"), config)
    attention = partial(projection, weights, bias=config.flag("attention_bias", False))
    mlp = partial(projection, weights, bias=config.flag("mlp_bias", False))

    def norm(name: str) -> Norm:
        return Norm(weights.floats(f"{name}.weight", width), config.number("rms_norm_eps", 1e-6))

    embedding_name, head_name = "model.embed_tokens.weight", "lm_head.weight"
    if config.flag("tie_word_embeddings", False):
        embedding_name = weights.first_of(embedding_name, head_name)
        head_name = weights.first_of(head_name, embedding_name)

    layers = Layers(weights.tensor(embedding_name, vocabulary, width), heads)
    angles = layers.rotary_angles(rotary_frequencies(config, heads.size))
    for index in range(depth):
        layer = f"model.layers.{index}"
        sizes = {"q": queries, "k": keys, "v": keys}
        layers.self_attention(
            index,
            attention(
                width,
                {f"{layer}.self_attn.{part}_proj": size for part, size in sizes.items()},
                norm=norm(f"{layer}.input_layernorm"),
            ),
            attention(queries, {f"{layer}.self_attn.o_proj": width}),
            scale=heads.size**-0.5,
            angles=angles,
            last=index == depth - 1,
        )
        layers.feed_forward(
            mlp(
                width,
                {f"{layer}.mlp.gate_proj": inner, f"{layer}.mlp.up_proj": inner},
                norm=norm(f"{layer}.post_attention_layernorm"),
                activation=activation,
                gated=True,
            ),
            mlp(inner, {f"{layer}.mlp.down_proj": width}),
        )
    return Architecture(
        decoder=layers.program(),
        head=Projection((weights.tensor(head_name, vocabulary, width),), norm("model.norm")),
        heads=heads,
        planes=depth,
        vocabulary_size=vocabulary,
        context_length=config.size("max_position_embeddings", 2048),
    )
