"""RoBERTa and XLM-RoBERTa, with the head that fills gaps."""

from functools import partial

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor
from headlong.checkpoint.weights import Weights
from headlong.core.batch import Masking
from headlong.core.errors import NotNativeError
from headlong.models import blocks, settings
from headlong.models.layers import Attention, Layers
from headlong.models.operations import Architecture, Projection


def describe(config: Config, weights: Weights) -> Architecture:
    if config.flag("is_decoder", False):
        raise NotNativeError("The native engine runs RoBERTa only as a model that fills gaps.")
    width, vocabulary = config.size("hidden_size"), config.size("vocab_size")
    depth = config.size("num_hidden_layers", high=settings.MAX_EXTENT)
    inner = config.size("intermediate_size")
    heads = settings.equal_heads(config, "num_attention_heads", width)
    linear = partial(blocks.projection, weights, bias=True)
    norm = partial(
        blocks.layer_norm, weights, width=width, epsilon=config.number("layer_norm_eps", 1e-12)
    )
    activation = settings.activation_named(config.text("hidden_act", "gelu"), config)

    embeddings = "roberta.embeddings"
    names = [f"{embeddings}.word_embeddings.weight", "lm_head.decoder.weight"]
    table, decoder = blocks.tied_pair(config, weights, names, width)
    # Positions count from just after the padding token's id, and every token is of the first type.
    first, rows = config.token("pad_token_id", 1) + 1, config.size("max_position_embeddings", 512)
    positions = weights.floats(f"{embeddings}.position_embeddings.weight", rows, width)[first:]
    kinds = config.size("type_vocab_size", 2)
    kind = weights.floats(f"{embeddings}.token_type_embeddings.weight", kinds, width)[0]
    layers = Layers(table, heads)
    layers.add_positions(Tensor("positions", "F32", positions + kind))
    layers.normalise(norm(f"{embeddings}.LayerNorm"))
    for index in range(depth):
        layer = f"roberta.encoder.layer.{index}"
        parts = {f"{layer}.attention.self.{part}": width for part in ("query", "key", "value")}
        output = linear(width, {f"{layer}.attention.output.dense": width})
        attention = Attention(linear(width, parts), output, scale=heads.size**-0.5)
        layers.self_attention(index, attention, last=index == depth - 1)
        layers.normalise(norm(f"{layer}.attention.output.LayerNorm"))
        layers.feed_forward(
            linear(width, {f"{layer}.intermediate.dense": inner}, activation=activation),
            linear(inner, {f"{layer}.output.dense": width}),
        )
        layers.normalise(norm(f"{layer}.output.LayerNorm"))
    layers.transform(linear(width, {"lm_head.dense": width}, activation="gelu"))
    bias = weights.floats(weights.first_of("lm_head.decoder.bias", "lm_head.bias"), vocabulary)
    return Architecture(
        decoder=layers.program(),
        head=Projection((decoder,), norm("lm_head.layer_norm"), bias),
        heads=heads,
        context_length=len(positions),
        positions=len(positions),
        masking=Masking(None, fills_gaps=True),
    )
