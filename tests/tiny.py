"""Tiny checkpoints with random weights, in sizes that fill no vector and no panel exactly."""

import copy
import json
from pathlib import Path

import tokenizers
import torch
import transformers

VOCABULARY = 331
END = 1
# transformers' usual kernel for experts takes only rows that fill 16 bytes exactly.
_ANY_EXPERT_SIZE = {"experts_implementation": "eager"}

_CORPUS = [
    "the cat sat on the mat and the dog lay by the door",
    "one two three four five six seven eight nine ten",
    "def add(a, b):\n    return a + b\n",
]
_LLAMA = {
    "hidden_size": 54,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "bos_token_id": 0,
}
_T5 = {
    "d_model": 44,
    "d_kv": 12,
    "d_ff": 70,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "num_heads": 3,
    "relative_attention_num_buckets": 16,
    "relative_attention_max_distance": 20,
    "decoder_start_token_id": 0,
}
_LONG_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_BART = {
    "d_model": 42,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "encoder_attention_heads": 3,
    "decoder_attention_heads": 3,
    "encoder_ffn_dim": 50,
    "decoder_ffn_dim": 70,
    "max_position_embeddings": 256,
    "init_std": 0.1,
    "decoder_start_token_id": 2,
    "forced_eos_token_id": None,
}
_GPT2 = {
    "n_embd": 42,
    "n_head": 3,
    "n_layer": 2,
    "n_positions": 256,
    "initializer_range": 0.2,
    "bos_token_id": 0,
}
_MIXED_LAYERS = {"num_hidden_layers": 3, "sliding_window": 21}
_GRANITE = _LLAMA | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 35}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_GEMMA2 = _LLAMA | {
    "sliding_window": 8,
    "query_pre_attn_scalar": 30,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
}
_GEMMA4 = _LLAMA | {
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "full", *["sliding"] * 2, "full")],
    "sliding_window": 8,
    "global_head_dim": 28,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": False,
}
_GEMMA4_ALL = _GEMMA4 | {
    "attention_bias": True,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": VOCABULARY,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 21,
    "final_logit_softcapping": 4.0,
}
_T5GEMMA = _GEMMA2 | {"vocab_size": VOCABULARY, "hidden_size": 42, "attention_bias": True}
_QWEN_MOE = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
_QWEN35 = _LLAMA | {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 24,
    "attention_bias": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 19,
}
_QWEN35_MOE = _QWEN35 | _QWEN_MOE | {"shared_expert_intermediate_size": 30}
_MINISTRAL = _LLAMA | {
    "rope_parameters": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}
}
# By name: the model_type and its settings.
KINDS = {
    "llama": ("llama", _LLAMA),
    "llama-biased": (
        "llama",
        _LLAMA
        | {
            "attention_bias": True,
            "mlp_bias": True,
            "hidden_act": "gelu",
            "tie_word_embeddings": True,
        },
    ),
    "llama-wide-heads": ("llama", _LLAMA | {"head_dim": 80, "rope_parameters": _LONG_ROPE}),
    "llama-linear-rope": (
        "llama",
        _LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    ),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 8}),
    "mistral-unwindowed": ("mistral", _LLAMA | {"sliding_window": None}),
    "qwen2": (
        "qwen2",
        _LLAMA | _MIXED_LAYERS | {"use_sliding_window": True, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", _LLAMA),
    "gemma3": (
        "gemma3_text",
        _LLAMA
        | _MIXED_LAYERS
        | {
            "query_pre_attn_scalar": 30,
            "sliding_window_pattern": 2,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_local_base_freq": 500.0,
            "initializer_range": 0.05,
        },
    ),
    "gpt2": ("gpt2", _GPT2),
    "gpt2-rescaled": ("gpt2", _GPT2 | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50}),
    "t5": ("t5", _T5),
    "t5-gated": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("mt5", _T5),
    "bart": ("bart", _BART),
    "mbart": ("mbart", _BART | {"scale_embedding": True}),
    "marian": ("marian", _BART | {"scale_embedding": True, "activation_function": "swish"}),
    "m2m_100": ("m2m_100", _BART),
    "smollm3": (
        "smollm3",
        _LLAMA | _MIXED_LAYERS | {"no_rope_layer_interval": 2, "use_sliding_window": True},
    ),
    "phi3": (
        "phi3",
        _LLAMA
        | {
            "hidden_size": 72,
            "head_dim": 12,
            "sliding_window": 30,
            "partial_rotary_factor": 0.5,
            "original_max_position_embeddings": 20,
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0, 1.2, 1.5],
                "long_factor": [1.5, 4.0, 9.0],
            },
        },
    ),
    "olmo3": (
        "olmo3",
        _LLAMA | {"num_hidden_layers": 4, "sliding_window": 8, "rope_scaling": _YARN},
    ),
    "ministral3": ("ministral3", _MINISTRAL),
    "gemma4": ("gemma4_text", _GEMMA4_ALL),
    "t5gemma": (
        "t5gemma",
        {
            "encoder": _T5GEMMA | {"num_hidden_layers": 3},
            "decoder": _T5GEMMA,
            "tie_word_embeddings": False,
        },
    ),
    "granitemoe": ("granitemoe", _GRANITE | _EXPERTS),
    "qwen3-moe": (
        "qwen3_moe",
        _LLAMA | _QWEN_MOE | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "gpt-oss": (
        "gpt_oss",
        _LLAMA | _EXPERTS | {"sliding_window": 8, "rope_scaling": _YARN | {"truncate": False}},
    ),
    "granite-mamba": (
        "granitemoehybrid",
        _GRANITE
        | _EXPERTS
        | {
            "num_hidden_layers": 3,
            "layer_types": ["mamba", "attention", "mamba"],
            "shared_intermediate_size": 45,
            "mamba_n_heads": 6,
            "mamba_n_groups": 2,
            "mamba_d_state": 11,
            "mamba_chunk_size": 16,
        },
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", _QWEN35_MOE),
    "lfm2": (
        "lfm2",
        _LLAMA
        | {
            "num_hidden_layers": 4,
            "full_attn_idxs": [1, 3],
            "block_multiple_of": 9,
            "block_ffn_dim_multiplier": 1.3,
        },
    ),
}


def _around(text, **vision):
    """The settings of a multimodal model."""
    tokens = {"vocab_size": VOCABULARY, "eos_token_id": END, "pad_token_id": 0}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return {"text_config": text | tokens, "vision_config": sizes | vision}


_QWEN_VISION = {"depth": 1, "num_heads": 2, "out_hidden_size": 54, "num_position_embeddings": 4}
# These need no operation that those above lack, so they are only compared with transformers.
RELATIVES = {
    "llama-yarn": ("llama", _LLAMA | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
    "granite": ("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-attention": (
        "granitemoehybrid",
        _GRANITE
        | {
            "layer_types": ["attention"] * 2,
            "position_embedding_type": "rope",
            "num_local_experts": 0,
            "shared_intermediate_size": 45,
            "mamba_n_heads": 6,
        },
    ),
    # In transformers, these biases let the padding of a batch into the state.
    "granite-mamba-biased": (
        "granitemoehybrid",
        KINDS["granite-mamba"][1] | {"mamba_proj_bias": True, "mamba_conv_bias": False},
    ),
    "lfm2-biased": ("lfm2", KINDS["lfm2"][1] | {"conv_bias": True}),
    "olmo2": ("olmo2", _LLAMA),
    "gemma2": ("gemma2", _GEMMA2 | {"tie_word_embeddings": False}),
    "gemma4-plain": ("gemma4_text", _GEMMA4),
    "t5gemma-unbalanced": (
        "t5gemma",
        {
            "encoder": _T5GEMMA | {"hidden_size": 54, "num_key_value_heads": 3, "head_dim": 14},
            "decoder": _T5GEMMA,
        },
    ),
    "mixtral": ("mixtral", _LLAMA | _EXPERTS | {"intermediate_size": 64, "hidden_size": 48}),
    "qwen3.5": ("qwen3_5_text", _QWEN35),
    "gemma3-vision": ("gemma3", _around(KINDS["gemma3"][1], num_hidden_layers=1, image_size=32)),
    "gemma4-vision": (
        "gemma4",
        _around(_GEMMA4_ALL, num_hidden_layers=1, position_embedding_size=4),
    ),
    "mistral3": ("mistral3", _around(_LLAMA | {"sliding_window": 8}, num_hidden_layers=1)),
    "ministral3-vision": (
        "mistral3",
        _around(_MINISTRAL | {"model_type": "ministral3"}, num_hidden_layers=1),
    ),
    "qwen3.5-vision": ("qwen3_5", _around(_QWEN35, **_QWEN_VISION)),
    "qwen3.5-moe-vision": ("qwen3_5_moe", _around(_QWEN35_MOE, **_QWEN_VISION)),
}
_PLAIN = {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "bos_token_id": 0,
}
_WIDE = _PLAIN | {"intermediate_size": 70}
# Those that only the torch back end runs.
TORCH_KINDS = {
    "gpt_neox": ("gpt_neox", _WIDE),
    "opt": ("opt", _PLAIN | {"ffn_dim": 70, "init_std": 0.2}),
    "falcon": ("falcon", _PLAIN),
    "phi": ("phi", _WIDE),
    "llama4": (
        "llama4_text",
        _LLAMA
        | {
            "attention_chunk_size": 8,
            "no_rope_layer_interval": 2,
            "floor_scale": 4,
            "intermediate_size_mlp": 70,
            "num_local_experts": 2,
        },
    ),
    "llama-dynamic": (
        "llama",
        _LLAMA | {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    ),
    "xglm": ("xglm", _PLAIN | {"ffn_dim": 70, "init_std": 0.2, "tie_word_embeddings": False}),
    "t5-eager": ("t5", _T5 | {"attn_implementation": "eager"}),
    "pegasus": ("pegasus", _BART),
    "bloom": ("bloom", _PLAIN),
    "mpt": ("mpt", _PLAIN),
    "gpt_neo": (
        "gpt_neo",
        _PLAIN | {"attention_types": [[["global", "local"], 1]], "window_size": 24},
    ),
    "mamba": ("mamba", _PLAIN | {"tie_word_embeddings": False}),
    "rwkv": ("rwkv", {"hidden_size": 48, "num_hidden_layers": 2}),
    "switch": ("switch_transformers", _T5 | {"num_experts": 2, "expert_capacity": 4}),
}


def model_class(config):
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    seq2seq, causal = transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForCausalLM
    return seq2seq if config.is_encoder_decoder else causal


def build_model(kind, settings=None):
    torch.manual_seed(0)
    model_type, usual = (KINDS | RELATIVES | TORCH_KINDS)[kind]
    tokens = {"vocab_size": VOCABULARY, "eos_token_id": END, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(tokens | usual | (settings or {}))
    )
    model = model_class(config).from_config(config, **_ANY_EXPERT_SIZE)
    with torch.no_grad():
        # Norms start at one and biases at zero, which would hide a mix-up among them.
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1 or name.endswith("_bias"):
                tensor.add_(0.2 * torch.randn_like(tensor))
            if name.endswith("A_log") and model_type != "mamba":
                tensor.sub_(4)  # Or a state would be forgotten at once.
            if model_type == "gpt_oss" and name.endswith("gate_up_proj"):
                tensor.mul_(3)  # So that some values are clamped.
            if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
                tensor.mul_(0.3)  # Its attention has no scale, and would magnify rounding.
        if model_type in ("t5", "mt5", "mbart", "marian", "m2m_100", "pegasus"):
            model.get_input_embeddings().weight *= 0.2  # Or it would only repeat its last token.
    return model.eval()


def save_checkpoint(folder, kind, dtype="float32", tokenizer=None, settings=None, **saving):
    model = build_model(kind, settings)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **saving)
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        path = Path(folder, "config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | _ANY_EXPERT_SIZE))
    (tokenizer or build_tokenizer()).save_pretrained(folder)
    return folder


def build_tokenizer():
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 5,  # Real models pad their tables too.
        special_tokens=["<s>", "</s>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    )
