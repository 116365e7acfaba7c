"""`headlong info` tells what `load` then does, and neither fetches weights that it need not."""

import json
import shutil

import pytest
import safetensors.torch
import tiny
import torch
from adapters import assert_as_peft, save_adapter
from gguf_files import stored_split
from mock_hub import go_offline, serving_hub
from support import scheduler_of
from typer.testing import CliRunner

import headlong
from headlong import HeadlongError
from headlong.backends.native.executor import NativeExecutor
from headlong.cli import app

NAME = "someone/tiny"
# Panels of this width need no padding, which the plan leaves out.
WIDE = {"hidden_size": 384, "intermediate_size": 256, "head_dim": 64, "vocab_size": 384}


def run(*arguments):
    return CliRunner().invoke(app, ["info", *map(str, arguments)], catch_exceptions=False)


def info(*arguments):
    found = json.loads(run(*arguments, "--json").stdout)
    assert found["memory"].pop("free") > 0
    return found


def alter(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with serving_hub(NAME, folder, tmp_path / "hub", monkeypatch) as server:
        yield server


def fetched_weights(hub):
    return [name for name in hub.downloads if name.endswith((".safetensors", ".bin", ".gguf"))]


@pytest.mark.parametrize("precision", ["full", "bfloat16", "int8", "int4"])
def test_the_bytes_are_those_that_loading_takes(tmp_path, precision):
    tiny.save_checkpoint(tmp_path, "llama", "bfloat16", settings=WIDE)
    found = info(tmp_path, "--precision", precision, "--context-length", 100)
    backend = scheduler_of(headlong.load(tmp_path, precision=precision)).backend
    decoder, memory = backend.variants.decoder, found["memory"]
    matrices = [step.matrix for step in decoder.program.steps if step.matrix]
    assert memory["weights"] == sum(matrix.bytes for matrix in [*matrices, decoder.head.matrix])
    assert memory["kv_cache_per_token"] == backend.slot_bytes
    copy = backend.variants.quantized(4)
    assert found["drafters"] == ["retrieval", *["int4 copy"] * (precision != "int4")]
    assert memory["drafting_copy"] == (copy.missing_bytes if copy else 0)
    parts = "weights", "lm_head_screen", "drafting_copy"
    assert memory["total"] == sum(map(memory.get, parts)) + 100 * backend.slot_bytes


def test_a_recurrent_state_and_experts(checkpoint):
    found = info(checkpoint("qwen3.5-moe"))
    assert found["memory"]["recurrent_state"] > 0
    assert "hot-experts" in found["other_drafters"]


def test_a_machine_that_is_short_of_memory(checkpoint, monkeypatch):
    monkeypatch.setattr(NativeExecutor, "available_memory", lambda _: 10**5)
    found = info(checkpoint())
    assert (found["drafters"], found["memory"]["drafting_copy"]) == (["retrieval"], 0)
    assert "more memory than is free" in found["warnings"][0]


@pytest.mark.parametrize("kind", ["gpt_neox", "pegasus"])
def test_the_torch_back_end_and_why(checkpoint, kind):
    found, model = info(checkpoint(kind)), headlong.load(checkpoint(kind), backend="torch")
    assert (found["backend"], found["device"]) == ("torch", "cpu")
    assert f"lacks the architecture '{kind}'" in found["reason"]
    assert found["memory"]["weights"] == sum(p.nbytes for p in tiny.build_model(kind).parameters())
    assert found["memory"]["kv_cache_per_token"] == scheduler_of(model).backend.slot_bytes
    with pytest.raises(HeadlongError, match="not in int8"):
        run(checkpoint(kind), "--precision", "int8")


def test_the_triton_back_end(checkpoint):
    pytest.importorskip("triton")
    found = info(checkpoint(), "--backend", "triton", "--device", "cpu", "--precision", "int8")
    assert (found["backend"], found["memory"]["lm_head_screen"]) == ("triton", 0)
    # Its KV cache is in bfloat16.
    assert (
        found["memory"]["kv_cache_per_token"] < info(checkpoint())["memory"]["kv_cache_per_token"]
    )


def test_the_text(checkpoint):
    lines = [" ".join(line.split()) for line in run(checkpoint()).stdout.splitlines()]
    assert "Back end native, on cpu, in the precision full" in lines
    assert "Drafters retrieval, int4 copy" in lines
    assert any(line.startswith("KV cache") and "for 2,048 tokens" in line for line in lines)


@pytest.mark.parametrize("layout", ["shards", "mirror", "t5-gated", "pickle", "gguf", "gpt_neox"])
def test_no_weights_are_fetched(hub, checkpoint, tmp_path, layout):
    name = NAME
    if layout == "shards":
        hub.folder = tiny.save_checkpoint(tmp_path / "shards", "llama", max_shard_size="60KB")
    elif layout == "mirror":
        hub.is_mirror, hub.serves_ranges, hub.lists = True, False, False
    elif layout == "pickle":
        path = hub.folder / "model.safetensors"
        torch.save(safetensors.torch.load(path.read_bytes()), hub.folder / "pytorch_model.bin")
        path.unlink()
    elif layout == "gguf":
        hub.folder, name = stored_split(tmp_path / "gguf")[0].parent, f"{NAME}:Q4_K_M"
    else:
        hub.folder = checkpoint(layout)
    remote, local = info(name), info(hub.folder)
    assert fetched_weights(hub) == []
    heavy = [p for p in hub.folder.iterdir() if p.suffix in (".safetensors", ".bin", ".gguf")]
    assert remote["download_bytes"] == sum(path.stat().st_size for path in heavy)
    assert remote | {"model": local["model"], "download_bytes": 0} == local


@pytest.mark.parametrize("is_mirror", [False, True])
def test_an_adapter_on_the_hub(hub, checkpoint, tokenizer, tmp_path, monkeypatch, is_mirror):
    hub.is_mirror = is_mirror
    base, hub.folder = checkpoint("llama", "bfloat16"), tmp_path / "lora"
    reference = save_adapter(base, hub.folder, target_modules=["down_proj"])
    tokenizer.save_pretrained(hub.folder)
    found = info(NAME)
    assert (found["model"], found["lora"], fetched_weights(hub)) == (str(base), NAME, [])
    assert found["memory"]["weights"] == info(base)["memory"]["weights"] + 2 * 54 * 75 * 2
    assert_as_peft(headlong.load(NAME), reference)
    go_offline(monkeypatch)
    assert_as_peft(headlong.load(base, lora=NAME), reference)


@pytest.mark.parametrize(
    ("values", "keywords", "message"),
    [
        ({"hidden_act": "mish"}, {"backend": "native"}, "activation 'mish'"),
        ({"hidden_act": "mish"}, {"precision": "int8"}, "not in int8"),
        ({"num_hidden_layers": 3}, {}, "lacks the weight model.layers.2"),
        ({"model_type": "llava", "architectures": None}, {}, "a 'llava' model"),
        ({"model_type": "unheard-of"}, {}, "does not know the architecture"),
        ({"quantization_config": {"quant_method": "exl2"}}, {}, "ExLlama"),
    ],
)
def test_load_refuses_before_it_downloads(hub, values, keywords, message):
    alter(hub.folder, **values)
    with pytest.raises(HeadlongError, match=message):
        headlong.load(NAME, **keywords)
    assert fetched_weights(hub) == []


def test_an_adapter_for_another_model_is_refused_before_the_base_is_downloaded(
    hub, checkpoint, tmp_path
):
    save_adapter(checkpoint("gpt2"), tmp_path / "lora")
    with pytest.raises(HeadlongError, match="which the model lacks"):
        headlong.load(NAME, lora=tmp_path / "lora")
    assert fetched_weights(hub) == []


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_repository_in_another_format(hub, is_mirror):
    hub.is_mirror = is_mirror
    shutil.move(hub.folder / "model.safetensors", hub.folder / "consolidated.safetensors")
    shutil.move(hub.folder / "config.json", hub.folder / "params.json")
    with pytest.raises(HeadlongError, match="someone/tiny is in Mistral's or Meta's own"):
        run(NAME)
    assert fetched_weights(hub) == []
