"""Tiny checkpoints with random weights, in sizes that fill no vector and no panel exactly."""

import json

import tokenizers
import torch
import transformers

VOCABULARY = 331
END = 1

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
KINDS = {
    "llama": _LLAMA,
    "llama-biased": _LLAMA
    | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "tie_word_embeddings": True},
    "llama-wide-heads": _LLAMA | {"head_dim": 80, "rope_parameters": _LONG_ROPE},
    "llama-linear-rope": _LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "t5": _T5,
    "t5-gated": _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
}


def reference_class(kind):
    is_t5 = kind.startswith("t5")
    return transformers.T5ForConditionalGeneration if is_t5 else transformers.LlamaForCausalLM


def save_checkpoint(folder, kind, dtype="float32", **saving):
    torch.manual_seed(0)
    model_class = reference_class(kind)
    settings = json.loads(json.dumps(KINDS[kind]))
    config = model_class.config_class(
        vocab_size=VOCABULARY, eos_token_id=END, pad_token_id=0, **settings
    )
    model = model_class(config)
    with torch.no_grad():
        # Norms start at one and biases at zero, which would hide a mix-up among them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
        if kind.startswith("t5"):
            model.shared.weight *= 0.2  # Or the model would only repeat its last token.
    model.to(getattr(torch, dtype)).save_pretrained(folder, **saving)
    _tokenizer().save_pretrained(folder)
    return folder


def _tokenizer():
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
