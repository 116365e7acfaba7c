"""The server's answers, through OpenAI's client and against its types."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from selenium.webdriver.support.wait import WebDriverWait
from servers import serving, user
from support import CHAT, T5

TEXT = "The reading room on the second floor have tall windows that look out over the river."
ASKED = f"Repeat this text: {TEXT}"


@pytest.fixture(scope="module")
def server():
    with serving(CHAT) as running:
        yield running


@pytest.fixture
def create(server):
    with server.client() as client:
        yield lambda **fields: client.chat.completions.create(
            **{"model": "m", "messages": user(ASKED), "max_tokens": 24} | fields
        )


def strictly(kind, text):
    """The client itself accepts any shape."""
    parsed = kind.model_validate_json(text, strict=True)
    assert not parsed.model_extra
    return parsed


def events(server, path, **fields):
    status, headers, text = server.ask(path, json.dumps(fields | {"stream": True}))
    assert (status, headers.get_content_type()) == (200, "text/event-stream")
    *lines, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [line.removeprefix("data: ") for line in lines]


def test_a_chat_completion_is_the_librarys_answer(server, chat):
    body = {"messages": user(ASKED), "max_tokens": 24, "logprobs": True, "top_logprobs": 2}
    reply = strictly(ChatCompletion, server.ask("/v1/chat/completions", json.dumps(body))[2])
    plain = chat.generate(ASKED, max_new_tokens=24, draft="none", logprobs=2)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (plain.text, plain.finish_reason)
    assert [
        (entry.token, entry.logprob, [top.logprob for top in entry.top_logprobs])
        for entry in choice.logprobs.content
    ] == [
        (one.token, one.logprob, [top.logprob for top in one.top])
        for one in plain.logprobs
        if one.token != "<|im_end|>"
    ]
    read, written = plain.stats.prompt_tokens, len(plain.token_ids)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (read, written)
    assert usage.total_tokens == read + written


def test_a_stream_adds_up_to_the_whole(server, create):
    fields = {"n": 2, "temperature": 1, "seed": 3, "logprobs": True, "max_tokens": 16}
    whole = create(**fields)
    lines = events(
        server,
        "/v1/chat/completions",
        messages=user(ASKED),
        stream_options={"include_usage": True},
        **fields,
    )
    *chunks, last = [strictly(ChatCompletionChunk, line) for line in lines]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        own = [one for chunk in chunks for one in chunk.choices if one.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(one.delta.content or "" for one in own) == choice.message.content
        assert [one.finish_reason for one in own if one.finish_reason] == [choice.finish_reason]
        logprobs = [entry for one in own if one.logprobs for entry in one.logprobs.content]
        assert logprobs == choice.logprobs.content


def test_the_clients_own_helpers_work(server):
    class River(pydantic.BaseModel):
        long: bool

    with server.client() as client:
        asked = {"model": "m", "messages": user("Is the Nile long?"), "max_completion_tokens": 12}
        parsed = client.chat.completions.parse(**asked, response_format=River)
        assert isinstance(parsed.choices[0].message.parsed, River)
        with client.chat.completions.stream(**asked, response_format=River) as stream:
            final = stream.get_final_completion()
        assert final.choices[0].message.parsed == parsed.choices[0].message.parsed
        assert [model.id for model in client.models.list()] == ["m"]
    assert strictly(Model, server.ask("/v1/models/m")[2]).id == "m"


def test_completions_take_texts_and_ids(server, chat):
    prompts = ["One, two, three,", "The capital of France is"]
    body = {"prompt": prompts, "n": 2, "logprobs": 1}
    reply = strictly(Completion, server.ask("/v1/completions", json.dumps(body))[2])
    plain = chat.generate_batch(prompts, raw=True, max_new_tokens=16, draft="none")
    assert [(choice.index, choice.text) for choice in reply.choices] == [
        (index, plain[index // 2].text) for index in range(4)
    ]
    first = reply.choices[0]
    pairs = zip(first.logprobs.tokens, first.logprobs.text_offset, strict=True)
    assert all(first.text.startswith(token, offset) for token, offset in pairs)
    ids = chat._runner.builder.prompts.tokenizer.encode(prompts[1], special=True)
    with server.client() as client:
        stream = client.completions.create(model="m", prompt=ids, stream=True)
        assert "".join(chunk.choices[0].text for chunk in stream) == plain[1].text


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"stop": "floor"}, {"stop": "floor"}),
        ({"stop": ["zzz", "om on"]}, {"stop": "om on"}),
        ({"logit_bias": {"504": -100, "260": -100}}, {"logit_bias": {504: -100, 260: -100}}),
        ({"presence_penalty": 2, "frequency_penalty": 1}, None),
        ({"temperature": 1.5, "top_p": 0.9, "seed": -4}, None),
        ({"extra_body": {"regex": "[a-z]{3} [0-9]+"}}, {"regex": "[a-z]{3} [0-9]+"}),
        ({"messages": user([{"type": "text", "text": word} for word in ASKED.partition(":")])}, {}),
    ],
)
def test_fields_mean_what_the_options_do(create, chat, fields, options):
    options = fields if options is None else options
    plain = chat.generate(ASKED, max_new_tokens=24, draft="none", **options)
    choice = create(**fields, prediction={"type": "content", "content": TEXT}).choices[0]
    assert (choice.message.content, choice.finish_reason) == (plain.text, plain.finish_reason)


def test_each_sampled_choice_has_the_next_seed(create, chat):
    choices = create(n=3, temperature=2, seed=5, max_tokens=8).choices
    options = {"temperature": 2, "max_new_tokens": 8, "draft": "none"}
    expected = [chat.generate(ASKED, seed=seed, **options).text for seed in (5, 6, 7)]
    assert [choice.message.content for choice in choices] == expected
    assert len(set(expected)) == 3


def test_a_prediction_changes_only_the_counters(create, chat):
    plain = chat.generate(ASKED, max_new_tokens=24, draft="none").text
    tokens = len(chat._runner.builder.prompts.tokenizer.encode_answer(plain))
    parts = [{"type": "text", "text": part} for part in (plain[:9], plain[9:])]
    for content, n, expected in (
        (plain, 1, (tokens, 0)),
        (parts, 2, (2 * tokens, 0)),
        ("", 1, (0, 0)),
        ("1234567", 1, (0, 7)),
    ):
        reply = create(prediction={"type": "content", "content": content}, n=n, logprobs=True)
        assert [choice.message.content for choice in reply.choices] == [plain] * n
        counts = reply.usage.completion_tokens_details
        assert (counts.accepted_prediction_tokens, counts.rejected_prediction_tokens) == expected


def test_a_repetitive_prediction_is_counted(create):
    text = "1, 2, 3, 4, " * 22 + "5"
    prediction = {"type": "content", "content": f"Here:\n{text}"}
    usage = create(max_tokens=400, prediction=prediction, extra_body={"regex": text}).usage
    counts = usage.completion_tokens_details
    assert (counts.accepted_prediction_tokens, counts.rejected_prediction_tokens) == (265, 3)


def test_a_schema_holds_against_a_prediction_in_a_batch(create, chat):
    schema = {
        "type": "object",
        "properties": {"age": {"type": "integer", "maximum": 999, "minimum": 0}},
        "required": ["age"],
        "additionalProperties": False,
    }
    prompts = [f"Ann is {age} years old. Give her age as JSON." for age in range(30, 38)]

    def ask(prompt):
        return create(
            messages=user(prompt),
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
            prediction={"type": "content", "content": '{"age": "thirty"}'},
        )

    with ThreadPoolExecutor(8) as pool:
        texts = [reply.choices[0].message.content for reply in pool.map(ask, prompts)]
    plain = chat.generate_batch(prompts, json_schema=schema, draft="none")
    assert texts == [result.text for result in plain]
    assert all(type(json.loads(text)["age"]) is int for text in texts)


def test_errors_reach_the_client_as_its_own_classes(create):
    tool = {"type": "function", "function": {"name": "f"}}
    with pytest.raises(openai.BadRequestError, match="no place for tools"):
        create(tools=[tool])
    with pytest.raises(openai.BadRequestError, match="'functions' is not supported") as refused:
        create(functions=[tool["function"]])
    assert (refused.value.param, refused.value.code) == ("functions", "unsupported_parameter")
    with pytest.raises(openai.NotFoundError) as refused:
        create(model="other")
    assert refused.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as refused:
        create(messages=user("a " * 9000), stream=True)
    assert (refused.value.param, refused.value.code) == ("messages", "context_length_exceeded")


def test_a_model_behind_an_encoder_is_served(t5):
    asked = "translate English to German: The door is green."
    with serving(T5) as server, server.client() as client:
        talked = client.chat.completions.create(model="m", messages=user(asked))
        completed = client.completions.create(model="m", prompt=asked, logprobs=0)
    assert "".join(completed.choices[0].logprobs.tokens) == completed.choices[0].text
    assert talked.choices[0].message.content == completed.choices[0].text == t5.generate(asked).text


def test_the_page_shows_the_answer_with_its_drafts(server, browser, chat):
    text = "<p>The <b>old</b> bridge is closed for the whole summer.</p>"
    browser.get(f"http://127.0.0.1:{server.port}/")
    for name, value in (("instruction", "Repeat this HTML code:"), ("text", text)):
        browser.find_element("id", name).clear()
        browser.find_element("id", name).send_keys(value)
    browser.find_element("id", "run").click()
    status = browser.find_element("id", "status")
    button = browser.find_element("id", "run")
    WebDriverWait(browser, 120).until(lambda _: "drafted" in status.text and button.text == "Run")
    answer = browser.find_element("id", "answer")
    expected = chat.generate(f"Repeat this HTML code:\n\n{text}", draft="none").text
    assert answer.get_property("textContent") == expected
    assert "<" in expected
    assert answer.find_elements("css selector", ".drafted")
    assert answer.find_elements("css selector", ":not(span)") == []
    assert "a second" in status.text
    assert browser.get_log("browser") == []
