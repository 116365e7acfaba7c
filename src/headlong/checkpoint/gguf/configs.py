"""The config.json that each of GGUF's architectures amounts to."""

from typing import Any

from headlong.checkpoint.gguf.hyperparameters import Hyperparameters
from headlong.core.errors import HeadlongError

_Values = dict[str, Any]
# Gemma's 27B models alone scale queries by the width over the heads, and a file does not say so.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3_text": 62}


def _decoder(model_type: str, of: Hyperparameters) -> _Values:
    return {
        "model_type": model_type,
        "vocab_size": of.shape("token_embd.weight")[0],
        "hidden_size": of.width,
        "num_hidden_layers": of.depth,
        "num_attention_heads": of.heads,
        "num_key_value_heads": max(of.by_layer("attention.head_count_kv", of.heads)),
        "head_dim": of.head_size,
        "max_position_embeddings": of.keys.size("context_length"),
        "rms_norm_eps": of.keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": of.rope(),
        "tie_word_embeddings": not of.has("output.weight"),
        "attention_bias": of.has("attn_output.bias") or of.has("attn_q.bias"),
        "mlp_bias": of.has("ffn_down.bias"),
    } | ({"intermediate_size": of.shape("ffn_down.weight")[1]} if of.has("ffn_down.weight") else {})


def _experts(
    of: Hyperparameters, count: str, width: str, active: str = "num_experts_per_tok"
) -> _Values:
    experts, _, inner = of.shape("ffn_down_exps.weight", rank=3)
    return {count: experts, width: inner, active: of.keys.size("expert_used_count")}


def _windows(of: Hyperparameters, period: int) -> _Values:
    return {"sliding_window": of.window, "layer_types": of.layer_types(period)}


def _rope_by_layer_type(full: _Values, sliding_base: float) -> _Values:
    sliding = {"rope_type": "default", "rope_theta": sliding_base}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def llama(of: Hyperparameters) -> _Values:
    """Mistral and Mixtral have this name too. The file does not keep a sliding window."""
    if of.has("ffn_gate_inp.weight"):
        return _decoder("mixtral", of) | _experts(of, "num_local_experts", "intermediate_size")
    return _decoder("llama", of)


def smollm3(of: Hyperparameters) -> _Values:
    rotated = [int((layer + 1) % 4 != 0) for layer in range(of.depth)]
    if of.keys.has("attention.rope_pattern"):
        rotated = of.by_layer("attention.rope_pattern")
    return _decoder("smollm3", of) | {"no_rope_layers": rotated}


def mistral3(of: Hyperparameters) -> _Values:
    config: _Values = _decoder("mistral", of) | {"sliding_window": None}
    if beta := of.numbers({"attention.temperature_scale": "llama_4_scaling_beta"}):
        original = of.keys.size("rope.scaling.original_context_length")
        config["rope_parameters"] |= beta | {"original_max_position_embeddings": original}
        config["model_type"] = "ministral3"
    return config


def qwen2(of: Hyperparameters) -> _Values:
    return _decoder("qwen2", of)


def qwen3(of: Hyperparameters) -> _Values:
    return _decoder("qwen3", of)


def qwen3_moe(of: Hyperparameters) -> _Values:
    return (
        _decoder("qwen3_moe", of)
        | _experts(of, "num_experts", "moe_intermediate_size")
        | {"norm_topk_prob": True}
    )


def qwen3_5(of: Hyperparameters) -> _Values:
    keys, recurrent = of.keys, of.layers_with("ssm_out.weight")
    heads = keys.size("ssm.time_step_rank")
    return _decoder("qwen3_5_text", of) | {
        "layer_types": ["linear_attention" if one else "full_attention" for one in recurrent],
        "mtp_num_hidden_layers": of.blocks - of.depth,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
        "linear_num_value_heads": heads,
        "tiled_value_heads": keys.flag("ssm.v_head_reordered", True),
        "rope_parameters": {"partial_rotary_factor": 1.0} | of.rope(),
    }


def qwen3_5_moe(of: Hyperparameters) -> _Values:
    return (
        qwen3_5(of)
        | _experts(of, "num_experts", "moe_intermediate_size")
        | {
            "model_type": "qwen3_5_moe_text",
            "shared_expert_intermediate_size": of.shape("ffn_down_shexp.weight")[1],
        }
    )


def _gemma(model_type: str, of: Hyperparameters, period: int) -> _Values:
    is_27b = of.depth == _LAYERS_OF_27B.get(model_type)
    caps = [f"{where}_logit_softcapping" for where in ("attn", "final")]
    return (
        _decoder(model_type, of)
        | _windows(of, period)
        | of.numbers({cap: cap for cap in caps})
        | {"query_pre_attn_scalar": of.width // of.heads if is_27b else of.head_size}
    )


def gemma2(of: Hyperparameters) -> _Values:
    return _gemma("gemma2", of, period=2)


def gemma3(of: Hyperparameters) -> _Values:
    rope = _rope_by_layer_type(of.rope(1e6), of.keys.number("rope.freq_base_swa", 1e4))
    return _gemma("gemma3_text", of, period=6) | rope


def gemma4(of: Hyperparameters) -> _Values:
    keys, config = of.keys, _gemma("gemma4_text", of, period=6)
    heads = dict(zip(config["layer_types"], of.by_layer("attention.head_count_kv"), strict=True))
    shared = keys.token("attention.shared_kv_layers", 0)
    inner = of.shape("ffn_down.weight")[1]
    own_values = of.layers_with("attn_v.weight")[: max(0, of.depth - shared)]
    full = of.rope(1e6) | {"frequency_divisors": of.vector("rope_freqs.weight")}
    config |= _rope_by_layer_type(full, keys.number("rope.freq_base_swa", 1e4)) | {
        "head_dim": keys.size("attention.key_length_swa"),
        "global_head_dim": of.head_size,
        "num_key_value_heads": heads.get("sliding_attention", max(heads.values())),
        "num_global_key_value_heads": heads.get("full_attention"),
        "attention_k_eq_v": not all(own_values),
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": max(of.by_layer("feed_forward_length", inner)) > inner,
        "hidden_size_per_layer_input": keys.token("embedding_length_per_layer_input", 0),
        "enable_moe_block": of.has("ffn_down_exps.weight"),
    }
    if of.has("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = of.shape("per_layer_token_embd.weight")[0]
    if config["enable_moe_block"]:
        config |= _experts(of, "num_experts", "moe_intermediate_size", "top_k_experts")
    return config


def granite(of: Hyperparameters) -> _Values:
    """llama.cpp names a Granite by the kinds of its layers, and so does this."""
    keys = of.keys
    config = (
        _decoder("granite", of)
        | {"attention_multiplier": of.head_size**-0.5}
        | of.numbers(
            {
                "attention.scale": "attention_multiplier",
                "embedding_scale": "embedding_multiplier",
                "residual_scale": "residual_multiplier",
                "logit_scale": "logits_scaling",
            }
        )
    )
    if routed := of.has("ffn_down_exps.weight"):
        config |= _experts(of, "num_local_experts", "intermediate_size")
        config["model_type"] = "granitemoe"
    recurrent, rotated = of.layers_with("ssm_out.weight"), keys.flag("rope.scaling.finetuned", True)
    if rotated and not any(recurrent) and not of.has("ffn_down_shexp.weight"):
        return config
    shared = "ffn_down_shexp.weight" if routed else "ffn_down.weight"
    config |= {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba" if one else "attention" for one in recurrent],
        "position_embedding_type": "rope" if rotated else "nope",
        "num_local_experts": config.get("num_local_experts", 0),
        "shared_intermediate_size": of.shape(shared)[1],
    }
    if any(recurrent):
        inner, heads = keys.size("ssm.inner_size"), keys.size("ssm.time_step_rank")
        config |= {
            "mamba_expand": inner // of.width,
            "mamba_n_heads": heads,
            "mamba_d_head": inner // heads,
            "mamba_n_groups": keys.size("ssm.group_count"),
            "mamba_d_state": keys.size("ssm.state_size"),
            "mamba_d_conv": keys.size("ssm.conv_kernel"),
            "mamba_conv_bias": of.has("ssm_conv1d.bias"),
        }
    return config


def phi3(of: Hyperparameters) -> _Values:
    config: _Values = _decoder("phi3", of) | {"sliding_window": of.window}
    original = "original_max_position_embeddings"
    return config | {original: config["rope_parameters"].get(original)}


def olmo2(of: Hyperparameters) -> _Values:
    if not of.window:
        return _decoder("olmo2", of)
    full = of.rope()
    return (
        _decoder("olmo3", of)
        | _windows(of, period=4)
        | _rope_by_layer_type(full, of.keys.number("rope.freq_base_swa", full["rope_theta"]))
    )


def gpt_oss(of: Hyperparameters) -> _Values:
    config = _decoder("gpt_oss", of) | _windows(of, period=2)
    config["rope_parameters"].setdefault("truncate", False)
    return config | _experts(of, "num_local_experts", "intermediate_size")


def lfm2(of: Hyperparameters) -> _Values:
    if of.window:
        raise HeadlongError(f"{of.keys.where} gives LFM2 a sliding window, which Headlong lacks.")
    convolves = of.layers_with("shortconv.conv.weight")
    return _decoder("lfm2", of) | {
        "layer_types": ["conv" if one else "full_attention" for one in convolves],
        "conv_L_cache": of.keys.size("shortconv.l_cache"),
        "norm_eps": of.keys.number("attention.layer_norm_rms_epsilon"),
        "block_auto_adjust_ff_dim": False,
    }


def gpt2(of: Hyperparameters) -> _Values:
    return {
        "model_type": "gpt2",
        "vocab_size": of.shape("token_embd.weight")[0],
        "n_embd": of.width,
        "n_layer": of.depth,
        "n_head": of.heads,
        "n_inner": of.shape("ffn_down.weight")[1],
        "n_positions": of.shape("position_embd.weight")[0],
        "layer_norm_epsilon": of.keys.number("attention.layer_norm_epsilon"),
        "tie_word_embeddings": not of.has("output.weight"),
        "outputs_first": True,
    }


def t5(of: Hyperparameters) -> _Values:
    keys = of.keys
    gated = of.has("enc.ffn_gate.weight")
    return {
        "model_type": "t5",
        "vocab_size": of.shape("token_embd.weight")[0],
        "d_model": of.width,
        "d_kv": of.head_size,
        "d_ff": keys.size("feed_forward_length"),
        "num_heads": of.heads,
        "num_layers": of.depth,
        "num_decoder_layers": keys.size("decoder_block_count", of.depth),
        "n_positions": keys.size("context_length"),
        "relative_attention_num_buckets": keys.size("attention.relative_buckets_count"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_rms_epsilon"),
        "feed_forward_proj": "gated-gelu" if gated else "relu",
        # Only the original has no gates, and only it was trained with a tied head.
        "scale_decoder_outputs": not gated,
        "decoder_start_token_id": keys.token("decoder_start_token_id"),
    }
