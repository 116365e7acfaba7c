"""transformers, in float32, is the independent reference for the models and the options."""

import functools
import itertools
import random
import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers
from huggingface_hub import hf_hub_download
from support import CHAT, FLAN, GPT2, T5, chain_logits, reference_logits, request_for

import headlong
from headlong.core import _native
from headlong.models.t5 import distance_buckets

REAL_PROMPTS = {
    GPT2: ["The history of the bicycle begins", "def main():\n"],
    T5: [
        "translate English to German: The house by the lake is for sale, but it isn't cheap.",
        "translate English to French: Where is the nearest station? I have 25 minutes!",
        "summarize: " + "The council met on Monday and agreed to repair the old bridge. " * 14,
    ],
    FLAN: [
        "Fix the grammar: She go to school every days and dont like it. \n",
        "Answer in a full sentence: why is the sky blue?",
    ],
    CHAT: [
        "Describe how bread is made.",
        "Fix this function.\n\n```python\ndef half(x):\n    '''\n    >>> half(4)\n    2\n    '''\n"
        "    return x * 2\n```",
        [
            {"role": "system", "content": "Answer in French."},
            {"role": "user", "content": "Hello!"},
            {"role": "assistant", "content": "Bonjour !"},
            {"role": "user", "content": "Name three colours, with an emoji for each."},
        ],
    ],
}


@functools.cache
def reference(path):
    kind = tiny.model_class(transformers.AutoConfig.from_pretrained(path))
    return kind.from_pretrained(path, dtype=torch.float32)


def reference_ids(path, prompt, **options):
    model, ids = reference(path), torch.tensor([prompt])
    out = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
    return out[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


@pytest.mark.parametrize("kernels", _native.kernel_sets())
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((kind, "float32") for kind in tiny.KINDS | tiny.RELATIVES),
        *itertools.product(["llama-biased", "gpt2", "t5", "bart"], ["bfloat16", "float16"]),
    ],
)
def test_logits_of_tiny_models(checkpoint, kind, dtype, kernels, monkeypatch):
    monkeypatch.setenv("HEADLONG_KERNELS", kernels)
    path, rng = checkpoint(kind, dtype), random.Random(0)
    source, text = ([rng.randrange(1, tiny.VOCABULARY) for _ in range(n)] for n in (45, 90))
    expected = reference_logits(reference(path), source, text)
    ours = chain_logits(headlong.load(path), source, text)
    np.testing.assert_allclose(ours, expected, atol=5e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    "kind", ["phi3", "gemma4", "t5gemma", "gpt-oss", "granite-mamba", "qwen3.5-moe", "lfm2"]
)
def test_greedy_ids_of_tiny_models(checkpoint, kind):
    """The answer outgrows the windows, and the length at which LongRoPE changes."""
    prompt, options = [5, 9, 77, 30, 8, 41], {"max_new_tokens": 32, "min_new_tokens": 32}
    ours = headlong.load(checkpoint(kind)).generate(prompt, **options).token_ids
    assert ours == reference_ids(checkpoint(kind), prompt, **options)
    assert len(set(ours)) > 8


@pytest.mark.parametrize("name", REAL_PROMPTS)
def test_greedy_ids_and_text_of_real_models(real, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for prompt in REAL_PROMPTS[name]:
        if name == CHAT:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        else:
            ids = tokenizer(prompt)["input_ids"]
        assert request_for(real(name), prompt).input == ids
        expected = reference_ids(name, ids, max_new_tokens=32)
        result = real(name).generate(prompt, max_new_tokens=32)
        assert result.token_ids == expected
        assert result.text == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["llama", "t5-gated"])
def test_penalties_and_limits(checkpoint, kind):
    path, prompt = checkpoint(kind), [5, 9, 5, 9, 77, 30]
    model = headlong.load(path)
    plain = model.generate(prompt, max_new_tokens=60).token_ids
    changing = [
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 1},
        {"repetition_penalty": 0.4, "no_repeat_ngram_size": 2},
        {"repetition_penalty": 0.4, "no_repeat_ngram_size": 3},
        {"encoder_repetition_penalty": 4.0},
        {"encoder_repetition_penalty": 4.0, "encoder_no_repeat_ngram_size": 2},
        {"encoder_repetition_penalty": 4.0, "encoder_no_repeat_ngram_size": 3, "num_beams": 2},
        {"suppress_tokens": plain[:3]},
        {"bad_words_ids": [plain[3:5], plain[7:8]]},
        {"eos_token_id": [plain[4], plain[9]]},
        {"eos_token_id": plain[4], "min_new_tokens": 5},
        {"forced_eos_token_id": 7, "min_new_tokens": 60},
        *([{"forced_bos_token_id": 7}] if kind.startswith("t5") else []),
    ]
    for options in changing:
        ours = model.generate(prompt, max_new_tokens=60, **options).token_ids
        assert ours == reference_ids(path, prompt, max_new_tokens=60, **options), options
        assert ours != plain, options
    biased = model.generate(prompt, max_new_tokens=20, logit_bias={plain[2]: -9, 8: 0.5})
    biases = [[[plain[2]], -9.0], [[8], 0.5]]
    assert biased.token_ids == reference_ids(path, prompt, max_new_tokens=20, sequence_bias=biases)


def test_logprobs(checkpoint):
    path, prompt = checkpoint(), [4, 8, 15]
    result = headlong.load(path).generate(
        prompt, max_new_tokens=10, logprobs=4, temperature=1, seed=1
    )
    with torch.no_grad():
        logits = reference(path)(torch.tensor([prompt + result.token_ids])).logits[0, 2:-1]
    for entry, token, row in zip(
        result.logprobs, result.token_ids, logits.log_softmax(-1), strict=True
    ):
        assert (entry.token_id, entry.logprob) == (
            token,
            pytest.approx(float(row[token]), abs=1e-4),
        )
        best = row.topk(4)
        assert [top.token_id for top in entry.top] == best.indices.tolist()
        assert [top.logprob for top in entry.top] == pytest.approx(best.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("two_way", [True, False])
@pytest.mark.parametrize(("buckets", "reach"), [(32, 128), (32, 256), (16, 20), (64, 1024)])
def test_t5_distance_buckets(buckets, reach, two_way):
    bucket_of = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    expected = bucket_of(torch.arange(-reach - 50, reach + 51), two_way, buckets, reach)
    assert (
        np.pad(distance_buckets(buckets, reach, two_way), 50, "edge").tolist() == expected.tolist()
    )


def test_shards_give_the_single_file_s_answer(checkpoint, tmp_path):
    tiny.save_checkpoint(tmp_path, "llama", max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    answers = [
        headlong.load(path).generate("the cat", max_new_tokens=8, logprobs=0).logprobs
        for path in (tmp_path, checkpoint())
    ]
    assert answers[0] == answers[1]


def test_a_checkpoint_with_only_a_sentencepiece_model(t5, tmp_path):
    for name in ("config.json", "model.safetensors", "spiece.model"):
        shutil.copy(hf_hub_download(T5, name), tmp_path)
    prompt = REAL_PROMPTS[T5][0]
    assert headlong.load(tmp_path).generate(prompt).text == t5.generate(prompt).text
