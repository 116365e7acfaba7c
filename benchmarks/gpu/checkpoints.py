"""Checkpoints with random weights in the shapes of published models, and a made-up tokenizer."""

import json
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from benchmarks.gpu.shapes import SHAPES


def model_class(config: Any) -> Any:
    seq2seq, causal = transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForCausalLM
    return seq2seq if config.is_encoder_decoder else causal


def weight_sizes(name: str) -> dict[str, tuple[int, ...]]:
    config = transformers.AutoConfig.for_model(**SHAPES[name])
    with torch.device("meta"):
        model = model_class(config).from_config(config)
    # Of tied weights, this lists the first.
    sizes = {key: tuple(weight.shape) for key, weight in model.named_parameters()}
    if not SHAPES[name]["tie_word_embeddings"]:  # transformers always ties a new T5's head.
        sizes["lm_head.weight"] = config.vocab_size, config.hidden_size
    return sizes


def save_checkpoint(name: str, folder: Path, device: str) -> None:
    """Each product keeps its input's scale, so activations stay finite at any depth."""
    shape = SHAPES[name]
    saved_by = {"dtype": "bfloat16", "transformers_version": transformers.__version__}
    files = {
        # Without an end token, every answer is as long as was asked for.
        "config.json": shape | saved_by | {"eos_token_id": None},
        "generation_config.json": {"pad_token_id": 0, "decoder_start_token_id": 0},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    for filename, values in files.items():
        (folder / filename).write_text(json.dumps(values), encoding="utf-8")
    _tokenizer(shape["vocab_size"]).save(str(folder / "tokenizer.json"))

    generator = torch.Generator(device).manual_seed(0)
    weights = {}
    for key, size in weight_sizes(name).items():
        mean, deviation = (1.0, 0.1) if len(size) == 1 else (0.0, size[1] ** -0.5)
        if key.endswith("Attention.q.weight"):  # T5 does not scale its attention scores.
            deviation /= shape["d_kv"] ** 0.5
        tensor = torch.empty(size, dtype=torch.bfloat16, device=device)
        weights[key] = tensor.normal_(mean, deviation, generator=generator).cpu()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    count = sum(tensor.numel() for tensor in weights.values())
    print(f"{count / 1e9:.2f} billion random weights, saved in bfloat16", flush=True)


def _tokenizer(size: int) -> tokenizers.Tokenizer:
    """Every token spells a word, so that turning an answer into text costs what it usually does."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    letters = sorted(byte_level.alphabet())
    words = [*letters, *(f"Ġw{number}" for number in range(size - len(letters)))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: token for token, word in enumerate(words)}, [])
    )
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer
