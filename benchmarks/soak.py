"""Thousands of mixed requests from many clients: no failure, no changed answer, flat memory."""

import argparse
import json
import random
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import urlsplit

import psutil

import headlong
from benchmarks.serving import server
from benchmarks.workloads import TOOL_MODEL, WORKLOADS, add_row_arguments

Json: TypeAlias = dict[str, Any]

_DISTINCT = 300
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
_TOOL: Json = {"name": "count_words", "description": "Report the words.", "parameters": _SCHEMA}
_SAMPLING: list[Json] = [
    {},
    {"temperature": 0.8, "top_k": 20, "seed": 1},
    {"frequency_penalty": 0.5, "stop": ","},
]
_MALFORMED = [b"{", b"[]", b"\xff", b'{"messages": 1}', b"[" * 9999, b'{"messages": [], "n": 0}']
_FATES = ("whole", "whole", "whole", "streamed", "streamed", "left", "left streaming", "malformed")


class Case(NamedTuple):
    path: str
    body: Json
    expected: object
    # What a reply says, from its JSON or from its events.
    whole: Callable[[Any], object]
    streamed: Callable[[list[Any]], object] | None = None


def _said(text: str | None, arguments: list[Any]) -> object:
    """Streamed arguments are JSON, unless their call was cut off."""
    finished = [
        json.loads(one) if isinstance(one, str) else one
        for one in arguments
        if str(one).endswith("}")
    ]
    return text or "", finished


def _chat_whole(reply: Json) -> object:
    message = reply["choices"][0]["message"]
    return _said(
        message["content"], [c["function"]["arguments"] for c in message.get("tool_calls", ())]
    )


def _chat_streamed(events: list[Json]) -> object:
    deltas = [event["choices"][0]["delta"] for event in events]
    pieces = [call["function"]["arguments"] for one in deltas for call in one.get("tool_calls", ())]
    return _said("".join(one.get("content", "") for one in deltas), ["".join(pieces)])


def _response(reply: Json) -> object:
    items = reply["output"]
    text = "".join(part["text"] for item in items for part in item.get("content", ()))
    return _said(text, [item["arguments"] for item in items if "arguments" in item])


def _message_whole(reply: Json) -> object:
    blocks = reply["content"]
    return _said(
        "".join(b.get("text", "") for b in blocks), [b["input"] for b in blocks if "input" in b]
    )


def _message_streamed(events: list[Json]) -> object:
    deltas = [event.get("delta", {}) for event in events]
    text, arguments = (
        "".join(one.get(key, "") for one in deltas) for key in ("text", "partial_json")
    )
    return _said(text, [arguments])


def chat_case(model: headlong.Model, rng: random.Random, text: str) -> Case:
    """In any of the three protocols, and half of the time with a tool."""
    calls, protocol = rng.random() < 0.5, rng.choice(["chat", "chat", "responses", "messages"])
    limit, options = rng.randint(1, 24 if calls else 16), rng.choice(_SAMPLING[: 3 - calls])
    if protocol == "chat" and not calls:
        options = rng.choice([options, {"regex": "[A-Za-z ]+\\."}, {"json_schema": _SCHEMA}])
    choice = rng.choice(["auto", "required"]) if calls else "auto"
    offer: Json = {"tools": [_TOOL] * calls, "tool_choice": choice, "parallel_tool_calls": False}
    plain = model.generate(text, draft="none", max_new_tokens=limit, **options, **offer)
    expected = plain.text, [call.arguments for call in plain.tool_calls]
    body: Json = options | {"prediction": rng.choice(["", text, plain.text])}
    messages = [{"role": "user", "content": text}]
    if protocol == "messages":
        tool = {"name": _TOOL["name"], "description": _TOOL["description"], "input_schema": _SCHEMA}
        chosen = {
            "type": "any" if choice == "required" else "auto",
            "disable_parallel_tool_use": True,
        }
        body |= {
            "messages": messages,
            "max_tokens": limit,
            "tools": [tool] * calls,
            "tool_choice": chosen,
        }
        return Case("/v1/messages", body, expected, _message_whole, _message_streamed)
    if protocol == "responses":
        body |= offer | {"input": text, "max_output_tokens": limit}
        body["tools"] = [{"type": "function", **_TOOL}] * calls
        return Case(
            "/v1/responses",
            body,
            expected,
            _response,
            lambda events: _response(events[-1]["response"]),
        )
    if schema := body.pop("json_schema", None):
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    body |= offer | {"messages": messages, "max_tokens": limit}
    return Case("/v1/chat/completions", body, expected, _chat_whole, _chat_streamed)


def infill_case(model: headlong.Model, rng: random.Random, text: str) -> Case:
    cut, limit = rng.randrange(len(text)), rng.randint(1, 12)
    plain = model.generate(text[:cut], suffix=text[cut + 9 :], max_new_tokens=limit, draft="none")
    body = {"input_prefix": text[:cut], "input_suffix": text[cut + 9 :], "n_predict": limit}
    return Case(
        "/infill",
        body,
        plain.text,
        lambda reply: reply["content"],
        lambda events: "".join(event["content"] for event in events),
    )


def scoring_case(model: headlong.Model, rng: random.Random, text: str) -> Case:
    scores = model.score([0], text)
    ids = [one.token_id for one in scores]
    if rng.random() < 0.3:
        return Case("/tokenize", {"content": text}, ids, lambda reply: reply["tokens"])
    body = {"prompt": [0, *ids], "echo": True, "logprobs": 1, "max_tokens": 0}
    expected = [None, *(one.logprob for one in scores)]
    return Case(
        "/v1/completions",
        body,
        expected,
        lambda reply: reply["choices"][0]["logprobs"]["token_logprobs"],
    )


def exchange(address: str, case: Case, fate: str, seed: int) -> object:
    """Whether the answer is the expected one, or the status if there is none."""
    stream = {"stream": True} if "stream" in fate and case.streamed else {}
    content = (
        random.Random(seed).choice(_MALFORMED)
        if fate == "malformed"
        else json.dumps(case.body | stream)
    )
    connection = HTTPConnection(urlsplit(address).netloc, timeout=600)
    try:
        connection.request("POST", case.path, content)
        if fate == "left":
            return 0
        response = connection.getresponse()
        if response.status != 200 or fate == "left streaming":
            return response.status
        if stream and case.streamed:
            events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
            if "error" in events[-1] or events[-1].get("type") == "response.failed":
                return "FAILED"
            got = case.streamed(events)
        else:
            got = case.whole(json.load(response))
        return "same" if got == case.expected else "CHANGED"
    finally:
        connection.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_arguments(parser)
    parser.add_argument("--model", default=TOOL_MODEL)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--prefix-cache-mb", type=int, default=256, help="few, so that it evicts")
    given = parser.parse_args()
    rng, model = random.Random(0), headlong.load(given.model, precision="int8", device="cpu")
    rows = WORKLOADS["proofread"].read(given.data, given.first, given.rows or _DISTINCT)
    kinds = [chat_case] * 8 + [infill_case, scoring_case]
    cases = [rng.choice(kinds)(model, rng, row["input"]) for row in rows]
    flags = "--precision", "int8", "--prefix-cache-mb", given.prefix_cache_mb
    with server(given.model, *flags) as (address, process):

        def one(number: int) -> tuple[str, str, int]:
            own = random.Random(number)
            case, fate = own.choice(cases), own.choice(_FATES)
            verdict = exchange(address, case, fate, number)
            return f"{fate}: {verdict}", case.path, psutil.Process(process).memory_info().rss

        with ThreadPoolExecutor(given.clients) as pool:
            outcomes, paths, sizes = zip(*pool.map(one, range(given.requests)), strict=True)
    print(dict(sorted(Counter(outcomes).items())), dict(Counter(paths)), sep="\n")
    tenth = len(sizes) // 10
    print("MB after each tenth:", [size // 10**6 for size in sizes[tenth - 1 :: tenth]])


if __name__ == "__main__":
    main()
