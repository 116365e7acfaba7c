"""A multi-token prediction head: a further layer of the target's own type."""

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongError, brief
from headlong.models import multimodal
from headlong.models import operations as op
from headlong.models.blocks import projection, renamed
from headlong.models.designs import DraftNetwork
from headlong.models.drafters.design import (
    CONTEXT,
    HEAD,
    STEP,
    TOKENS,
    DraftTarget,
    FeatureDesign,
)
from headlong.models.drafters.eagle3 import USUAL_SPAN
from headlong.models.layers import Layers
from headlong.models.llama import Llama
from headlong.models.qwen import Qwen3
from headlong.models.qwen3_5 import Qwen35, Qwen35Moe

# A checkpoint that has this has a head.
MTP_WEIGHT = "mtp.fc.weight"
_FAMILIES: dict[str, type[Llama]] = {
    "qwen3": Qwen3,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
}
# From the names of `speculators` to Qwen3.5's.
_NAMES = {
    r"^mtp_layers\.0\.token_layernorm": "mtp.pre_fc_norm_embedding",
    r"^mtp_layers\.0\.hidden_layernorm": "mtp.pre_fc_norm_hidden",
    r"^mtp_layers\.0\.input_proj": "mtp.fc",
    r"^mtp_layers\.0\.final_layernorm": "mtp.norm",
    r"^mtp_layers\.0\.": "mtp.layers.0.",
}


def text_config(config: Config) -> Config:
    outer = config.values.get("model_type")
    return multimodal.text_config(config) if outer in multimodal.TEXT_TYPES else config


def declares_mtp(config: Config) -> bool:
    """Its weights may lack the head all the same: transformers does not save it."""
    text = text_config(config)
    return text.values.get("model_type") in _FAMILIES and bool(
        text.values.get("mtp_num_hidden_layers")
    )


def describe_mtp(config: Config, weights: Weights, target: DraftTarget) -> FeatureDesign:
    """Its first layer drafts every token."""
    config = text_config(config)
    if (family := _FAMILIES.get(kind := config.text("model_type"))) is None:
        raise HeadlongError(
            f"{target.name} has a layer of the type {brief(kind)}, and an MTP head's must be one "
            f"of {', '.join(_FAMILIES)}."
        )
    one_layer = {**config.values, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    model = family(Config(one_layer, config.where), renamed(weights, _NAMES))
    model.body = "mtp"
    attention, width = model.attention(0), model.width
    token_norm, state_norm = (
        model.norm_named(f"mtp.pre_fc_norm_{part}", width) for part in ("embedding", "hidden")
    )
    fusion = projection(model.weights, 2 * width, {"mtp.fc": width})
    table = target.shared(TOKENS)
    layers, state, joined = Layers(table, model.heads), op.Buffer(width), op.Buffer(2 * width)
    layers.add(
        *model.rope_tables.values(),
        op.Normalise(token_norm, layers.hidden, joined),
        op.Normalise(state_norm, state, state),
        op.Multiply(state.columns(), joined.columns(width)),
        op.Linear(fusion, joined, layers.hidden),
    )
    layers.self_attention(len(target.kv_shapes), attention, last=True)
    model.add_feed_forward(layers, 0)
    layers.normalise(model.final_norm())
    operations, hidden = layers.program().operations, layers.hidden
    normalised = target.final_norm(state)
    return FeatureDesign(
        kind="mtp",
        span=USUAL_SPAN,
        networks={
            name: DraftNetwork([op.Load(state), *opening, *operations], hidden, feedback=hidden)
            for name, opening in ((CONTEXT, normalised), (STEP, []))
        },
        head=op.Projection((target.shared(HEAD),)),
        aux_layers=(target.depth,),
        kv_shapes=[op.KVShape(model.heads.keys, model.heads.size)],
    )
