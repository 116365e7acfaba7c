"""Each setting of config.json, and each way to store tied weights, gives transformers' logits."""

import json
import random
import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers
from masked import save_gap_filler
from safetensors.torch import load_file, save_file
from support import chain_logits, greedy_ids, reference_logits

import headlong
from headlong import HeadlongError, HeadlongWarning
from headlong.checkpoint.config import Config
from headlong.checkpoint.files import Folder
from headlong.checkpoint.weights import Weights
from headlong.models import find_architecture

ABSENT = "absent"
LINEAR = {"rope_type": "linear", "factor": 3.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def altered(checkpoint, tmp_path):
    def alter(kind, **changes):
        return configure(shutil.copytree(checkpoint(kind), tmp_path / "model"), **changes)

    return alter


def configure(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value != ABSENT}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def store(folder, shapes, remove=(), name="model.safetensors"):
    """Adds random weights of these shapes."""
    weights = load_file(folder / "model.safetensors")
    torch.manual_seed(1)
    weights |= {key: 0.1 * torch.randn(shape) for key, shape in shapes.items()}
    kept = {key: value.clone() for key, value in weights.items() if key not in remove}
    save_file(kept, folder / name, {"format": "pt"})


def reference(folder):
    return tiny.model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)


def assert_same_logits(folder):
    rng, model = random.Random(0), reference(folder)
    source, text = ([rng.randrange(2, tiny.VOCABULARY) for _ in range(n)] for n in (20, 60))
    expected = reference_logits(model, source, text)
    ours = chain_logits(headlong.load(folder, backend="native"), source, text)
    np.testing.assert_allclose(ours, expected, atol=5e-5 * np.abs(expected).max())


def table_shape(folder):
    return tiny.VOCABULARY, transformers.AutoConfig.from_pretrained(folder).hidden_size


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        *((kind, ["lm_head"]) for kind in ("gpt2", "llama-biased", "gemma3", "t5", "mt5")),
        *(("t5", [f"{stack}.embed_tokens"]) for stack in ("encoder", "decoder")),
        *(
            (kind, names)
            for kind in ("bart", "mbart", "marian", "m2m_100")
            for names in (["lm_head"], ["model.encoder.embed_tokens", "model.decoder.embed_tokens"])
        ),
    ],
    ids=str,
)
def test_a_stored_weight_wins_over_its_tie(altered, kind, names):
    folder = altered(kind, tie_word_embeddings=True)
    store(folder, {f"{name}.weight": table_shape(folder) for name in names})
    assert_same_logits(folder)


@pytest.mark.parametrize(
    ("kind", "usual"), [("gpt2", "transformer.wte"), ("t5", "shared"), ("bart", "model.shared")]
)
def test_tied_weights_may_be_stored_as_the_head_alone(altered, kind, usual):
    folder = altered(kind)
    store(folder, {"lm_head.weight": table_shape(folder)}, remove=[f"{usual}.weight"])
    assert_same_logits(folder)


def test_equal_copies_of_tied_weights_are_one_tensor(altered):
    folder = altered("gpt2")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["transformer.wte.weight"].clone()
    save_file({key: one.clone() for key, one in weights.items()}, folder / "model.safetensors")
    config = Config.read(folder / "config.json")
    architecture = find_architecture(config)(config, Weights.read(Folder(folder)))
    assert architecture.head.weights[0] is architecture.decoder.operations[0].table


def test_marian_s_stored_positions(altered):
    folder = altered("marian")
    store(folder, {"model.decoder.embed_positions.weight": (256, 42)})
    assert_same_logits(folder)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt2", {"num_attention_heads": 6}),
        ("gpt2", {"num_hidden_layers": 1, "scale_attn_weights": False}),
        ("t5", {"num_hidden_layers": 2}),
        ("t5", {"tie_word_embeddings": False, "scale_decoder_outputs": ABSENT}),
        ("t5-gated", {"feed_forward_proj": "gelu", "is_gated_act": True}),
        ("bart", {"num_hidden_layers": 1}),
        ("mistral", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen3", {"mlp_bias": True}),
        ("gemma3", {"mlp_bias": True}),
        ("gemma3", {"rope_parameters": ABSENT, "rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("gemma3", {"rope_parameters": ABSENT, "rope_scaling": LLAMA3}),
        ("llama", {"rope_parameters": ABSENT, "rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("llama", {"rope_scaling": LLAMA3, "max_position_embeddings": 64}),
        ("llama-wide-heads", {"original_max_position_embeddings": 16}),
        ("llama", {"rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.5}}),
        ("gemma3", {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.5}),
        ("gemma2", {"final_logit_softcapping": None, "attn_logit_softcapping": None}),
        ("phi3", {"original_max_position_embeddings": 60, "attention_bias": True}),
        ("phi3", {"original_max_position_embeddings": 59, "sliding_window": None}),
        ("ministral3", {"sliding_window": 8}),
        ("qwen3-moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 8}),
        ("granite-attention", {"position_embedding_type": "nope"}),
        ("granite-mamba", {"position_embedding_type": "rope", "hidden_act": "gelu"}),
        ("lfm2", {"block_auto_adjust_ff_dim": False, "block_ff_dim": 72, "hidden_act": "relu"}),
    ],
    ids=str,
)
def test_settings(altered, kind, changes):
    assert_same_logits(altered(kind, **changes))


@pytest.mark.parametrize(
    ("kind", "changes", "stored"),
    [
        ("modernbert", {"rope_scaling": LINEAR}, {}),
        ("modernbert", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, {}),
        ("modernbert", {"sliding_window": 1}, {}),
        ("modernbert", {}, {"decoder.weight": (tiny.VOCABULARY, 48)}),
        ("roberta", {"type_vocab_size": ABSENT, "max_position_embeddings": ABSENT}, {}),
        ("roberta", {}, {"lm_head.decoder.bias": (tiny.VOCABULARY,)}),
    ],
    ids=str,
)
def test_models_that_fill_gaps(tmp_path, kind, changes, stored):
    _, tokenizer = save_gap_filler(tmp_path, kind)
    store(configure(tmp_path, **changes), stored)
    ids = [*range(10, 30), tokenizer.mask_token_id, *range(40, 50)]
    with torch.no_grad():
        logits = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)(torch.tensor([ids]))
    ours = headlong.load(tmp_path).generate(ids, logprobs=0).logprobs[20]
    expected = logits.logits[0, 20].log_softmax(-1)[ours.token_id]
    assert ours.logprob == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", "gemma3"])
def test_the_context_length_of_a_config_that_names_none(altered, kind):
    folder = altered(kind, max_position_embeddings=ABSENT)
    expected = transformers.AutoConfig.from_pretrained(folder).max_position_embeddings
    assert headlong.load(folder)._runner.builder.prompts.context_length == expected


def test_a_window_that_only_transformers_cache_reads_ends_the_context(altered):
    folder = altered("llama", sliding_window=12)
    model, prompt = headlong.load(folder), [5, 9, 77]
    assert model.generate(prompt).token_ids == greedy_ids(reference(folder), prompt, 9)
    with pytest.raises(HeadlongError, match="takes 11 tokens"):
        model.generate([5] * 12)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ("llama", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ("bart", {"is_encoder_decoder": False}, "without its encoder"),
    ],
    ids=str,
)
def test_settings_that_are_refused(altered, kind, changes, message):
    with pytest.raises(HeadlongError, match=message):
        headlong.load(altered(kind, **changes), backend="native")


def test_a_model_that_reads_its_prompt_both_ways_goes_to_torch(altered):
    folder, prompt = altered("llama", is_causal=False), [5, 9, 77, 30, 8, 41]
    with pytest.warns(HeadlongWarning, match="is_causal|plainly"):
        model = headlong.load(folder)
    expected = greedy_ids(reference(folder), prompt, 12)
    assert model.generate(prompt, max_new_tokens=12).token_ids == expected


@pytest.mark.parametrize("suffix", ["", ".index.json"])
@pytest.mark.parametrize("name", ["tuned.safetensors", "tuned/model.safetensors"])
def test_the_weights_that_the_config_names(altered, name, suffix):
    folder, prompt = altered("llama", transformers_weights=name + suffix), [5, 9, 77]
    (folder / "tuned").mkdir()
    store(folder, {"lm_head.weight": table_shape(folder)}, name=name)
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(folder / name), name)}
    (folder / f"{name}.index.json").write_text(json.dumps(index))
    assert_same_logits(folder)
    on_torch = headlong.load(folder, backend="torch").generate(prompt, max_new_tokens=8)
    assert on_torch.token_ids == greedy_ids(reference(folder), prompt, 8)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_an_adapter_beside_the_weights_is_refused(altered, backend):
    (folder := altered("llama")).joinpath("adapter_config.json").write_text("{}")
    with pytest.raises(HeadlongError, match=r"has an adapter_config\.json"):
        headlong.load(folder, backend=backend)


@pytest.mark.parametrize("name", ["absent.safetensors", "../model/model.safetensors", "a.bin"])
def test_named_weights_must_be_safetensors_of_the_checkpoint(altered, name):
    with pytest.raises(HeadlongError, match="transformers_weights in"):
        headlong.load(altered("llama", transformers_weights=name))
