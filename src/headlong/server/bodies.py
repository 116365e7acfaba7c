"""Reads and parses the JSON of a request, and encodes that of a reply."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any

from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.types import Scope

from headlong.chat.message import finite_float
from headlong.files.records import MAX_NESTING, nested_within
from headlong.server.errors import ApiError
from headlong.server.settings import CLIENT_TIMEOUT_SECONDS, MAX_BODY_BYTES
from headlong.server.workers import check_cancelled

# The depth of one token's entry in a reply: choices[i].logprobs.content[j].
_TOKEN_DEPTH = 5


async def read_body(request: Request) -> bytearray:
    content = bytearray()
    async for part in body_parts(request, MAX_BODY_BYTES):
        content += part
    return content


async def body_parts(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    """An upload has the client's timeout anew for each `MAX_BODY_BYTES` of it."""
    too_large = ApiError(413, f"The body may have at most {limit} bytes.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 18 or int(declared) > limit):
        raise too_large
    parts, size, started = request.stream(), 0, asyncio.get_running_loop().time()
    while True:
        seconds = CLIENT_TIMEOUT_SECONDS * (1 + size // MAX_BODY_BYTES)
        try:
            async with asyncio.timeout_at(started + seconds):
                part = await anext(parts, None)
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive in {seconds} seconds.") from None
        if part is None:
            return
        if (size := size + len(part)) > limit:
            raise too_large
        yield part


def parse_body(content: bytearray) -> dict[str, Any]:
    too_deep = ApiError(400, f"The body is nested more than {MAX_NESTING} deep.")
    try:
        body = json.loads(content, parse_float=finite_float, parse_constant=finite_float)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if not nested_within(body, MAX_NESTING):
        raise too_deep
    return body


def encode(value: object) -> bytes:
    """In ASCII, so that no character of a text can end a line of a stream."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def encode_reply(reply: Mapping[str, object]) -> bytes:
    """In pieces, since `json.dumps` holds the GIL for as long as it runs."""
    return b"".join(_pieces(reply, _TOKEN_DEPTH))


def _pieces(value: object, depth: int) -> Iterator[bytes]:
    check_cancelled()
    if depth and isinstance(value, dict) and value:
        for at, (name, member) in enumerate(value.items()):
            yield (b"," if at else b"{") + encode(name) + b":"
            yield from _pieces(member, depth - 1)
        yield b"}"
    elif depth and isinstance(value, list) and value:
        for at, member in enumerate(value):
            yield b"," if at else b"["
            yield from _pieces(member, depth - 1)
        yield b"]"
    else:
        yield encode(value)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(value), status, headers, "application/json")


def error_response(error: ApiError, scope: Scope) -> Response:
    anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(
        scope=scope
    )
    body = error.anthropic_body() if anthropic else error.body()
    return json_response(body, error.status, error.headers)
