"""Architectures: one file for each family of `model_type`s."""

from collections.abc import Callable
from typing import TypeAlias

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.core.errors import NotNativeError, brief
from headlong.models import (
    bart,
    diffusion,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    granitemoehybrid,
    lfm2,
    llama,
    mistral,
    modernbert,
    multimodal,
    olmo,
    phi3,
    qwen,
    qwen3_5,
    roberta,
    smollm3,
    t5,
    t5gemma,
    whisper,
)
from headlong.models.operations import Architecture
from headlong.models.settings import unsupported

Describe: TypeAlias = Callable[[Config, Weights], Architecture]


def _describe_text_model(config: Config, weights: Weights) -> Architecture:
    text = multimodal.text_config(config)
    return find_architecture(text)(text, multimodal.text_weights(weights))


# The torch back end takes no audio, and runs only models that write from left to right.
WHISPER = "whisper"
NATIVE_ONLY: dict[str, Describe] = {
    "Dream": diffusion.describe_dream,
    "llada": diffusion.describe_llada,
    diffusion.OWN_TYPE: diffusion.describe_own,
    "modernbert": modernbert.describe,
    "roberta": roberta.describe,
    "xlm-roberta": roberta.describe,
}
ARCHITECTURES: dict[str, Describe] = {
    **NATIVE_ONLY,
    **dict.fromkeys(multimodal.TEXT_TYPES, _describe_text_model),
    "bart": bart.BART.describe,
    "gemma2": gemma.Gemma2.describe,
    "gemma3_text": gemma.Gemma3.describe,
    "gemma4_text": gemma4.Gemma4.describe,
    "gpt2": gpt2.describe,
    "gpt_oss": gpt_oss.GptOss.describe,
    "granite": granite.Granite.describe,
    "granitemoe": granite.GraniteMoe.describe,
    "granitemoehybrid": granitemoehybrid.GraniteMoeHybrid.describe,
    "lfm2": lfm2.Lfm2.describe,
    "llama": llama.Llama.describe,
    "m2m_100": bart.M2M100.describe,
    "marian": bart.MARIAN.describe,
    "mbart": bart.MBART.describe,
    "ministral3": mistral.Ministral3.describe,
    "mistral": mistral.Mistral.describe,
    "mixtral": mistral.Mixtral.describe,
    "mt5": t5.describe_multilingual,
    "olmo2": olmo.Olmo2.describe,
    "olmo3": olmo.Olmo3.describe,
    "phi3": phi3.Phi3.describe,
    "qwen2": qwen.Qwen2.describe,
    "qwen3": qwen.Qwen3.describe,
    "qwen3_5_moe_text": qwen3_5.Qwen35Moe.describe,
    "qwen3_5_text": qwen3_5.Qwen35.describe,
    "qwen3_moe": qwen.Qwen3Moe.describe,
    "smollm3": smollm3.SmolLM3.describe,
    "t5": t5.describe,
    "t5gemma": t5gemma.describe,
    WHISPER: whisper.describe,
}


def find_architecture(config: Config) -> Describe:
    model_type = config.text("model_type")
    if model_type not in ARCHITECTURES:
        raise NotNativeError(f"The native engine lacks the architecture {brief(model_type)}.")
    if config.has("quantization_config"):
        method = config.section("quantization_config").values.get("quant_method")
        if (model_type, method) != ("gpt_oss", "mxfp4"):
            named = f" with {brief(method)}" if method else ""
            raise NotNativeError(f"The native engine cannot read a checkpoint quantized{named}.")
    if config.values.get("per_layer_config") and model_type != "gemma4_text":
        raise unsupported(config, "per_layer_config")
    if model_type not in NATIVE_ONLY and not config.flag("is_causal", True):
        raise unsupported(config, "is_causal=false")
    return ARCHITECTURES[model_type]
