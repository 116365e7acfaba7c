"""Prompts and options: their limits, and one clear error for each bad one."""

import pytest
from support import request_for
from tiny import VOCABULARY

import headlong
from headlong import HeadlongError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 5}, "Did you mean 'max_new_tokens'"),
        ({"do_sample": True}, "temperature above 0"),
        ({"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ({"max_new_tokens": 2.5}, "whole number"),
        ({"max_new_tokens": True}, "whole number"),
        ({"max_new_tokens": 10**5000}, "at most"),
        ({"min_new_tokens": 9, "max_new_tokens": 3}, "above max_new_tokens"),
        ({"temperature": -1}, "at least 0"),
        ({"temperature": float("nan")}, "must be a number"),
        ({"temperature": float("inf")}, "at most"),
        ({"temperature": "hot"}, "must be a number"),
        ({"top_p": 1.5}, "at most 1"),
        ({"repetition_penalty": 0}, "at least"),
        ({"seed": 2**64}, "at most"),
        ({"logprobs": 101}, "at most 100"),
        ({"stop": ""}, "length of a stop string"),
        ({"stop": [3]}, "must be a string"),
        ({"stop": ["a"] * 65}, "number of stop strings"),
        ({"raw": "yes"}, "true or false"),
        ({"eos_token_id": VOCABULARY}, "ids run from 0 to 330"),
        ({"eos_token_id": [-1]}, "at least 0"),
        ({"logit_bias": {VOCABULARY: 1}}, "ids run from"),
        ({"logit_bias": [1]}, "a mapping"),
        ({"bad_words_ids": [[1, 999]]}, "ids run from"),
        ({"prediction": 7}, "a string or a list"),
        ({"prediction": [{"type": "image_url"}]}, "Each part"),
        ({"prediction": "\ud800"}, "not valid Unicode"),
        ({"draft": "aid"}, "Unknown drafter 'aid'.*auto, none, iad"),
        ({"draft": "exact"}, "Unknown drafter"),
        ({"draft": "iad:lenght=3"}, "Did you mean 'length'"),
        ({"draft": "iad:length=x"}, "whole number"),
        ({"draft": "iad:length=0"}, "at least 1"),
        ({"draft": "iad:length=1,length=2"}, "given twice"),
        ({"draft": "none:length=1"}, "has no options"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options(llama, options, message):
    for call in (llama.generate, llama.stream, lambda p, **o: llama.generate_batch([p], **o)):
        with pytest.raises(HeadlongError, match=message):
            call("the cat", **options)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        (None, "must be a string, or a list"),
        (b"bytes", "must be a string, or a list"),
        ("caf\udce9", "not valid Unicode"),
        (["one", "two"], "'role' and 'content'"),
        ([{"role": "user"}], "'role' and 'content'"),
        ([{"role": "user", "content": "hi"}], "no chat template"),
        ([5, VOCABULARY], "holds token 331"),
        ([5, -1], "at least 0"),
        ([5, "six"], "whole number"),
        ([5] * 2048, "has 2048 tokens, and this model takes 2047"),
        ("x" * 10**7, "10000000 characters"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_prompts(llama, prompt, message):
    with pytest.raises(HeadlongError, match=message):
        llama.generate(prompt)


def test_bad_batches(llama):
    with pytest.raises(HeadlongError, match="a list of prompts"):
        llama.generate_batch("the cat")
    with pytest.raises(HeadlongError, match=r"prompts\[1\]: The prompt is empty"):
        llama.generate_batch(["the", ""])
    with pytest.raises(HeadlongError, match="2 prompts but 1 predictions"):
        llama.generate_batch(["the", "cat"], predictions=["x"])
    with pytest.raises(HeadlongError, match="batch_size"):
        llama.generate_batch(["the"], batch_size=0)


def test_an_answer_ends_where_the_context_does(checkpoint):
    model = headlong.load(checkpoint(), context_length=20)
    result = model.generate([5] * 16, max_new_tokens=99, min_new_tokens=99, draft="iad")
    assert (len(result.token_ids), result.finish_reason) == (4, "length")


def test_an_encoder_s_limit(t5):
    assert len(request_for(t5, "word " * 511).input) == 512
    with pytest.raises(HeadlongError, match="has 513 tokens, and this model takes 512"):
        t5.generate("word " * 512)
    for words in (512, 100000):
        assert (
            request_for(t5, "word " * words, truncate=True).input
            == request_for(t5, "word " * 511).input
        )


def test_truncation_keeps_the_template_and_room_to_answer(chat):
    request = request_for(chat, "word " * 9000, truncate=True, max_new_tokens=100)
    assert (len(request.input), request.max_new_tokens) == (8092, 100)
    assert request.input[-5:] == request_for(chat, "word").input[-5:]
    for earlier in (8000, 9000):
        history = [{"role": "user", "content": "word " * count} for count in (earlier, 300)]
        with pytest.raises(HeadlongError, match="Leave out earlier messages"):
            chat.generate(history, truncate=True)


def test_the_default_limit_follows_the_input_and_never_the_prediction(llama):
    assert request_for(llama, [5], prediction="the cat " * 900).max_new_tokens == 256
    assert request_for(llama, [5]).max_new_tokens == 256
    assert request_for(llama, [5] * 400).max_new_tokens == 800


def test_the_public_surface():
    assert all(hasattr(headlong, name) for name in headlong.__all__)
    assert not hasattr(headlong, "no_such_name")
