"""Masked language models, against transformers."""

import pytest
import tiny
import torch
import transformers

import headlong
from headlong import HeadlongError

_SIZES = {
    "hidden_size": 48,
    "num_attention_heads": 4,
    "intermediate_size": 70,
    "num_hidden_layers": 3,
}
_SIZES |= {"vocab_size": tiny.VOCABULARY, "initializer_range": 0.3, "pad_token_id": 1}
_TOKENS = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0)


def filled_stepwise(model, tokenizer, ids):
    ids, logprobs = list(ids), {}
    while masks := [at for at, token in enumerate(ids) if token == tokenizer.mask_token_id]:
        with torch.no_grad():
            rows = model(torch.tensor([ids])).logits[0, masks].log_softmax(-1)
        rows[:, tokenizer.all_special_ids] = -torch.inf
        row, token = divmod(int(rows.argmax()), rows.shape[1])
        ids[masks[row]], logprobs[masks[row]] = token, float(rows[row, token])
    return ids, logprobs


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("roberta", {}),
        ("xlm-roberta", {}),
        ("modernbert", _TOKENS | {"local_attention": 6}),
        ("modernbert", _TOKENS | dict.fromkeys(["norm_bias", "mlp_bias", "attention_bias"], True)),
    ],
)
def test_tiny_models_agree_with_transformers(tmp_path, kind, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES, **settings)
    theirs, tokenizer = (
        transformers.AutoModelForMaskedLM.from_config(config).eval(),
        tiny.build_tokenizer(),
    )
    with torch.no_grad():
        for tensor in theirs.parameters():
            tensor.add_(0.2 * torch.randn_like(tensor))
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    theirs.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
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
