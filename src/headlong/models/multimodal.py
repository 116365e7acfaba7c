"""The text model inside a checkpoint that also takes images or sound."""

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.core.errors import NotNativeError, brief
from headlong.models.blocks import renamed

# By the checkpoint's model_type, those of its text model. The first is the usual one.
TEXT_TYPES = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "mistral3": ("mistral", "ministral3"),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
}
_PREFIXES = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^(model\.)?language_model\.(model\.)?": "model.",
}


def text_config(config: Config) -> Config:
    outer, text = config.text("model_type"), config.section("text_config")
    inner = text.text("model_type", TEXT_TYPES[outer][0])
    if inner not in TEXT_TYPES[outer]:
        raise NotNativeError(f"The native engine lacks {outer} around {brief(inner)}.")
    key = "tie_word_embeddings"
    tied = config.flag(key, not outer.startswith("qwen")) or text.flag(key, False)
    values = {**text.values, "model_type": inner, key: tied}
    if outer == "gemma3":
        # transformers applies it only to a text model that stands alone.
        values["final_logit_softcapping"] = None
    return Config(values, text.where)


def text_weights(weights: Weights) -> Weights:
    return renamed(weights, _PREFIXES)
