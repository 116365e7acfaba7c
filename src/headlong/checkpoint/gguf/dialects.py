"""Ollama's converter names some things otherwise than llama.cpp's, and leaves others out."""

import re
from typing import Any

from headlong.checkpoint.gguf.header import StringArray, TensorEntry

_ARCHITECTURES = {"gptoss": "gpt-oss", "olmo3": "olmo2"}
# Without the architecture's prefix.
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_OMITTED: dict[str, dict[str, Any]] = {
    "gemma3": {"attention.layer_norm_rms_epsilon": 1e-6},
    "gpt-oss": {"rope.scaling.type": "yarn"},
}
# By architecture, or for all: patterns in the names of tensors, and what llama.cpp has there.
_TENSORS = {
    None: {
        r"\.attn_out\.": ".attn_output.",
        r"\.attn_sinks$": ".attn_sinks.weight",
        r"\.ssm_dt$": ".ssm_dt.bias",
        r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
    },
    "gpt-oss": {r"\.ffn_norm\.": ".post_attention_norm."},
    "lfm2": {r"^output_norm\.": "token_embd_norm."},
}
_PRE_TOKENIZERS = {"gpt-oss": "gpt-4o", "lfm2": "lfm2", "mistral3": "tekken"}
# The parts for images and sound, and the predictor of further tokens.
_NOT_FOR_TEXT = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
_LONG_CONTEXT = 2**17


def usual_architecture(name: str) -> str:
    return _ARCHITECTURES.get(name, name)


def usual_keys(metadata: dict[str, Any], architecture: str) -> dict[str, Any]:
    """Those under the architecture's prefix, without it."""
    prefix, usual = f"{architecture}.", usual_architecture(architecture)
    keys = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
    renamed = {new: keys[old] for old, new in _KEYS.items() if old in keys}
    omitted = _OMITTED.get(usual, {})
    # Ollama's Gemma 3 has the parts for images in the same file, and does not state its scaling.
    length = keys.get("context_length")
    if (
        usual == "gemma3"
        and "vision.block_count" in keys
        and type(length) is int
        and length >= _LONG_CONTEXT
    ):
        omitted = omitted | {"rope.scaling.factor": 8.0}
    return omitted | renamed | keys


def usual_tensors(entries: list[TensorEntry], architecture: str) -> list[TensorEntry]:
    entries = [entry for entry in entries if not entry.name.startswith(_NOT_FOR_TEXT)]
    for pattern, usual in (_TENSORS[None] | _TENSORS.get(architecture, {})).items():
        entries = [entry._replace(name=re.sub(pattern, usual, entry.name)) for entry in entries]
    return entries


def usual_tokenizer(metadata: dict[str, Any], architecture: str) -> dict[str, Any]:
    """The keys to replace."""
    model, pre = (str(metadata.get(f"tokenizer.ggml.{key}", "")) for key in ("model", "pre"))
    if (architecture, model) == ("gemma4", "llama"):
        return {"tokenizer.ggml.model": "gemma4"}
    if model != "gpt2" or pre not in ("", "default"):
        return {}
    tokens = metadata.get("tokenizer.ggml.tokens")
    if architecture == "llama" and isinstance(tokens, StringArray):
        is_llama3 = list(tokens)[128009:128010] == ["<|eot_id|>"]
        return {"tokenizer.ggml.pre": "llama-bpe"} if is_llama3 else {}
    known = _PRE_TOKENIZERS.get(architecture)
    return {"tokenizer.ggml.pre": known} if known else {}
