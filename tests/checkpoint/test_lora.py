"""LoRA adapters, with peft's own forward pass as the reference."""

import dataclasses
import json
import shutil
import subprocess
import sys

import drafters
import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from adapters import PROMPT, assert_as_peft, save_adapter
from gguf_files import stored, stored_split
from support import CHAT, answer_of, request_for
from typer.testing import CliRunner

import headlong
from headlong import HeadlongError, HeadlongWarning
from headlong.checkpoint import lora_config
from headlong.checkpoint.files import locate
from headlong.checkpoint.tensors import widen
from headlong.cli import app

TABLES = ["embed_tokens", "lm_head"]
MORE_TOKENS = tiny.VOCABULARY + 4
# The tiny llama-biased ties its embedding to its LM head, and the tiny llama does not.
CASES = {
    "some layers": ("llama", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
    "rslora": ("llama", {"use_rslora": True}),
    "dora": ("llama-biased", {"use_dora": True}),
    "patterns": (
        "llama",
        {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 5}, "alpha_pattern": {"^model.*o_proj": 1}},
    ),
    "biases": ("llama-biased", {"bias": "all", "lora_bias": True}),
    "norms": ("gemma3", {"modules_to_save": ["input_layernorm", "norm", "layers.0.mlp"]}),
    "tables": ("llama", {"target_modules": TABLES, "use_dora": True}),
    "tied embedding": ("llama-biased", {"target_modules": ["embed_tokens"]}),
    "tied head": ("llama-biased", {"target_modules": ["lm_head"]}),
    "kept tied": ("llama-biased", {"target_modules": TABLES, "ensure_weight_tying": True}),
    "scaled embedding": ("gemma3", {"target_modules": TABLES}),
    "saved embedding": ("llama-biased", {"modules_to_save": ["embed_tokens"]}),
    "saved head": ("llama-biased", {"modules_to_save": ["lm_head"]}),
    "saved tied": ("llama-biased", {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "resized": ("llama", {"vocabulary": MORE_TOKENS}),
    "resized tied": ("llama-biased", {"vocabulary": MORE_TOKENS, "target_modules": TABLES}),
    "resized saved": ("llama-biased", {"vocabulary": MORE_TOKENS, "modules_to_save": TABLES[:1]}),
    "resized bart": ("bart", {"vocabulary": MORE_TOKENS}),
    "tokens": ("llama-biased", {"vocabulary": MORE_TOKENS, "trainable_token_indices": [17, 333]}),
    "tokens of each": (
        "llama",
        {"trainable_token_indices": {"embed_tokens": [17], "lm_head": list(range(0, 300, 2))}},
    ),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe", "lm_head"], "use_dora": True}),
    "t5": ("t5", {"task_type": "SEQ_2_SEQ_LM", "modules_to_save": ["lm_head"]}),
    "t5 apart": ("t5-gated", {"target_modules": ["q", "wi_0", *TABLES]}),
    "t5gemma": ("t5gemma", {}),
    "fused": ("phi3", {}),
    "mica": ("llama", {"init_lora_weights": "mica"}),
    "nora": ("llama", {"init_lora_weights": "nora"}),
}


def ids(model):
    return model.generate(PROMPT, max_new_tokens=8, min_new_tokens=8, logprobs=0)


def alter(folder, **values):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.fixture(scope="module")
def plain(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return folder, save_adapter(checkpoint(), folder)


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain[0], tmp_path / "adapter")


@pytest.mark.parametrize("case", CASES)
def test_the_result_is_peft_s(checkpoint, tmp_path, case):
    kind, settings = CASES[case]
    reference = save_adapter(checkpoint(kind), tmp_path, **settings)
    prompt = [*PROMPT, MORE_TOKENS - 2] if "vocabulary" in settings else PROMPT
    for backend in ("native", "torch"):
        assert_as_peft(headlong.load(tmp_path, backend=backend), reference, prompt)


def test_the_comparison_can_fail(plain, llama):
    with pytest.raises(AssertionError):
        assert_as_peft(llama, plain[1])


@pytest.mark.parametrize("kind", ["gpt_neox", "bloom"])
def test_an_architecture_that_only_the_torch_back_end_has(checkpoint, tmp_path, kind):
    reference = save_adapter(checkpoint(kind), tmp_path)
    assert_as_peft(headlong.load(tmp_path, backend="torch"), reference)


def test_a_base_in_16_bits_is_merged_in_32(checkpoint, tmp_path):
    base = checkpoint("llama", "bfloat16")
    reference = save_adapter(base, tmp_path, target_modules=["q_proj", "up_proj"])
    assert_as_peft(headlong.load(base, lora=tmp_path), reference)


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_a_lower_precision_rounds_the_merged_weights(checkpoint, tmp_path, tokenizer, precision):
    save_adapter(checkpoint(), tmp_path / "lora").merge_and_unload().save_pretrained(tmp_path / "m")
    ours = ids(headlong.load(tmp_path / "lora", precision=precision))
    theirs = ids(headlong.load(tmp_path / "m", tokenizer, precision=precision))
    assert ours.token_ids == theirs.token_ids
    expected = [one.logprob for one in theirs.logprobs]
    assert [one.logprob for one in ours.logprobs] == pytest.approx(expected, abs=0.02)


def test_on_the_triton_back_end(plain):
    pytest.importorskip("triton")
    assert_as_peft(headlong.load(plain[0], backend="triton", device="cpu"), plain[1], PROMPT[:2], 1)


@pytest.mark.parametrize("kind", ["gemma3-vision", "mistral3"])
def test_the_vision_half_of_an_adapter_is_left_out_with_a_warning(checkpoint, tmp_path, kind):
    reference = save_adapter(checkpoint(kind), tmp_path, target_modules=["q_proj", "down_proj"])
    with pytest.warns(HeadlongWarning, match=r"text does not use, such as model\.vision_tower"):
        assert_as_peft(headlong.load(tmp_path), reference)


def test_an_adapter_for_the_text_half_of_a_checkpoint(checkpoint, tmp_path):
    base, kind = checkpoint("qwen3.5-vision"), transformers.AutoModelForCausalLM
    reference = save_adapter(base, tmp_path, model_class=kind)
    assert_as_peft(headlong.load(base, lora=tmp_path), reference)


def test_a_real_model(tmp_path):
    reference = save_adapter(CHAT, tmp_path, lora_alpha=1, target_modules=["q_proj", "down_proj"])
    model = headlong.load(tmp_path)
    assert_as_peft(model, reference, request_for(model, "Name a colour.").input, 3, 1e-3)


def test_pytorch_is_not_imported(plain):
    program = "import sys, headlong; headlong.load(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, plain[0]], check=True)


def test_a_pickled_adapter_with_the_base_s_config_beside_it(plain, adapter, checkpoint):
    path = adapter / "adapter_model.safetensors"
    torch.save(safetensors.torch.load_file(path), path.with_suffix(".bin"))
    path.unlink()
    shutil.copy(checkpoint() / "config.json", adapter)
    assert_as_peft(headlong.load(adapter), plain[1])


def test_the_adapter_s_tokenizer_template_and_defaults_win(adapter, tokenizer):
    (adapter / "chat_template.jinja").write_text("one {{ messages[0].content }}")
    (adapter / "generation_config.json").write_text('{"max_new_tokens": 2}')
    model = headlong.load(adapter)
    assert request_for(model, "a").input == tokenizer.encode("one a")
    assert request_for(model, "a").max_new_tokens == 2
    own = tiny.build_tokenizer()
    own.add_tokens(["<new>"])
    own.save_pretrained(adapter)
    assert request_for(headlong.load(adapter), "<new>", raw=True).input == [len(tokenizer)]


def test_a_draft_model_does_not_inherit_the_adapter(plain, checkpoint, llama):
    adapted = headlong.load(checkpoint(), lora=plain[0])
    for target, draft in (adapted, checkpoint("gpt2")), (llama, plain[0]):
        drafted = target.generate(PROMPT, max_new_tokens=8, draft=f"model:model={draft}")
        assert drafted.stats.drafted
        assert answer_of(drafted) == answer_of(target.generate(PROMPT, max_new_tokens=8))
    itself = adapted.generate(PROMPT, max_new_tokens=8, draft=f"model:model={plain[0]}").stats
    assert itself.accepted == itself.drafted > 0


def test_every_setting_of_peft_has_been_looked_at():
    """A new one is refused while it is on. This tells when peft has gained one."""
    known = lora_config._READ | lora_config._IN_THE_TENSORS | lora_config._WITHOUT_EFFECT
    names = {one.name for one in dataclasses.fields(peft.LoraConfig)}
    on_by_default = {name for name in names if getattr(peft.LoraConfig(), name)}
    assert on_by_default <= known


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type.*'IA3' is not LoRA"),
        ({"task_type": "SEQ_CLS"}, "task_type.*generates no text"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights.*changed the base"),
        ({"alora_invocation_tokens": [3]}, "apply alora_invocation_tokens"),
        ({"target_parameters": ["experts.down_proj"]}, "apply target_parameters"),
        ({"layer_replication": [[0, 2]]}, "apply layer_replication"),
        ({"use_qalora": True}, "apply use_qalora"),
        ({"next_year_s": {"on": 1}}, "apply next_year_s"),
        ({"lora_parameters": {}}, "an MLX adapter"),
        ({"use_dora": True}, r"lacks .*\.lora_magnitude_vector"),
        ({"r": 4}, r"has the shape \(3, 54\), .* call for \(4, 54\)"),
        ({"rank_pattern": {"(": 2}}, "no regular expression"),
        ({"lora_alpha": "8"}, "'lora_alpha' in .* must be a number"),
        ({"base_model_name_or_path": None}, "names no base model.*as lora"),
        ({"base_model_name_or_path": "/gone/base"}, "an adapter for /gone/base.*as lora"),
    ],
)
def test_what_a_merge_cannot_express_is_refused_by_name(adapter, values, message):
    alter(adapter, **values)
    with pytest.raises(HeadlongError, match=message):
        headlong.load(adapter)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.layers.7.mlp.up_proj.lora_A.weight", torch.ones(3, 54), "which the model lacks"),
        ("model.layers.0.mlp.up_proj.lora_B.bias", torch.ones(75), "which the model lacks"),
        ("model.layers.0.mlp.up_proj.lora_diag", torch.ones(3), "which the model lacks"),
        ("score.weight", torch.ones(2, 54), "which the model lacks"),
        ("model.layers.0.mlp.up_proj.lora_magnitude_vector", torch.ones(75), "against its config"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", torch.ones(3, 54) / 0, "not finite"),
        ("model.norm.weight", torch.ones(54, dtype=torch.int8), "stored as I8"),
    ],
)
def test_no_tensor_is_passed_over(adapter, backend, name, value, message):
    path = adapter / "adapter_model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes()) | {f"base_model.model.{name}": value}
    safetensors.torch.save_file(tensors, path)
    with pytest.raises(HeadlongError, match=message):
        headlong.load(adapter, backend=backend)


def test_wrong_names(plain, checkpoint, tokenizer):
    folder = plain[0]
    for model, lora, message in [
        (checkpoint("gpt2"), folder, "which the model lacks. It was trained on"),
        (checkpoint(), checkpoint(), "no adapter of PEFT"),
        (checkpoint(), folder / "adapter_model.safetensors", "Name the folder that PEFT saved"),
        (folder, folder, "is an adapter itself"),
        (checkpoint(), [folder, folder], "lora must be"),
        (tiny.build_model("llama"), folder, "model object.*peft"),
    ]:
        with pytest.raises(HeadlongError, match=message):
            headlong.load(model, tokenizer, lora=lora)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_run_does_not_resume_with_another_adapter(adapter, checkpoint, tmp_path, by_name):
    (rows := tmp_path / "rows.txt").write_text("the cat\nthe dog\n")
    model = [adapter] if by_name else [checkpoint(), "--lora", adapter]
    command = [*map(str, ["run", *model, rows, "-o", tmp_path / "o.jsonl", "--max-new-tokens", 4])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            sys.modules["headlong.cli.run"], "_write_rows", lambda rows, _, sink: stop(rows, sink)
        )
        assert CliRunner().invoke(app, command).exit_code == 130
    save_adapter(checkpoint(), adapter, seed=2)
    assert "differs in: adapter" in str(CliRunner().invoke(app, command).exception)
    save_adapter(checkpoint(), adapter)
    assert "Resuming after 1 rows" in CliRunner().invoke(app, command).stderr


def stop(rows, sink):
    record, (outcome, _) = next(iter(rows))
    sink.write(record, outcome)
    raise KeyboardInterrupt


def test_training_does_not_resume_with_another_adapter(adapter, checkpoint, tmp_path):
    def train(*flags):
        given = drafters.arguments(checkpoint(), tmp_path / "drafter", "heads", 1, 24, *flags)
        return drafters.invoke(*given, "--keep-state")

    assert train("--lora", adapter).exit_code == 0
    with pytest.raises(HeadlongError, match="other LoRA weights"):
        train()


def original_of(path, folder, kind, settings):
    """The checkpoint that has the very values of a GGUF file."""
    tensors, model = locate(path, None).gguf.tensors, tiny.build_model(kind, settings)
    for name, parameter in model.named_parameters():
        values = torch.from_numpy(widen((tensors.get(name) or tensors[f"model.{name}"]).stored))
        parameter.data.copy_(values.T if ".c_" in name and values.ndim == 2 else values)
    model.save_pretrained(folder)
    return folder


def test_a_quantized_gguf_base_is_widened_where_the_adapter_touches_it(tmp_path):
    path = stored_split(tmp_path)[0]
    config = locate(path, None).gguf.config.values
    sizes = "hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim"
    settings = {key: config[key] for key in sizes.split()} | {"tie_word_embeddings": True}
    base = original_of(path, tmp_path / "base", "llama", settings)
    reference = save_adapter(base, tmp_path / "lora", target_modules=["q_proj", "up_proj"])
    with pytest.warns(HeadlongWarning, match="changes 2 quantized matrices. They are widened"):
        assert_as_peft(headlong.load(path, lora=tmp_path / "lora"), reference, tolerance=2e-3)


def test_gpt2_in_gguf_has_its_matrices_the_other_way_round(tmp_path):
    path, settings = stored("gpt2", tmp_path), {"n_embd": 16, "n_head": 2, "n_positions": 64}
    base = original_of(path, tmp_path / "base", "gpt2", settings)
    adapted = {"target_modules": ["c_attn", "1.attn.c_proj"], "modules_to_save": ["0.attn.c_proj"]}
    reference = save_adapter(base, tmp_path / "lora", **adapted)
    assert_as_peft(headlong.load(path, lora=tmp_path / "lora"), reference)


def test_heads_that_gguf_reorders_are_refused(checkpoint, tmp_path):
    save_adapter(checkpoint("qwen3.5"), tmp_path / "lora")
    with pytest.raises(HeadlongError, match="heads that GGUF reorders"):
        headlong.load(stored("qwen3.5", tmp_path), lora=tmp_path / "lora")
