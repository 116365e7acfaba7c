"""Calls that are padded and replayed. On a CPU, a stand-in replays the call that it recorded."""

import contextlib
import random

import pytest
import torch
from support import scheduler_of
from test_torch_backend import PROMPTS, TREES, on_torch, with_half_wrong_drafts
from tiny import VOCABULARY, build_model

import headlong
from headlong.backends.pytorch import graphs, probe


class StandIn:
    aside = refusing_waits = staticmethod(contextlib.nullcontext)

    def __init__(self, device):
        pass

    def record(self, work):
        return work


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(graphs, "Recorder", StandIn)
        monkeypatch.setattr(probe, "can_record", lambda network: True)
    elif not torch.cuda.is_available():
        pytest.skip("It needs a GPU: make test-gpu")
    return request.param


def ids_of(model, prompt, count):
    given = torch.tensor([prompt], device=model.device)
    ids = model.generate(given, max_new_tokens=count, do_sample=False)
    return ids[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def graphs_of(model):
    return scheduler_of(model).backend.decoder.graphs


@pytest.mark.parametrize("kind", TREES)
def test_replayed_trees_give_the_ids_of_transformers(kind, device, tokenizer):
    reference = build_model(kind).to(device)
    expected = [ids_of(reference, prompt, 20) for prompt in PROMPTS]
    model = on_torch(reference, tokenizer)
    results = with_half_wrong_drafts(model, expected, 20)
    assert [result.token_ids for result in results] == expected
    if kind in ("llama", "gpt2", "mistral", "gemma2", "t5", "bart"):
        assert len(graphs_of(model)) > 2


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_sizes_at_the_edges_and_a_cache_that_moves(kind, device, checkpoint, monkeypatch):
    monkeypatch.setattr(probe, "_FIRST_CACHE_BYTES", 0)
    reference, rng = build_model(kind).to(device), random.Random(2)
    model = headlong.load(checkpoint(kind), backend="torch", device=device)
    lengths = (1, 15, 16, 17, 32, 33, 64, 65, 254, 256, 257, 400)
    prompts = [[rng.randrange(2, VOCABULARY) for _ in range(length)] for length in lengths]
    expected = [ids_of(reference, prompt, 4) for prompt in prompts]
    for batch_size in (1, 12):
        results = model.generate_batch(prompts, max_new_tokens=4, batch_size=batch_size)
        assert [result.token_ids for result in results] == expected
    assert len(scheduler_of(model).backend.decoder._planes._planes.popitem()[1]) > 1024


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_changes_to_a_borrowed_model_are_not_replayed_away(kind, device, tokenizer):
    reference = build_model(kind, {"tie_word_embeddings": False}).to(device)
    model, last = on_torch(reference, tokenizer), None

    def replace_data():
        reference.lm_head.weight.data = torch.randn_like(reference.lm_head.weight)

    def replace_layer():
        reference.lm_head = torch.nn.Linear(*reference.lm_head.weight.T.shape, device=device)

    for change, replays in (
        (lambda: None, True),
        (reference.lm_head.weight.data.neg_, True),
        (replace_data, True),
        (replace_layer, True),
        (lambda: reference.lm_head.register_forward_hook(lambda *args: -args[2]), False),
    ):
        change()
        expected = ids_of(reference, PROMPTS[0], 6)
        assert expected != last
        assert (last := model.generate(PROMPTS[0], max_new_tokens=6).token_ids) == expected
        assert bool(len(graphs_of(model))) is replays


def test_weights_that_move_during_an_answer(device, tokenizer):
    reference = build_model("llama").to(device)
    expected, model = ids_of(reference, PROMPTS[0], 12), on_torch(reference, tokenizer)
    found = []
    for chunk in model.stream(PROMPTS[0], max_new_tokens=12, draft="none"):
        found += chunk.token_ids
        old = reference.lm_head.weight.data
        reference.lm_head.weight.data = old.clone()
        old.zero_()
    assert found == expected


def test_in_and_out_of_inference_mode(device, tokenizer):
    reference = build_model("t5").to(device)
    expected = ids_of(reference, PROMPTS[0], 8)
    with torch.inference_mode():
        model = on_torch(reference, tokenizer)
        assert model.generate(PROMPTS[0], max_new_tokens=8).token_ids == expected
    assert model.generate(PROMPTS[0], max_new_tokens=8).token_ids == expected
    assert len(graphs_of(model))


def test_a_call_that_cannot_be_recorded_still_runs(device, tokenizer, monkeypatch):
    reference = build_model("llama").to(device)
    model = on_torch(reference, tokenizer)

    def fail(self, work):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(graphs.Recorder, "record", fail)
    result = model.generate(PROMPTS[0], max_new_tokens=8, draft="none")
    assert result.token_ids == ids_of(reference, PROMPTS[0], 8)
