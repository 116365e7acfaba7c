"""What other servers' clients send, and what a reply says about its text."""

import json
import shutil

import pytest
from servers import serving, user
from support import CHAT, GPT2, T5
from tiny import END

from headlong.core.result import Logprob
from headlong.server.offsets import Offsets
from headlong.tokenizer.detokenizer import TextStream

# As Qwen3's does, it writes an empty thought when thinking is off.
THINKING = (
    "{{ bos_token }}{{ greeting }}{{ messages[-1].content | default('no content') }}"
    "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}"
)
NEVER_ENDS = {"logit_bias": {END: -100}}


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint(), tmp_path_factory.mktemp("thinking") / "model")
    (folder / "chat_template.jinja").write_text(THINKING)
    flags = ["--token-limit", 40, "--batch-size", 4, "--queue-size", 4, "--top-k", 2, "--seed", 1]
    with serving(folder, *flags, "--chat-template-kwargs", '{"greeting": "hello "}') as running:
        yield running


def complete(server, path="/v1/completions", **fields):
    body = fields if "messages" in fields else {"prompt": "the cat"} | fields
    status, _, text = server.ask(path, json.dumps(body))
    assert status == 200, text
    if not fields.get("stream"):
        return json.loads(text)
    return [json.loads(line.removeprefix("data: ")) for line in text.split("\n\n")[:-2]]


def text_of(server, **fields):
    return complete(server, **fields)["choices"][0]["text"]


def test_a_null_content_is_absent_for_the_template(server):
    def read(content):
        messages = [{"role": "user", "content": content}]
        return complete(server, "/v1/chat/completions", messages=messages)["usage"]["prompt_tokens"]

    assert read(None) == read("no content") > read("")


def test_a_seed_of_minus_one_is_random(server):
    sampled = {"temperature": 5, "top_k": 0, **NEVER_ENDS}
    assert len({text_of(server, seed=-1, **sampled) for _ in range(3)}) == 3
    assert text_of(server, seed=-2, **sampled) == text_of(server, seed=-2, **sampled)


def test_a_top_k_of_minus_one_is_none(server, llama):
    expected = llama.generate("the cat", temperature=5, seed=1, max_new_tokens=16).text
    assert text_of(server, temperature=5, top_k=-1) == expected != text_of(server, temperature=5)


def test_values_that_ask_for_nothing_change_nothing(server):
    plain = text_of(server)
    for fields in ({"stop": ""}, {"stop": [""]}, {"logprobs": False}, {"ignore_eos": False}):
        assert text_of(server, **fields) == plain
    stop = next(sign for sign in plain[1:] if sign.isascii() and sign != plain[0])
    assert text_of(server, stop=["", stop]) == plain.partition(stop)[0]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"n": "2"}, "n", "valid integer"),
        ({"max_tokens": 2.0}, "max_tokens", "valid integer"),
        ({"max_tokens": -2}, "max_tokens", "or equal to 1"),
        ({"logprobs": 21}, "logprobs", "or equal to 20"),
        ({"logit_bias": {"7": True}}, "logit_bias", "valid number"),
        ({"stream_options": []}, "stream_options", "an object"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage", "boolean"),
        ({"prompt": None}, "prompt", "missing"),
        ({"prompt": ["a"] * 100, "n": 11}, "n", "at most 10"),
        ({"\ud800": 1}, "\ud800", "not supported"),
    ],
)
def test_a_value_is_refused_with_its_cause_and_never_converted(server, fields, param, cause):
    status, _, text = server.ask("/v1/completions", json.dumps({"prompt": "a"} | fields))
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, param)
    assert cause in error["message"]


def test_min_tokens_puts_off_the_end(server):
    usage = complete(server, min_tokens=7, logit_bias={END: 100})["usage"]
    assert usage["completion_tokens"] == 8


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("asked", [41, 2**63, -1])
def test_an_answer_ends_at_the_servers_limit(server, field, asked):
    reply = complete(server, **{field: asked}, **NEVER_ENDS)
    assert reply["usage"]["completion_tokens"] == 40
    assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("options", "n"), [({}, 1), ({}, 3), ({"temperature": 1}, 3), ({"num_beams": 3}, 1)]
)
def test_more_prompts_than_the_server_has_room_for_are_all_answered(server, llama, options, n):
    prompts = [f"the cat {number}" for number in range(20)]
    expected = [
        llama.generate(prompt, max_new_tokens=16, top_k=2, seed=1 + choice, **options).text
        for prompt in prompts
        for choice in range(n)
    ]
    choices = complete(server, prompt=prompts, n=n, **options)["choices"]
    assert [(one["index"], one["text"]) for one in choices] == list(enumerate(expected))
    streamed = [""] * len(expected)
    for event in complete(server, prompt=prompts, n=n, stream=True, **options):
        streamed[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert streamed == expected


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [(["a"] * 30 + ["a " * 9000], "The input has"), (["a"] * 1025, "at most 1024")],
)
def test_bad_prompts_are_refused_before_any_is_answered(server, prompts, cause):
    status, _, text = server.ask("/v1/completions", json.dumps({"prompt": prompts, "stream": True}))
    assert (status, json.loads(text)["error"]["param"]) == (400, "prompt")
    assert cause in text


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, ""),
        ({"reasoning_effort": "none"}, "<think></think>"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "<think></think>"),
    ],
)
def test_thinking_can_be_turned_off(server, tokenizer, fields, ending):
    reply = complete(server, "/v1/chat/completions", messages=user("cat"), max_tokens=8, **fields)
    ids = tokenizer.encode(f"<s>hello cat{ending}", add_special_tokens=False)
    assert reply["usage"]["prompt_tokens"] == len(ids)
    assert reply["choices"][0]["message"]["content"] == text_of(server, prompt=ids, max_tokens=8)


def test_text_offset_counts_characters(server):
    # The tiny vocabulary has a token for each byte of these characters.
    fields = {"regex": " 抹茶 t😀a", "logprobs": 3, "max_tokens": 40}
    whole = complete(server, **fields)["choices"][0]["logprobs"]
    offsets = whole["text_offset"]
    assert offsets[:8] == [0, 1, 1, 1, 2, 2, 2, 3]
    assert offsets[-5:] == [5, 5, 5, 5, 6]
    assert whole["tokens"][1:3] == ["bytes:\\xe6", "bytes:\\x8a"]
    assert all(len(top) >= 3 for top in whole["top_logprobs"])
    events = complete(server, stream=True, stop="tea", **fields)
    parts = [part for event in events if (part := event["choices"][0]["logprobs"])]
    assert {key: [one for part in parts for one in part[key]] for key in whole} == whole


@pytest.mark.parametrize(
    ("name", "text", "stops", "tidies", "starts"),
    [
        (GPT2, " 抹茶 tea", (), False, {" tea": 3}),
        (CHAT, "a<|im_start|> b", (), False, {" b": 1}),
        (GPT2, "I do n't , you do", (), True, {" you": 8}),
        (GPT2, "one two three four", ("e f",), False, {" three": 7, " four": 12}),
        (T5, "Die Tür ist grün", (), False, {"Die": 0, " ist": 7}),
    ],
)
def test_offsets_are_those_of_the_text_as_it_is_sent(
    real, monkeypatch, name, text, stops, tidies, starts
):
    tokenizer = real(name)._runner.builder.prompts.tokenizer
    monkeypatch.setattr(tokenizer, "tidies_spaces", tidies)
    transcript, offsets, placed = TextStream(tokenizer, (), stops), Offsets(tokenizer, ()), []
    for token in tokenizer.encode_answer(text):
        entry = Logprob(token_id=token, token="", logprob=0.0)
        placed += offsets.place(transcript.push(token), [entry], last=False)
    placed += offsets.place(transcript.finish(), [], last=True)
    assert {one.token: one.offset for one in placed if one.token in starts} == starts


def test_a_client_is_told_what_the_tokenizer_dropped():
    with serving(T5) as server:
        assert "warnings" not in complete(server, max_tokens=2)
        (warning,) = complete(server, prompt=["a", "a {b} 東京"], max_tokens=2)["warnings"]
        assert "'{}東京' in prompt 1" in warning
        first, *rest = complete(
            server, "/v1/chat/completions", messages=user("東京"), max_tokens=2, stream=True
        )
        assert "東京" in first["warnings"][0]
        assert not any("warnings" in event for event in rest)
        server.process.terminate()
        assert "東京" not in server.process.stderr.read()
