"""Prompts and options: their limits, and one clear error for each bad one."""

import functools
import random
from dataclasses import replace

import pytest
from support import CHAT, request_for
from tiny import VOCABULARY

import headlong
from headlong import HeadlongError
from headlong.core.options import Options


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


@pytest.fixture(scope="module")
def long_context():
    return headlong.load(CHAT, context_length=2**17)


@pytest.fixture
def tokenised(long_context, monkeypatch):
    """The length of each text that reaches the tokenizer. Unlike time, it suits a busy machine."""
    lengths, tokenizer = [], long_context._runner.builder.prompts.tokenizer
    for name in ("encode", "encode_answer"):

        def spy(text, _method=getattr(tokenizer, name), **settings):  # noqa: B008
            lengths.append(len(text))
            return _method(text, **settings)

        monkeypatch.setattr(tokenizer, name, spy)
    return lengths


@functools.cache
def eight_megabytes():
    words = "the council met on Monday and agreed to repair an old stone bridge".split()  # noqa: SIM905
    return " ".join(random.Random(0).choices(words, k=1_700_000))[:8_000_000]


def in_messages(text, size):
    return [{"role": "user", "content": text[at : at + size]} for at in range(0, len(text), size)]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (lambda text: text, {}),
        (lambda text: text, {"raw": True}),
        (lambda text: "a" * len(text), {}),
        (lambda text: in_messages(text, 400), {}),
        (lambda text: in_messages(text, 4_000_000), {"truncate": True}),
    ],
    ids=["chat", "raw", "one word", "many messages", "long history"],
)
def test_a_huge_prompt_is_refused_after_a_small_part(long_context, tokenised, shape, options):
    with pytest.raises(HeadlongError, match="131071 tokens"):
        long_context.generate(shape(eight_megabytes()), **options)
    assert 0 < sum(tokenised) < 1_000_000


def test_cutting_and_predictions_read_only_what_they_keep(long_context, tokenised):
    text = eight_megabytes()
    request = request_for(long_context, text, truncate=True, max_new_tokens=72, prediction=text)
    assert 130_998 <= len(request.input) <= 131_000
    assert 130_000 < len(request.predictions[0]) <= 2**17
    assert max(tokenised) < 1_000_000
    assert sum(tokenised) < 5_000_000


@pytest.mark.parametrize("unit", [" bridge", "<|im_start|>", "=" * 80, "\n" + " " * 99, "東京🎉"])
def test_a_long_prompt_that_just_fits_is_taken(chat, unit):
    text = unit * (100_000 // len(unit))
    count = len(chat._runner.builder.prompts.tokenizer.encode(text, special=True))
    prompts = replace(chat._runner.builder.prompts, context_length=count + 1)
    assert len(prompts.encode(text, Options(raw=True)).tokens) == count
    with pytest.raises(HeadlongError, match=f"has {count} tokens"):
        replace(prompts, context_length=count).encode(text, Options(raw=True))


def test_text_that_yields_no_tokens_does_not_count(t5, folder):
    assert request_for(t5, "a" + " " * 10**5 + "word").input == request_for(t5, "a word").input
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    model, history = headlong.load(folder), in_messages("x" * 10**6 + "the cat", 10**6)
    assert request_for(model, history).input == request_for(model, "the cat").input


def test_cutting_allows_for_a_template_that_repeats_the_message(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content * 3 }}")
    request = request_for(headlong.load(folder), " cat" * 9000, truncate=True, max_new_tokens=48)
    assert 1990 < len(request.input) <= 2000


def test_the_default_limit_follows_the_input_and_never_the_prediction(llama):
    assert request_for(llama, [5], prediction="the cat " * 900).max_new_tokens == 256
    assert request_for(llama, [5]).max_new_tokens == 256
    assert request_for(llama, [5] * 400).max_new_tokens == 800


def test_the_public_surface():
    assert all(hasattr(headlong, name) for name in headlong.__all__)
    assert not hasattr(headlong, "no_such_name")
