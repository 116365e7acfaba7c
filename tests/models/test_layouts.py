"""One model gives the same logits, however its files name, stack and encode the weights."""

import json
import re
import shutil

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from support import chain_logits, scheduler_of
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import headlong
from headlong import HeadlongError

TEXT = list(range(40, 70))
PARTS = "gate_proj", "up_proj", "down_proj"


def rewritten(source, target, weights, **settings):
    shutil.copytree(source, target)
    weights = {name: one.contiguous().clone() for name, one in weights.items()}
    save_file(weights, target / "model.safetensors")
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | settings))
    return target


def assert_same_logits(folder, expected_folder, tolerance=2e-5):
    ours, expected = (
        chain_logits(headlong.load(one, backend="native"), [], TEXT)
        for one in (folder, expected_folder)
    )
    np.testing.assert_allclose(ours, expected, atol=tolerance * np.abs(expected).max())


def experts_of(kind):
    """The other weights, and by module the gate, up and down stacks with the outputs first."""
    weights, stacks = dict(tiny.build_model(kind).state_dict()), {}
    for module in [
        name[: -len(".gate_up_proj")] for name in weights if name.endswith(".gate_up_proj")
    ]:
        fused, down = weights.pop(f"{module}.gate_up_proj"), weights.pop(f"{module}.down_proj")
        if kind == "gpt-oss":
            stacks[module] = fused.mT[:, ::2], fused.mT[:, 1::2], down.mT
        else:
            stacks[module] = *fused.chunk(2, 1), down
    assert stacks
    return weights, stacks


@pytest.mark.parametrize("kind", ["granitemoe", "gemma4", "gpt-oss"])
def test_a_stack_for_each_matrix(checkpoint, tmp_path, kind):
    weights, stacks = experts_of(kind)
    for module, matrices in stacks.items():
        weights |= {f"{module}.{p}.stacked": one for p, one in zip(PARTS, matrices, strict=True)}
        if (both := weights.pop(f"{module}.gate_up_proj_bias", None)) is not None:
            biases = both[:, ::2], both[:, 1::2], weights.pop(f"{module}.down_proj_bias")
            weights |= {f"{module}.{p}.stacked_bias": b for p, b in zip(PARTS, biases, strict=True)}
    assert_same_logits(rewritten(checkpoint(kind), tmp_path / "stacked", weights), checkpoint(kind))


def test_single_experts_of_several_types(checkpoint, tmp_path):
    source = checkpoint("qwen3-moe", "bfloat16")
    weights = load_file(source / "model.safetensors")
    name = "model.layers.0.mlp.experts.3.up_proj.weight"
    mixed = rewritten(source, tmp_path / "mixed", weights | {name: weights[name].float()})
    assert_same_logits(mixed, source)


@pytest.fixture
def mxfp4(tmp_path):
    """A gpt-oss, and its weights with the experts in MXFP4, which transformers decoded for it."""
    sizes = {"hidden_size": 96, "intermediate_size": 64}
    source = tiny.save_checkpoint(tmp_path / "source", "gpt-oss", settings=sizes)
    plain = load_file(source / "model.safetensors")
    packed = dict(plain)
    for name in [name for name in plain if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = packed.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(121, 125, shape, dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return rewritten(source, tmp_path / "plain", plain), packed


def test_mxfp4_is_read_as_it_is(mxfp4, tmp_path):
    plain, weights = mxfp4
    method = {"quant_method": "mxfp4"}
    packed = rewritten(plain, tmp_path / "packed", weights, quantization_config=method)
    # Blocks are multiplied with activations of 16 bits.
    assert_same_logits(packed, plain, tolerance=3e-4)
    small, large = (scheduler_of(headlong.load(one)).backend.pass_bytes for one in (packed, plain))
    assert small < large


def test_mxfp4_with_scales_of_another_type(mxfp4, tmp_path):
    (plain, weights), name = mxfp4, "model.layers.1.mlp.experts.down_proj_scales"
    packed = rewritten(plain, tmp_path / "packed", weights | {name: weights[name].float()})
    with pytest.raises(HeadlongError, match=r"down_proj_scales .* stored as F32, not U8"):
        headlong.load(packed)


def test_tiled_value_heads(checkpoint, tmp_path):
    """Each of the two key heads serves three value heads, which here take turns."""
    weights, order = (
        dict(tiny.build_model("qwen3.5").state_dict()),
        torch.tensor([0, 3, 1, 4, 2, 5]),
    )
    columns = (19 * order[:, None] + torch.arange(19)).flatten()
    after_keys = torch.cat([torch.arange(40), 40 + columns])
    orders = {"in_proj_qkv": after_keys, "conv1d": after_keys, "in_proj_z": columns}
    orders |= dict.fromkeys(["in_proj_a", "in_proj_b", "A_log", "dt_bias"], order)
    for name, weight in weights.items():
        part = name.partition(".linear_attn.")[2].removesuffix(".weight")
        weights[name] = weight[:, columns] if part == "out_proj" else weight[orders.get(part, ...)]
    tiled = rewritten(checkpoint("qwen3.5"), tmp_path / "tiled", weights, tiled_value_heads=True)
    assert_same_logits(tiled, checkpoint("qwen3.5"))


@pytest.mark.parametrize(
    ("body", "head"),
    [("language_model.model.", "language_model.lm_head."), ("model.language_model.", "lm_head.")],
)
def test_both_prefixes_of_a_text_model(checkpoint, tmp_path, body, head):
    source = checkpoint("mistral")
    weights = {
        name.replace("model.", body).replace("lm_head.", head): weight
        for name, weight in load_file(source / "model.safetensors").items()
    }
    weights["vision_tower.model.norm.weight"] = torch.zeros(3)
    text = json.loads((source / "config.json").read_text())
    folder = rewritten(source, tmp_path / "whole", weights, model_type="mistral3", text_config=text)
    assert_same_logits(folder, source)
