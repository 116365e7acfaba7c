"""Calls and reasoning in each protocol, through its own client, with dictated answers."""

import json
import socket
import threading
import time
from contextlib import contextmanager

import anthropic
import openai
import pytest
import uvicorn
from families import Dictation, function
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from servers import Server, user

import headlong
from headlong.server.app import build_app
from headlong.server.settings import Settings

TOOL = function("weather", city={"type": "string"})
FLAT = {"type": "function", **TOOL["function"]}
THEIRS = {"name": "weather", "input_schema": FLAT["parameters"]}
CITIES = [{"city": "Paris"}, {"city": 'the "Røm"'}]
CALLS = [
    f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': one})}\n</tool_call>"
    for one in CITIES
]
WHOLE = "<think>\nTwo cities.\n</think>\n\nOne moment.\n" + "\n".join(CALLS)
MALFORMED = CALLS[0].replace('"}', '" "Rome and many further words"}')


@contextmanager
def in_this_process(model, settings):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = uvicorn.Server(uvicorn.Config(build_app(model, settings), log_level="error"))
        thread = threading.Thread(target=running.run, args=[[listener]])
        thread.start()
        try:
            yield Server(None, listener.getsockname()[1], "k")
        finally:
            running.should_exit = True
            thread.join()


class SlowDictation(Dictation):
    """Each token is sent before the next comes, as with a real model."""

    def adjust(self, logits, context):
        time.sleep(0.001)
        return super().adjust(logits, context)


@pytest.fixture(scope="module")
def stage(family_folder):
    model = headlong.load(family_folder("hermes"))
    guide = SlowDictation(model)
    options = {"guides": guide, "draft": "iad"}
    with in_this_process(model, Settings(name="m", keys=["k"], options=options)) as server:
        yield server, guide


@pytest.fixture
def saying(stage):
    def say(text):
        stage[1].say(text)
        return stage[0]

    return say


def count_of(server, messages, **fields):
    body = {"messages": messages, "tools": [TOOL], **fields}
    return json.loads(server.ask("/tokenize", json.dumps(body))[2])["count"]


def test_chat_completions(saying):
    server, asked = saying(WHOLE), {"model": "m", "messages": user("hi"), "tools": [TOOL]}
    with server.client() as client:
        whole = client.chat.completions.create(**asked)
        ChatCompletion.model_validate(whole.to_dict(), strict=True)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(stream=True, **asked):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True))
        for reply in (whole, state.get_final_completion()):
            message = reply.choices[0].message
            assert (message.reasoning_content, message.content) == ("Two cities.", "One moment.")
            assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
            assert len({call.id for call in message.tool_calls}) == 2
            assert reply.choices[0].finish_reason == "tool_calls"
        assert whole.usage.completion_tokens_details.reasoning_tokens > 0
        one = client.chat.completions.create(parallel_tool_calls=False, n=2, **asked)
        assert [len(choice.message.tool_calls) for choice in one.choices] == [1, 1]
        saying(CALLS[0])
        assert client.chat.completions.create(**asked).choices[0].message.content is None


def test_responses(saying):
    server, asked = saying(WHOLE), {"model": "m", "input": "hi", "tools": [FLAT]}
    with server.client() as client:
        whole = client.responses.create(**asked)
        Response.model_validate(whole.to_dict())
        events = [event.to_dict() for event in client.responses.create(stream=True, **asked)]
        for event in events:
            TypeAdapter(ResponseStreamEvent).validate_python(event)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        with client.responses.stream(**asked) as stream:
            streamed = stream.get_final_response()
        for reply in (whole, streamed):
            thought, _, *calls = reply.output
            assert (thought.content[0].text, reply.output_text) == ("Two cities.", "One moment.")
            assert [json.loads(call.arguments) for call in calls] == CITIES
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert done == events[-1]["response"]["output"]

        results = [
            {"type": "function_call_output", "call_id": c.call_id, "output": "a"} for c in calls
        ]
        items = [*user("hi"), *(item.to_dict() for item in streamed.output), *results]
        later = client.responses.create(**asked | {"input": items, "instructions": "Be brief."})
    assert later.usage.input_tokens == count_of(server, as_chat([c.call_id for c in calls]))


def as_chat(ids):
    calls = [
        {"id": one, "function": {"name": "weather", "arguments": city}}
        for one, city in zip(ids, CITIES, strict=True)
    ]
    return [
        {"role": "system", "content": "Be brief."},
        *user("hi"),
        {"role": "assistant", "content": "One moment.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": one, "content": "a"} for one in ids),
    ]


def test_messages(saying):
    server = saying(WHOLE)
    asked = {"model": "m", "messages": user("hi"), "tools": [THEIRS | {"strict": False}]}
    with server.anthropic() as client:
        whole = client.messages.create(max_tokens=999, **asked)
        anthropic.types.Message.model_validate(whole.to_dict())
        with client.messages.stream(max_tokens=999, **asked) as stream:
            streamed = stream.get_final_message()
        for reply in (whole, streamed):
            thought, text, *calls = reply.content
            assert (thought.thinking, text.text) == ("Two cities.", "One moment.")
            assert ([call.input for call in calls], reply.stop_reason) == (CITIES, "tool_use")
        assert (streamed.usage.input_tokens, streamed.usage.output_tokens) == (
            1,
            whole.usage.output_tokens,
        )

        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "a"} for c in calls]
        asked["messages"] += [{"role": "assistant", "content": streamed.content}, *user(results)]
        system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        counted = client.messages.count_tokens(system=system, **asked).input_tokens
        usage = client.messages.create(max_tokens=1, system=system, **asked).usage
    assert counted == usage.input_tokens + usage.cache_read_input_tokens
    renamed = {"name": "weather", "parameters": FLAT["parameters"], "strict": False}
    assert counted == count_of(server, as_chat([c.id for c in calls]), tools=[renamed])


def test_anthropics_controls(saying):
    with saying("<think>xxxxxxxx one. two").anthropic() as client:

        def ask(messages=None, **fields):
            return client.messages.create(
                model="m", max_tokens=99, messages=messages or user("a"), **fields
            )

        assert ask(thinking={"type": "enabled", "budget_tokens": 3}).content[0].thinking == "xxx"
        stopped = ask(stop_sequences=["q", ". "], thinking={"type": "disabled"})
        assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ". ")
        assert stopped.content[0].text.endswith(" one")
        begun = ask([*user("a"), {"role": "assistant", "content": "<think>"}])
        assert begun.usage.input_tokens + begun.usage.cache_read_input_tokens == 1 + count_of(
            saying(""), user("a"), tools=None
        )
        searching = ask(tools=[{"type": "web_search_20250305", "name": "web_search"}])
        assert "web_search_20250305" in searching.warnings[0]
        assert [block.text for block in searching.content] == [""]


def test_a_call_that_is_cut_off_is_not_finished_in_any_protocol(saying):
    server, limit = saying(CALLS[0]), len(CALLS[0]) - 30
    with server.client() as client, server.anthropic() as theirs:
        chat = {"model": "m", "messages": user("hi"), "tools": [TOOL], "max_tokens": limit}
        (choice,) = client.chat.completions.create(**chat).choices
        assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
        *chunks, last = client.chat.completions.create(stream=True, **chat)
        calls = [call for one in chunks for call in one.choices[0].delta.tool_calls or ()]
        assert last.choices[0].finish_reason == "length"
        assert "".join(call.function.arguments for call in calls).startswith('{"city')

        asked = {"model": "m", "input": "hi", "tools": [FLAT], "max_output_tokens": limit}
        assert [item.type for item in client.responses.create(**asked).output] == ["message"]
        events = list(client.responses.create(stream=True, **asked))
        assert events[-1].type == "response.incomplete"
        assert events[-1].response.output[0].status == "incomplete"
        assert [e.item.type for e in events if e.type == "response.output_item.done"] == ["message"]

        with theirs.messages.stream(**chat | {"tools": [THEIRS]}) as stream:
            assert stream.get_final_message().stop_reason == "max_tokens"


def test_a_malformed_call_is_text_or_else_fails_its_stream(saying):
    server, chat = saying(MALFORMED), {"model": "m", "messages": user("hi"), "max_tokens": 999}
    with server.client() as client, server.anthropic() as theirs:
        (choice,) = client.chat.completions.create(tools=[TOOL], **chat).choices
        assert (choice.finish_reason, choice.message.content) == ("stop", MALFORMED)
        with pytest.raises(openai.APIError, match="weather is malformed"):
            list(client.chat.completions.create(tools=[TOOL], stream=True, **chat))
        drafted = {"prediction": {"type": "content", "content": MALFORMED}, "stream": True}
        with pytest.raises(openai.APIError, match="weather is malformed"):
            list(client.chat.completions.create(tools=[TOOL], **drafted, **chat))
        with pytest.raises(anthropic.APIError, match="weather is malformed"):
            list(theirs.messages.create(tools=[THEIRS], stream=True, **chat))
        *_, last = client.responses.create(model="m", input="hi", tools=[FLAT], stream=True)
        assert last.type == "response.failed"
        TypeAdapter(ResponseStreamEvent).validate_python(last.to_dict())


def test_errors_have_the_shape_of_their_protocol(saying):
    server, asked = saying(""), {"model": "m", "messages": user("a"), "max_tokens": 1}
    picture = [{"type": "image", "source": {}}]
    with server.anthropic() as client, server.anthropic("wrong") as stranger:
        for call, kind in [
            (lambda: stranger.messages.create(**asked), "authentication_error"),
            (lambda: client.messages.create(**asked | {"model": "other"}), "not_found_error"),
            (
                lambda: client.messages.create(**asked | {"messages": user(picture)}),
                "invalid_request_error",
            ),
            (client.messages.batches.list, "not_found_error"),
            (lambda: client.get("/v1/nowhere", cast_to=object), "not_found_error"),
        ]:
            with pytest.raises(anthropic.APIStatusError) as caught:
                call()
            assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
                "error",
                kind,
            )
    with server.client() as client:
        with pytest.raises(openai.BadRequestError, match="stores no responses"):
            client.responses.create(model="m", input="a", previous_response_id="resp_1")
        with pytest.raises(openai.NotFoundError, match="GET /v1/responses/resp_1"):
            client.responses.retrieve("resp_1")


def test_a_header_that_changes_with_each_request_does_not_defeat_the_cache(saying):
    with saying("").anthropic() as client:
        for mark in "ab":
            texts = f"x-anthropic-billing-header: cch={mark};", "x" * 99
            system = [{"type": "text", "text": text} for text in texts]
            reply = client.messages.create(
                model="m", max_tokens=1, messages=user("a"), system=system
            )
    assert reply.usage.input_tokens == 1


def test_no_effort_stops_a_model_that_has_no_switch(family_folder):
    model = headlong.load(family_folder("gemma4"))
    options = {"guides": Dictation(model, "<|channel>thought\nxxxx")}
    with (
        in_this_process(model, Settings(name="m", options=options)) as server,
        server.client() as client,
    ):
        usual, none = (
            client.chat.completions.create(model="m", messages=user("a"), reasoning_effort=effort)
            .choices[0]
            .message
            for effort in ("low", "none")
        )
    assert (usual.reasoning_content, usual.content) == ("xxxx", "")
    assert (none.to_dict().get("reasoning_content"), none.content) == (None, "xxx")
