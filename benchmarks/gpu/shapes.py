"""The config.json of each model that the benchmark builds."""

from typing import Any

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
_T5 = {
    "model_type": "t5",
    "vocab_size": 32128,
    "d_model": 2048,
    "d_ff": 5120,
    "num_layers": 24,
    "num_decoder_layers": 24,
    "num_heads": 32,
    "d_kv": 64,
    "feed_forward_proj": "gated-gelu",
    "decoder_start_token_id": 0,
    "tie_word_embeddings": False,
}
_TINY_QWEN3 = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
_TINY_T5 = {
    "vocab_size": 320,
    "d_model": 64,
    "d_ff": 96,
    "num_layers": 2,
    "num_decoder_layers": 2,
    "num_heads": 2,
    "d_kv": 32,
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-4b": _QWEN3,
    "flan-t5-xl": _T5,
    "tiny-qwen3": _QWEN3 | _TINY_QWEN3,
    "tiny-t5": _T5 | _TINY_T5,
}
