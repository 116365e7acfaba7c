"""Models in GGUF compute what the checkpoints that they were converted from do."""

import subprocess
import sys

import drafters
import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from gguf_files import EXPECTED, changed, contents, stored, stored_split, write
from support import chain_logits, request_for

import headlong
from headlong import HeadlongError, HeadlongWarning
from headlong.checkpoint.files import locate
from headlong.checkpoint.gguf.families import FAMILIES
from headlong.checkpoint.tensors import widen

CONVERTED = [name for name in EXPECTED if name != "quantized"]
TOKENS = EXPECTED["llama"]["input"]


def logits_of(model):
    return np.asarray(chain_logits(headlong.load(model), TOKENS, TOKENS)[: len(TOKENS)])


def assert_as_transformers(model, name):
    expected = np.array(EXPECTED[name]["logits"])
    np.testing.assert_allclose(logits_of(model)[:, : expected.shape[1]], expected, atol=1e-4)


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_checkpoint_gives_transformers_logits(name, tmp_path):
    assert_as_transformers(stored(name, tmp_path), name)


def test_every_architecture_has_a_converted_checkpoint(tmp_path):
    models = (locate(stored(name, tmp_path), None).gguf for name in CONVERTED)
    assert {model.architecture for model in models} == FAMILIES.keys()


def test_a_quantized_split_file_has_the_values_that_the_gguf_package_reads(tmp_path):
    parts = stored_split(tmp_path)
    metadata, tensors = contents(*parts)
    assert {Kind.Q4_K, Kind.Q6_K, Kind.Q5_0} <= {kind for _, kind in tensors.values()}
    floats = {name: gguf.dequantize(*tensor) for name, tensor in tensors.items()}
    widened = write(tmp_path / "floats.gguf", metadata, floats)
    ours, theirs = (locate(path, None).gguf.tensors for path in (parts[0], widened))
    assert {"Q4_K", "Q6_K", "Q5_0"} <= {tensor.dtype for tensor in ours.values()}
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(widen(ours[name].stored), tensor.stored)
    expected = np.array(EXPECTED["quantized"]["logits"])
    logits = logits_of(parts[0])[:, : expected.shape[1]]
    assert np.corrcoef(logits.ravel(), expected.ravel())[0, 1] > 0.9


@pytest.mark.parametrize(
    ("kind", "wider"),
    [("Q4_1", "Q5_1"), ("Q3_K", "Q6_K"), ("Q2_K", "F32"), ("IQ3_S", "F32"), ("TQ2_0", "F32")],
)
def test_other_types_are_widened_exactly_with_one_message(kind, wider, tmp_path):
    metadata, tensors = contents(*stored_split(tmp_path))
    weights, size = gguf.GGML_QUANT_SIZES[Kind[kind]]
    blocks = np.random.default_rng(0).integers(0, 256, (400 * 256 // weights, size), np.uint8)
    blocks = blocks[(np.abs(np.nan_to_num(dequantized(blocks, kind), nan=1e9)) < 1e3).all(axis=1)]
    raw = blocks[: 32 * 256 // weights].reshape(32, -1)
    tensors |= dict.fromkeys(["blk.0.ffn_up.weight", "blk.0.ffn_gate.weight"], (raw, Kind[kind]))
    path = write(tmp_path / "other.gguf", metadata, tensors)
    tensor = locate(path, None).gguf.tensors["model.layers.0.mlp.up_proj.weight"]
    assert tensor.dtype == wider
    np.testing.assert_array_equal(widen(tensor.stored), dequantized(raw, kind))
    with pytest.warns(HeadlongWarning, match=f"widens {kind} to {wider}") as caught:
        headlong.load(path)
    assert len(caught) == 1


def dequantized(blocks, kind):
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, Kind[kind])


def renamed(mapping, pairs):
    for old, new in pairs.items():
        mapping = {key.replace(old, new): value for key, value in mapping.items()}
    return mapping


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "more"),
    [
        (
            "gpt-oss",
            {"gpt-oss.": "gptoss."},
            {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"},
            {"general.architecture": "gptoss", "gptoss.rope.scaling.type": None},
        ),
        (
            "gemma3",
            {"freq_base_swa": "local.freq_base", "rope.freq_base": "rope.global.freq_base"},
            {},
            {
                "gemma3.attention.layer_norm_rms_epsilon": None,
                "gemma3.rope.scaling.type": None,
                "gemma3.rope.scaling.factor": None,
                "gemma3.vision.block_count": 1,
                "gemma3.context_length": 2**17,
            },
        ),
        (
            "gemma4",
            {},
            {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"},
            {"tokenizer.ggml.model": "llama"},
        ),
        ("lfm2", {}, {"token_embd_norm": "output_norm"}, {"lfm2.feed_forward_length": 999}),
        ("olmo3", {"olmo2.": "olmo3."}, {}, {"general.architecture": "olmo3"}),
        (
            "ministral3",
            {
                "attention.temperature_scale": "rope.scaling_beta",
                "yarn_log_multiplier": "mscale_all_dim",
            },
            {},
            {"tokenizer.ggml.pre": "default"},
        ),
        ("qwen3.5", {}, {"ssm_dt.bias": "ssm_dt"}, {"qwen35.attention.head_count_kv": [0, 2, 0]}),
    ],
)
def test_the_names_that_ollama_s_converter_writes(name, keys, tensors, more, tmp_path):
    old_keys, old_tensors = contents(stored(name, tmp_path))
    for_images = {"v.patch_embd.weight": np.ones(8, np.float32)}
    new = renamed(old_keys, keys) | more, renamed(old_tensors, tensors) | for_images
    assert_as_transformers(write(tmp_path / "ollama.gguf", *new), name)


def test_the_layers_that_predict_further_tokens_are_left_out(tmp_path):
    more = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    extra = {
        f"blk.3.{name}.weight": np.ones(16, np.float32) for name in ("nextn.enorm", "attn_norm")
    }
    assert_as_transformers(changed("qwen3.5", tmp_path, more, extra), "qwen3.5")


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "falcon"}, {}, "architecture 'falcon'.*does not read GGUF"),
        ({"general.architecture": "clip"}, {}, "is a projector"),
        ({"general.type": "adapter"}, {}, "is an adapter"),
        ({"general.type": "imatrix"}, {}, "is an importance matrix"),
        ({"qwen3.pooling_type": 3}, {}, "model for embeddings"),
        ({"qwen3.attention.causal": False}, {}, "model for embeddings"),
        ({"prism.hadamard.version": 1}, {}, "Hadamard"),
        ({"qwen3.rope.scaling.type": "other"}, {}, "scales RoPE by 'other'"),
        ({"qwen3.rope.dimension_count": 4}, {}, "only that part.*does not read GGUF"),
        ({"qwen3.attention.head_count": [4, 2]}, {}, "one value of 'attention.head_count'"),
        ({"qwen3.block_count": 1}, {}, "tensor 'blk.1"),
        ({"qwen3.block_count": 3}, {}, "lacks the weight model.layers.2"),
        ({"qwen3.embedding_length": None}, {}, "lacks the key 'embedding_length'"),
        ({}, {"blk.0.attn_q.scale": np.ones(1, np.float32)}, "tensor 'blk.0.attn_q.scale'"),
        ({}, {"blk.0.attn_norm.weight": np.ones(16, np.int32)}, "stored as I32"),
        ({}, {"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
    ],
)
def test_what_cannot_run_is_refused_by_name(metadata, tensors, message, tmp_path):
    with pytest.raises(HeadlongError, match=message):
        headlong.load(changed("qwen3", tmp_path, metadata, tensors))


def test_the_torch_back_end_is_refused(tmp_path):
    with pytest.raises(HeadlongError, match="does not read GGUF"):
        headlong.load(stored("llama", tmp_path), backend="torch")


def test_the_file_s_sampling_settings_are_the_defaults(tmp_path):
    settings = {"temp": 0.6, "top_p": 0.95, "top_k": 20, "penalty_repeat": 1.05}
    path = changed("llama", tmp_path, {f"general.sampling.{k}": v for k, v in settings.items()})
    options = request_for(headlong.load(path), "the").options
    assert (options.temperature, options.top_p, options.top_k) == (0.6, 0.95, 20)
    assert options.repetition_penalty == 1.05
    assert request_for(headlong.load(tmp_path / "llama.gguf"), "the").options.temperature == 0


def test_a_sampler_that_is_not_applied_is_named(tmp_path):
    with pytest.warns(HeadlongWarning, match="mirostat=2"):
        headlong.load(changed("llama", tmp_path, {"general.sampling.mirostat": 2}))


def test_neither_torch_nor_transformers_is_imported(tmp_path):
    code = (
        "import sys, headlong; headlong.load(sys.argv[1]).generate('the', max_new_tokens=2); "
        "print({'torch', 'transformers'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", code, stored_split(tmp_path)[0]]
    assert subprocess.run(command, capture_output=True, check=True).stdout == b"set()\n"


def test_a_file_drafts_and_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = headlong.load(stored("qwen3", tmp_path))
    plain = model.generate("the cat", max_new_tokens=20, draft="none")
    assert model.generate("the cat", max_new_tokens=20, draft="qwen3.gguf").text == plain.text
    drafted = model.generate("the cat", max_new_tokens=20, draft="model:model=qwen3.gguf")
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.accepted > 10


def test_a_drafter_is_trained_for_a_quantized_file(tmp_path):
    path = stored_split(tmp_path)[0]
    drafter = drafters.train(path, tmp_path / "drafter", "heads")
    model = headlong.load(path)
    plain = model.generate("the cat", max_new_tokens=8, draft="none")
    assert model.generate("the cat", max_new_tokens=8, draft=drafter).token_ids == plain.token_ids


def test_the_order_of_a_file_s_tensors_does_not_matter(tmp_path):
    metadata, tensors = contents(stored("gemma4", tmp_path))
    backwards = dict(reversed(tensors.items()))
    assert_as_transformers(write(tmp_path / "backwards.gguf", metadata, backwards), "gemma4")
