"""LeanK's mask."""

import json
import time

import pytest
import tiny
import torch
from typer.testing import CliRunner

from headlong import HeadlongError
from headlong.cli import app
from headlong.models.operations import KVShape
from headlong.training.budget import Budget
from headlong.training.leank import LeanKMask, fit_mask, hard_masks


def test_the_lowest_factors_of_all_heads_go_and_each_count_is_rounded():
    factors = [
        torch.tensor([[0.9, 0.1, 0.8, 0.7], [0, 0.2, 0, 0]]),
        torch.tensor([[0.3, 0, 0.6, 0]]),
    ]
    found = [mask.tolist() for mask in hard_masks(factors, 2 / 3, 2)]
    assert found == [[[1, 1, 1, 1], [0, 0, 0, 0]], [[1, 0, 1, 0]]]


def test_it_keeps_the_channels_that_queries_use(tokenizer):
    model, used = tiny.build_model("llama"), [2, 5, 12, 15]  # RoPE pairs i with i + 10.
    with torch.no_grad():
        for layer in model.model.layers:
            unused = [at for at in range(20) if at not in used]
            layer.self_attn.q_proj.weight.view(6, 20, -1)[:, unused] = 0
    kind = LeanKMask(prune=0.8, multiple=1, tokens=200, contexts=2, sink=4, recent=20)
    budget = Budget(600, 80, time.monotonic())
    assert (
        fit_mask(kind, model, tokenizer.encode, [KVShape(2, 20)] * 2, budget, print)
        == [[used] * 2] * 2
    )


def train(*arguments):
    return CliRunner().invoke(app, ["train", *map(str, arguments)], catch_exceptions=False)


def test_the_command_saves_a_mask_that_a_request_can_use(checkpoint, llama, tmp_path):
    arguments = (
        checkpoint(),
        "-o",
        tmp_path / "mask",
        "--steps",
        3,
        "--kind",
        "leank:tokens=500,multiple=2",
    )
    assert "--approximation leank:mask=" in train(*arguments).stderr
    channels = json.loads((tmp_path / "mask" / "config.json").read_text())["channels"]
    assert 20 <= sum(len(head) for layer in channels for head in layer) <= 28
    assert llama.generate(
        [7] * 400, approximation=f"leank:mask={tmp_path / 'mask'}", max_new_tokens=3
    ).token_ids
    with pytest.raises(HeadlongError, match="finished work"):
        train(*arguments)


@pytest.mark.parametrize(
    ("kind", "more", "message"),
    [
        ("llama", ["--kind", "leank", "inputs.txt"], "no INPUT"),
        ("llama", ["--kind", "leank", "--temperature", 1], "leave out temperature"),
        ("llama", ["--kind", "leank:tokens=4000"], "leank's tokens"),
        ("llama", ["--kind", "leank:tokens=100"], "no passkey"),
        ("mistral", ["--kind", "leank"], "sliding windows"),
    ],
)
def test_the_command_refuses_what_cannot_work(checkpoint, tmp_path, kind, more, message):
    with pytest.raises(HeadlongError, match=message):
        train(checkpoint(kind), "-o", tmp_path / "mask", *more)
    assert not (tmp_path / "mask").exists()
