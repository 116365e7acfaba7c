"""Parts that work alone must work together, and a drafter's fault must not reach an answer."""

import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.numpy import load_file, save_file
from support import answer_of
from tiny import VOCABULARY

import headlong
from headlong.core.costs import CostCurve
from headlong.speculative.draft_models.token_map import MappedRunner

ENDLESS = {"max_new_tokens": 20, "eos_token_id": []}
SAMPLED = {"temperature": 0.8, "seed": 1, **ENDLESS}


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_second_model_drafts_several_paths(checkpoint, backend):
    model = headlong.load(checkpoint(), backend=backend)
    drafted = model.generate([7, 8], draft=f"model:model={checkpoint()},width=2", **ENDLESS)
    assert answer_of(drafted) == answer_of(model.generate([7, 8], draft="none", **ENDLESS))
    assert drafted.stats.passes == 4


@pytest.mark.parametrize("draft", ["staged", "auto"])
def test_a_token_that_the_model_lacks_reaches_no_drafting_model(checkpoint, draft, monkeypatch):
    monkeypatch.setattr(CostCurve, "observe", lambda *_: None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint())
    tokenizer.add_tokens([f"<{number}>" for number in range(VOCABULARY)])
    lacking = tokenizer.decode([VOCABULARY + 1])
    model = headlong.load(checkpoint(), tokenizer=tokenizer, remember=False)
    plain = model.generate([7, 8], draft="model", **ENDLESS)
    prediction = "".join(tokenizer.decode([token]) + lacking for token in plain.token_ids)
    drafted = model.generate([7, 8], draft=draft, prediction=prediction, **ENDLESS)
    assert drafted.token_ids == plain.token_ids


def test_rows_that_cannot_be_run_fail_only_their_own_request(llama, checkpoint, monkeypatch):
    expected = llama.generate([5], draft="none", **ENDLESS)
    stream = llama.stream([7, 8], draft=f"model:model={checkpoint()}", **ENDLESS)
    next(stream)

    def broken(*_):
        raise RuntimeError("broken")

    monkeypatch.setattr(MappedRunner, "run", broken)
    assert answer_of(llama.generate([5], draft="none", **ENDLESS)) == answer_of(expected)
    with pytest.raises(RuntimeError, match="broken"):
        list(stream)


def test_logits_that_the_answer_does_not_need_may_be_damaged(llama, checkpoint, tmp_path):
    plain = llama.generate([7, 8], draft="none", **ENDLESS)
    damaged = shutil.copytree(checkpoint(), tmp_path / "damaged")
    weights = load_file(damaged / "model.safetensors")
    weights["lm_head.weight"] = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    table = weights["model.embed_tokens.weight"].copy()
    table[sorted(set(range(VOCABULARY)) - {7, 8, *plain.token_ids})] = np.nan
    save_file(weights | {"model.embed_tokens.weight": table}, damaged / "model.safetensors")
    model = headlong.load(damaged)
    for draft in ("lookahead", "graft", "recycle", "dyspec", "auto"):
        assert answer_of(model.generate([7, 8], draft=draft, **ENDLESS)) == answer_of(plain)
    other = next(token for token in range(9, 99) if token not in plain.token_ids)
    drafted = llama.generate([other], draft=f"model:model={damaged}", **ENDLESS)
    assert answer_of(drafted) == answer_of(llama.generate([other], draft="none", **ENDLESS))


def test_a_bandit_keeps_the_seeded_text_under_a_fair_verifier(llama):
    draft = "bandit:arms=model+sjd+svip:model=skip-1+2,reward=speed"
    drafted = llama.generate([7, 8], draft=draft, verifier="rejection", **SAMPLED)
    assert answer_of(drafted) == answer_of(llama.generate([7, 8], draft="none", **SAMPLED))


@pytest.mark.parametrize(("remember", "most_calls"), [(True, 6), (False, 20)])
def test_the_drop_in_remembers_only_if_allowed(remember, most_calls):
    model, calls = tiny.build_model("llama"), []
    model.lm_head.register_forward_hook(lambda *_: calls.append(None))
    options = {"max_new_tokens": 20, "eos_token_id": None, "do_sample": False, "draft": "suffix"}
    options |= {"custom_generate": headlong.custom_generate, "backend": "torch"}
    for _ in range(2):
        calls.clear()
        model.generate(torch.tensor([[7, 8, 9]]), remember=remember, **options)
    assert most_calls - 6 < len(calls) <= most_calls
