"""Thousands of mixed requests from many clients: no failure, no changed answer, flat memory."""

import argparse
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

import psutil

import headlong
from benchmarks.serving import server
from benchmarks.workloads import WORKLOADS, add_row_arguments

_DISTINCT = 300
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
_EXTRAS: list[dict[str, Any]] = [
    {},
    {"temperature": 0.8, "top_k": 20, "seed": 1},
    {"frequency_penalty": 0.5, "stop": ","},
    {"regex": "[A-Za-z ]+\\."},
    {"json_schema": _SCHEMA},
]
_MALFORMED = [b"{", b"[]", b"\xff", b'{"messages": 1}', b"[" * 9999, b'{"messages": [], "n": 0}']
_FATES = ("whole", "whole", "whole", "streamed", "streamed", "left", "left streaming", "malformed")


def exchange(address: str, text: str, options: dict[str, Any], fate: str, seed: int) -> str | int:
    """The answer's text, or the status if there is none."""
    body = {"messages": [{"role": "user", "content": text}], **options}
    body |= {"max_tokens": body.pop("max_new_tokens"), "stream": "stream" in fate}
    if schema := body.pop("json_schema", None):
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    content = random.Random(seed).choice(_MALFORMED) if fate == "malformed" else json.dumps(body)
    connection = HTTPConnection(urlsplit(address).netloc, timeout=600)
    try:
        connection.request("POST", "/v1/chat/completions", content)
        if fate == "left":
            return 0
        response = connection.getresponse()
        if response.status != 200 or fate == "left streaming":
            return response.status
        if fate == "whole":
            return str(json.load(response)["choices"][0]["message"]["content"])
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        return "".join(event["choices"][0]["delta"].get("content", "") for event in events)
    finally:
        connection.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_arguments(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=32)
    given = parser.parse_args()
    rng, model, cases = (
        random.Random(0),
        headlong.load(given.model, precision="int8", device="cpu"),
        [],
    )
    for row in WORKLOADS["proofread"].read(given.data, given.first, given.rows or _DISTINCT):
        options: dict[str, Any] = rng.choice(_EXTRAS) | {"max_new_tokens": rng.randint(1, 16)}
        plain = model.generate(row["input"], draft="none", **options).text
        prediction = rng.choice(["", row["input"], plain])
        cases.append((row["input"], options | {"prediction": prediction}, plain))

    with server(given.model, "--precision", "int8") as (address, process):

        def one(number: int) -> tuple[str, int]:
            own = random.Random(number)
            (text, options, plain), fate = own.choice(cases), own.choice(_FATES)
            got = exchange(address, text, options, fate, number)
            verdict = got if isinstance(got, int) else "same" if got == plain else "CHANGED"
            return f"{fate}: {verdict}", psutil.Process(process).memory_info().rss

        with ThreadPoolExecutor(given.clients) as pool:
            outcomes, sizes = zip(*pool.map(one, range(given.requests)), strict=True)
    print(dict(sorted(Counter(outcomes).items())))
    tenth = len(sizes) // 10
    print("MB after each tenth:", [size // 10**6 for size in sizes[tenth - 1 :: tenth]])


if __name__ == "__main__":
    main()
