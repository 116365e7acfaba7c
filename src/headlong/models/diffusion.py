"""Masked diffusion models: LLaDA and Dream, and those that `headlong train` makes.

They are Llama's and Qwen2's blocks. Bidirectional attention comes from the masks of their rows.
"""

from dataclasses import replace

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.core.batch import Masking
from headlong.core.errors import HeadlongError, brief, unknown_name
from headlong.models.blocks import renamed
from headlong.models.llama import Llama
from headlong.models.operations import Architecture
from headlong.models.qwen import Qwen2
from headlong.models.rotary import without_long_rope

OWN_TYPE, FORMAT, FORMAT_VERSION = "headlong_diffusion", "headlong-diffusion", 1
ATTENTIONS = ("block", "full", "causal")

_LLADA_SETTINGS = {
    "hidden_size": "d_model",
    "intermediate_size": "mlp_hidden_size",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "max_position_embeddings": "max_sequence_length",
    "vocab_size": "embedding_size",
    "hidden_act": "activation_type",
    "tie_word_embeddings": "weight_tying",
}
# Its code has many switches. All published checkpoints set them so.
_LLADA_LAYOUT = {"block_type": "llama", "layer_norm_type": "rms", "rope": True} | dict.fromkeys(
    ("alibi", "attention_layer_norm", "bias_for_layer_norm", "clip_qkv", "include_bias"), False
)
_LLADA_LAYOUT |= dict.fromkeys(("include_qkv_bias", "input_emb_norm", "scale_logits"), False)
_LLADA_NAMES = {
    r"^model\.transformer\.wte": "model.embed_tokens",
    r"^model\.transformer\.ln_f": "model.norm",
    r"^model\.transformer\.ff_out": "lm_head",
    r"^model\.transformer\.blocks": "model.layers",
    r"\.attn_norm": ".input_layernorm",
    r"\.ff_norm": ".post_attention_layernorm",
    r"\.([qkv]_proj)": r".self_attn.\1",
    r"\.attn_out": ".self_attn.o_proj",
    r"\.up_proj": ".mlp.up_proj",
    r"\.ff_proj": ".mlp.gate_proj",
    r"\.ff_out": ".mlp.down_proj",
}


def describe_llada(config: Config, weights: Weights) -> Architecture:
    for key, usual in _LLADA_LAYOUT.items():
        if config.has(key) and config.values[key] != usual:
            raise HeadlongError(
                f"{key}={brief(config.values[key])} in {config.where} is not supported."
            )
    settings = {
        ours: config.values[key] for ours, key in _LLADA_SETTINGS.items() if config.has(key)
    }
    as_llama = Config({"rms_norm_eps": 1e-5, **config.values, **settings}, config.where)

    masking = Masking(config.token("mask_token_id", 126336))
    return _masked(Llama.describe(as_llama, renamed(weights, _LLADA_NAMES)), masking)


def describe_dream(config: Config, weights: Weights) -> Architecture:
    """It is tuned from a causal model, so each row predicts the next position."""
    masking = Masking(config.token("mask_token_id", 151666), shift=1)
    if config.flag("use_sliding_window", False):
        raise HeadlongError(f"use_sliding_window in {config.where} is not supported.")
    return _masked(Qwen2.describe(config, weights), masking)


def describe_own(config: Config, weights: Weights) -> Architecture:
    if config.size("format_version") > FORMAT_VERSION:
        raise HeadlongError(
            f"A later release of Headlong wrote {config.where}. Upgrade to read it."
        )
    if (attention := config.text("attention")) not in ATTENTIONS:
        raise unknown_name(f"attention in {config.where}:", attention, ATTENTIONS)
    llama = Llama.describe(config, weights)
    head = replace(llama.head, bias=weights.floats("lm_head.bias", config.size("vocab_size")))
    block = config.size("block_size") if attention == "block" else None
    masking = None if attention == "causal" else Masking(config.token("mask_token_id"), block=block)
    return _masked(replace(llama, head=head), masking)


def _masked(causal: Architecture, masking: Masking | None) -> Architecture:
    return replace(causal, decoder=without_long_rope(causal.decoder), masking=masking)
