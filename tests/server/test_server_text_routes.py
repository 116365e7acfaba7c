"""Echoes, gaps and tokens."""

import json

import pytest
from families import Family, save_family
from servers import serving
from tiny import END

import headlong

FIM = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("coder"), Family("", added=FIM))


@pytest.fixture(scope="module")
def server(coder):
    with serving(coder) as running:
        yield running


def post(server, path, status=200, **body):
    got, _, text = server.ask(path, json.dumps(body))
    assert got == status, text
    if body.get("stream"):
        return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    return json.loads(text)


@pytest.mark.parametrize("count", [0, 3])
def test_an_echo_scores_the_prompt(server, coder, count):
    model, prompt = headlong.load(coder), "the cat 抹 sat" * 40
    ids = post(server, "/tokenize", prompt=prompt)["tokens"]
    fields = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": count}
    reply = post(server, "/v1/completions", **fields)
    (choice,), answer = reply["choices"], model.generate(ids, max_new_tokens=3)
    scores = model.score(ids[:1], ids[1:] + answer.token_ids[:count])
    assert choice["text"] == prompt + answer.text * bool(count)
    assert choice["logprobs"]["token_logprobs"] == [None, *(one.logprob for one in scores)]
    assert choice["logprobs"]["top_logprobs"][0] is None
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    last = choice["logprobs"]["tokens"][len(ids) - 1]
    assert choice["logprobs"]["text_offset"][len(ids) - 1] == len(prompt) - len(last)
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", count)
    parts = [one["choices"][0] for one in post(server, "/v1/completions", stream=True, **fields)]
    assert "".join(part["text"] for part in parts) == choice["text"]
    for key, whole in choice["logprobs"].items():
        assert [one for part in parts for one in (part["logprobs"] or {key: []})[key]] == whole


def test_an_echo_has_an_entry_for_the_end_token_too(server):
    fields = {"prompt": [[7, END, 9], [7]], "echo": True, "max_tokens": 1, "logit_bias": {END: 100}}
    choices = post(server, "/v1/completions", logprobs=1, **fields)["choices"]
    assert [len(choice["logprobs"]["token_logprobs"]) for choice in choices] == [4, 2]
    plain = post(server, "/v1/completions", prompt="the", echo=True, max_tokens=0)["choices"][0]
    assert (plain["text"], plain["logprobs"]) == ("the", None)
    assert (
        post(server, "/v1/completions", 400, prompt="a", max_tokens=0)["error"]["param"]
        == "max_tokens"
    )


def test_a_gap_is_filled_through_both_routes(server, coder):
    expected = headlong.load(coder).generate("the cat", suffix=" mat", max_new_tokens=9).text
    assert (
        post(server, "/v1/completions", prompt="the cat", suffix=" mat", max_tokens=9)["choices"][
            0
        ]["text"]
        == expected
    )
    # As llama.vim sends it.
    fields = {"input_prefix": "the", "prompt": " cat", "input_suffix": " mat", "input_extra": []}
    fields |= {"n_predict": 9, "n_indent": 0, "samplers": ["top_k", "infill"], "cache_prompt": True}
    fields |= {"top_k": 40, "t_max_predict_ms": 1000, "response_fields": ["content"], "id_slot": 0}
    reply = post(server, "/infill", **fields)
    assert (reply["content"], reply["stop_type"], reply["tokens_predicted"]) == (
        expected,
        "limit",
        9,
    )
    events = post(server, "/infill", stream=True, **fields)
    assert "".join(event["content"] for event in events) == expected
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]


def test_an_editor_can_have_its_other_files_cached(server):
    fields = {"input_suffix": "", "input_extra": [{"filename": "a", "text": "x" * 300, "time": 1}]}
    warming = post(server, "/infill", input_prefix="", n_predict=0, **fields)
    assert (warming["content"], warming["tokens_predicted"]) == ("", 0)
    assert post(server, "/infill", input_prefix="the", n_predict=1, **fields)["tokens_cached"] > 300


def test_tokens_go_there_and_back(server):
    text = "the 抹</s>"
    tokens = post(server, "/tokenize", content=text)["tokens"]
    assert tokens[-1] == END
    assert post(server, "/detokenize", tokens=tokens) == {"content": text, "prompt": text}
    pieces = post(server, "/tokenize", content="抹", with_pieces=True)["tokens"]
    assert [one["piece"] for one in pieces] == [[byte] for byte in "抹".encode()]
    long = post(server, "/tokenize", messages=[{"role": "user", "content": "x" * 40_000}])
    assert long["count"] > long["max_model_len"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {}),
        ("/tokenize", {"content": "\ud800"}),
        ("/tokenize", {"content": 1}),
        ("/detokenize", {"tokens": [10**9]}),
        ("/detokenize", {"tokens": "a"}),
        ("/infill", {"input_prefix": "a"}),
        ("/infill", {"input_prefix": "\ud800", "input_suffix": ""}),
        ("/infill", {"input_prefix": "", "input_suffix": "", "input_extra": [1]}),
        ("/v1/completions", {"prompt": [1], "suffix": "a"}),
        ("/v1/completions", {"prompt": "a", "suffix": "a", "echo": True}),
    ],
)
def test_bad_fields_are_refused(server, path, body):
    assert post(server, path, 400, **body)["error"]["type"] == "invalid_request_error"
