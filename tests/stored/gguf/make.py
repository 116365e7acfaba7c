"""Writes this folder's files with llama.cpp's tools, from tiny models with random weights.

    PYTHONPATH=tests python tests/stored/gguf/make.py LLAMA_CPP_SOURCE LLAMA_CPP_BIN [NAME...]

Each model's expected logits are transformers', on the checkpoint before its conversion. Its
expected tokens are llama-tokenize's. The converter is that of llama-cpp-python 0.3.38's source,
and the programs are of llama.cpp's build 9222.
"""

import json
import lzma
import subprocess
import sys
import tempfile
from pathlib import Path

import sentencepiece
import tiny
import torch
import transformers

HERE = Path(__file__).parent
TOKENS = [(37 * n + 5) % 300 + 3 for n in range(24)]
COLUMNS = 6
TEXTS = ["the cat sat", " two  words\n\n\tdef add(1234)", "naïve 猫 🙂", "<s>the</s> door"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }} {{ m.content }}]{% endfor %}"

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
TIED = SMALL | {"tie_word_embeddings": True}
GRANITE = TIED | {"head_dim": 4}
GEMMA = TIED | {"query_pre_attn_scalar": 8, "sliding_window": 8}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
DELTA_NET = TIED | {"head_dim": 16, "linear_key_head_dim": 4, "linear_value_head_dim": 6}
FUSED = ["--fuse-qkv", "--fuse-gate-up-exps"]
# By name: the kind in tiny.py, other settings, the tokenizer, and the converter's flags.
MODELS = {
    "llama": ("llama-wide-heads", SMALL, "bpe", []),
    "llama-fused": ("llama-biased", SMALL | {"hidden_act": "silu"}, "bytes", FUSED),
    "mistral": ("mistral-unwindowed", SMALL, "bpe", []),
    "mixtral": ("mixtral", TIED, "bytes", []),
    "ministral3": (
        "ministral3",
        TIED
        | {
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}
        },
        "bytes",
        [],
    ),
    "smollm3": (
        "smollm3",
        TIED | {"use_sliding_window": False, "sliding_window": None},
        "bytes",
        [],
    ),
    "qwen2": ("qwen2", TIED | {"use_sliding_window": False}, "bytes", []),
    "qwen3": ("qwen3", TIED | {"rope_parameters": YARN}, "bytes", []),
    "qwen3-moe": ("qwen3-moe", TIED | {"norm_topk_prob": True, "mlp_only_layers": []}, "bytes", []),
    "qwen3.5": ("qwen3.5", DELTA_NET, "bytes", ["--no-mtp"]),
    "qwen3.5-moe": ("qwen3.5-moe", DELTA_NET, "bytes", ["--no-mtp", *FUSED]),
    "gemma2": ("gemma2", GEMMA, "bpe", []),
    "gemma3": (
        "gemma3",
        GEMMA | {"num_hidden_layers": 6, "sliding_window_pattern": 6, "intermediate_size": 8},
        "bpe",
        [],
    ),
    "gemma4": ("gemma4", TIED | {"global_head_dim": 16, "intermediate_size": 8}, "json", []),
    "granite": (
        "granite-attention",
        GRANITE | {"mamba_n_heads": 4, "num_experts_per_tok": 0},
        "bytes",
        [],
    ),
    "granitemoe": ("granitemoe", GRANITE, "bytes", []),
    "granite-mamba": (
        "granite-mamba",
        GRANITE | {"mamba_n_heads": 4, "mamba_proj_bias": False, "intermediate_size": 8},
        "bytes",
        [],
    ),
    "phi3": (
        "phi3",
        TIED | {"hidden_size": 24, "num_attention_heads": 2, "head_dim": 12, "sliding_window": 10},
        "bpe",
        [],
    ),
    "olmo2": ("olmo2", TIED, "bytes", []),
    "olmo3": ("olmo3", TIED, "bytes", []),
    "gpt-oss": ("gpt-oss", TIED, "bytes", []),
    "lfm2": ("lfm2", TIED | {"conv_bias": False}, "bytes", []),
    "gpt2": ("gpt2", {"n_embd": 16, "n_head": 2, "n_positions": 64, "n_ctx": 64}, "bytes", []),
    "t5": (
        "t5",
        {"d_model": 16, "d_kv": 4, "d_ff": 16, "relative_attention_max_distance": 128},
        "unigram",
        [],
    ),
    "t5-gated": (
        "t5-gated",
        {"d_model": 16, "d_kv": 4, "d_ff": 16, "relative_attention_max_distance": 128},
        "unigram",
        [],
    ),
    # Wide enough for K-quants. llama-quantize makes it Q4_K_M, and llama-gguf-split splits that.
    "quantized": (
        "llama",
        TIED | {"hidden_size": 256, "intermediate_size": 32, "num_hidden_layers": 1},
        "bytes",
        [],
    ),
}


def save_tokenizer(folder, kind):
    settings = {"chat_template": TEMPLATE}
    if kind == "bytes":
        tiny.build_tokenizer().save_pretrained(folder)
    else:
        unigram = kind == "unigram"
        with (folder / ("spiece.model" if unigram else "tokenizer.model")).open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(tiny._CORPUS),
                model_writer=file,
                model_type="unigram" if unigram else "bpe",
                vocab_size=40 if unigram else tiny.VOCABULARY,
                byte_fallback=not unigram,
                normalization_rule_name="identity",
                remove_extra_whitespaces=unigram,
                minloglevel=2,
                **({"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1} if unigram else {}),
            )
        markers = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
        settings = {} if unigram else settings | markers
    if kind == "json":
        transformers.LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)
        (folder / "tokenizer.model").unlink()
    edit(folder / "tokenizer_config.json", settings)


def edit(path, changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def save_model(folder, kind, settings, tokenizer):
    ends = {"bos_token_id": 1, "eos_token_id": 2} if tokenizer in ("bpe", "json") else {}
    model = tiny.build_model(kind, settings | ends)
    with torch.no_grad():
        for tensor in model.parameters():  # Few values, so that the files compress.
            if tensor.ndim > 1:
                step = 2 ** tensor.std().log2().round()
                tensor.copy_((tensor / step).round() * step)
            else:
                tensor.copy_((tensor * 32).round() / 32)
        tokens = torch.tensor([TOKENS])
        extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
        logits = model(tokens, **extra).logits[0]
        if kind == "phi3":  # Its frequencies change with the length.
            logits = torch.cat([model(tokens[:, : n + 1]).logits[:, n] for n in range(len(TOKENS))])
    model.save_pretrained(folder)
    save_tokenizer(folder, tokenizer)
    if model.config.model_type == "granitemoehybrid":  # As IBM's checkpoints spell them.
        kinds = [
            "mamba" if "full" not in one and one != "attention" else "attention"
            for one in model.config.layer_types
        ]
        edit(folder / "config.json", {"layer_types": kinds})
    return logits


def convert(source, folder, flags):
    sys.path[:0] = [str(source / "gguf-py"), str(source)]
    import convert_hf_to_gguf
    from conversion.base import TextModel

    # It knows published tokenizers by a hash. Ours splits as GPT-2's does.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    path = folder / "model.gguf"
    sys.argv = [
        "",
        str(folder),
        "--outtype",
        "f32",
        "--outfile",
        str(path),
        "--model-name",
        folder.name,
        *flags,
    ]
    convert_hf_to_gguf.main()
    return path


def run(*command):
    return subprocess.run(command, check=True, capture_output=True).stdout


def store(path, name):
    (HERE / f"{name}.xz").write_bytes(lzma.compress(path.read_bytes()))


def make(name, source, programs, scratch):
    kind, settings, tokenizer, flags = MODELS[name]
    (folder := scratch / name).mkdir()
    logits = save_model(folder, kind, settings, tokenizer)
    path = convert(source, folder, flags)
    if name == "quantized":
        run(programs / "llama-quantize", path, whole := folder / "whole.gguf", "Q4_K_M")
        split = ["--split-max-tensors", "6", whole, folder / "tiny-Q4_K_M"]
        run(programs / "llama-gguf-split", *split)
        for part in folder.glob("tiny-*"):
            store(part, part.name)
    else:
        store(path, f"{name}.gguf")
    tokenize = [programs / "llama-tokenize", "-m", path, "--ids", "--no-escape", "-p"]
    by_text = {}
    if name in ("llama", "llama-fused", "gemma3", "gemma4", "t5"):
        by_text = {text: json.loads(run(*tokenize, text)) for text in TEXTS}
    columns = [[round(value, 5) for value in row] for row in logits[:, :COLUMNS].tolist()]
    return {"input": TOKENS, "logits": columns, "tokens": by_text}


def main(source, programs, *names):
    listing = HERE / "expected.json"
    expected = json.loads(listing.read_text()) if listing.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or MODELS:
            expected[name] = make(name, Path(source), Path(programs), Path(scratch))
            lines = (f"{json.dumps(key)}: {json.dumps(one)}" for key, one in expected.items())
            listing.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
