"""model.score, beside transformers and beside generating."""

import numpy as np
import pytest
import tiny
import torch
from support import reference_logits, scheduler_of

import headlong
from headlong import HeadlongError

PROMPT = list(range(5, 25))
TOKENS = np.random.default_rng(0).integers(0, tiny.VOCABULARY, 150).tolist()


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("llama", "native"), ("t5", "native"), ("qwen3.5", "native"), ("llama", "torch")],
)
def test_scores_are_those_of_transformers(checkpoint, kind, backend):
    reference = tiny.build_model(kind)
    before = [0] if reference.config.is_encoder_decoder else PROMPT
    logits = torch.tensor(reference_logits(reference, PROMPT, before + TOKENS))
    expected = logits[len(before) - 1 : -1].log_softmax(-1)[range(len(TOKENS)), TOKENS]
    scores = headlong.load(checkpoint(kind), backend=backend).score(PROMPT, TOKENS)
    assert [one.token_id for one in scores] == TOKENS
    np.testing.assert_allclose([one.logprob for one in scores], expected, atol=2e-3)


def test_scores_are_bit_for_bit_those_of_generating(llama):
    options = {"temperature": 1, "seed": 3, "max_new_tokens": 200, "min_new_tokens": 200}
    result = llama.generate(PROMPT, logprobs=2, **options)
    assert llama.score(PROMPT, result.token_ids, logprobs=2) == result.logprobs


def test_a_text_is_scored_as_the_answer(chat):
    result = chat.generate("Name a river.", max_new_tokens=8, logprobs=0)
    scores = chat.score("Name a river.", result.text)
    assert scores == result.logprobs[: len(scores)]
    paris, rome = (
        chat.score("The capital of France is", one, raw=True) for one in (" Paris", " Rome")
    )
    assert paris[0].logprob > rome[0].logprob


def test_bad_input_is_refused_and_nothing_is_left(checkpoint):
    model = headlong.load(checkpoint(), reuse_prefixes=False, context_length=64)
    assert model.score("the", "") == []
    assert len(model.score(PROMPT, TOKENS[:44])) == 44
    for continuation, options, cause in [
        (TOKENS[:45], {}, "room for 44"),
        ("a" * 10**6, {}, "too many tokens"),
        ([99999], {}, "ids run from"),
        ("a", {"temperature": 1}, "no use for temperature"),
    ]:
        with pytest.raises(HeadlongError, match=cause):
            model.score(PROMPT, continuation, **options)
    assert scheduler_of(model).slots.in_use == 0
