"""Architectures: one file for each family of `model_type`s."""

from collections.abc import Callable
from typing import TypeAlias

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.core.errors import NotNativeError, brief
from headlong.models import (
    bart,
    diffusion,
    gemma3_text,
    gpt2,
    llama,
    mistral,
    modernbert,
    qwen,
    roberta,
    t5,
)
from headlong.models.operations import Architecture

Describe: TypeAlias = Callable[[Config, Weights], Architecture]

# The torch back end runs only models that write from left to right.
NATIVE_ONLY: dict[str, Describe] = {
    "Dream": diffusion.describe_dream,
    "llada": diffusion.describe_llada,
    diffusion.OWN_TYPE: diffusion.describe_own,
    "modernbert": modernbert.describe,
    "roberta": roberta.describe,
    "xlm-roberta": roberta.describe,
}
ARCHITECTURES: dict[str, Describe] = NATIVE_ONLY | {
    "bart": bart.BART.describe,
    "gemma3_text": gemma3_text.Gemma3.describe,
    "gpt2": gpt2.describe,
    "llama": llama.Llama.describe,
    "m2m_100": bart.M2M100.describe,
    "marian": bart.MARIAN.describe,
    "mbart": bart.MBART.describe,
    "mistral": mistral.Mistral.describe,
    "mt5": t5.describe_multilingual,
    "qwen2": qwen.Qwen2.describe,
    "qwen3": qwen.Qwen3.describe,
    "t5": t5.describe,
}


def find_architecture(config: Config) -> Describe:
    model_type = config.text("model_type")
    if model_type not in ARCHITECTURES:
        raise NotNativeError(f"The native engine lacks the architecture {brief(model_type)}.")
    if config.has("quantization_config"):
        raise NotNativeError("The native engine cannot read a quantized checkpoint.")
    if config.values.get("per_layer_config"):
        raise NotNativeError(
            f"The native engine lacks per_layer_config, which {config.where} sets."
        )
    if model_type not in NATIVE_ONLY and not config.flag("is_causal", True):
        raise NotNativeError(f"The native engine lacks is_causal=false, which {config.where} sets.")
    return ARCHITECTURES[model_type]
