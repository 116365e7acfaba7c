"""GPT-2."""

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.models import blocks, settings
from headlong.models.layers import Attention, Layers
from headlong.models.operations import Activation, Architecture, Norm, Projection

_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def describe(config: Config, weights: Weights) -> Architecture:
    config = config.with_aliases(_ALIASES)
    width, positions = config.size("n_embd"), config.size("n_positions", 1024)
    depth = config.size("n_layer", high=settings.MAX_EXTENT)
    inner, heads = config.size("n_inner", 4 * width), settings.equal_heads(config, "n_head", width)
    gelu = settings.activation_named(config.text("activation_function", "gelu_new"), config)
    scale = heads.size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)

    def norm(name: str) -> Norm:
        return blocks.layer_norm(weights, name, width, config.number("layer_norm_epsilon", 1e-5))

    def linear(
        name: str, inputs: int, outputs: int, norm: Norm | None = None, then: Activation = "none"
    ) -> Projection:
        # GPT-2 stores its matrices with the inputs first, except in GGUF.
        if config.flag("outputs_first", False):
            matrix = weights.tensor(f"{name}.weight", outputs, inputs)
        else:
            matrix = weights.tensor(f"{name}.weight", inputs, outputs).transposed()
        return Projection((matrix,), norm, weights.floats(f"{name}.bias", outputs), then)

    names = ["transformer.wte.weight", "lm_head.weight"]
    table, head = blocks.tied_pair(config, weights, names, width)
    layers = Layers(table, heads)
    layers.add_positions(weights.tensor("transformer.wpe.weight", positions, width))
    for index in range(depth):
        layer = f"transformer.h.{index}"
        attention = Attention(
            linear(f"{layer}.attn.c_attn", width, 3 * width, norm(f"{layer}.ln_1")),
            linear(f"{layer}.attn.c_proj", width, width),
            scale=scale / (index + 1 if by_depth else 1),
        )
        layers.self_attention(index, attention, last=index == depth - 1)
        layers.feed_forward(
            linear(f"{layer}.mlp.c_fc", width, inner, norm(f"{layer}.ln_2"), gelu),
            linear(f"{layer}.mlp.c_proj", inner, width),
        )
    return Architecture(
        decoder=layers.program(),
        head=Projection((head,), norm("transformer.ln_f")),
        heads=heads,
        context_length=positions,
        positions=positions,
    )
