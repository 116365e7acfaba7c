"""Masked language models, against transformers."""

import pytest
import torch
import transformers
from masked import GAP_KINDS, save_gap_filler

import headlong
from headlong import HeadlongError


def filled_stepwise(model, tokenizer, ids):
    ids, logprobs = list(ids), {}
    while masks := [at for at, token in enumerate(ids) if token == tokenizer.mask_token_id]:
        with torch.no_grad():
            rows = model(torch.tensor([ids])).logits[0, masks].log_softmax(-1)
        rows[:, tokenizer.all_special_ids] = -torch.inf
        row, token = divmod(int(rows.argmax()), rows.shape[1])
        ids[masks[row]], logprobs[masks[row]] = token, float(rows[row, token])
    return ids, logprobs


@pytest.mark.parametrize("kind", GAP_KINDS)
def test_tiny_models_agree_with_transformers(tmp_path, kind):
    theirs, tokenizer = save_gap_filler(tmp_path, kind)
    text = "the<mask> sat on<mask><mask> and " + "one two three " * 12 + "the dog lay by the<mask>"
    ids, logprobs = filled_stepwise(theirs, tokenizer, tokenizer(text).input_ids)
    model = headlong.load(tmp_path)
    result = model.generate(text, logprobs=0, unmask="ssd:guesses=3")
    assert (result.token_ids, result.finish_reason) == (ids, "stop")
    expected = [logprobs.get(at, 0) for at in range(len(ids))]
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=1e-3)
    with pytest.raises(HeadlongError, match="Put <mask> in the text"):
        model.generate("the cat")


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "answerdotai/ModernBERT-base"])
def test_real_models_fill_gaps_as_transformers_does(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = "The capital of France is _, and it lies on the _ Seine. " + "It is an old city. " * 14
    text = f"{text}Many people _ there.".replace("_", tokenizer.mask_token)
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32)
    ids, _ = filled_stepwise(theirs, tokenizer, tokenizer(text).input_ids)
    result = headlong.load(name).generate(text)
    assert result.token_ids == ids[1:-1]
    assert result.text.startswith("The capital of France is Paris, and it lies on the ")
