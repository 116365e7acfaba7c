"""The routes that only tokenise. They take the fields of llama.cpp's server and of vLLM's."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from headlong.core import checks
from headlong.server.bodies import encode, parse_body, read_body
from headlong.server.completions import ChatReply
from headlong.server.errors import ApiError, as_api_error, blaming
from headlong.server.fields import FieldSchema, validated
from headlong.server.guard import KEY
from headlong.server.messages import MessagesReply
from headlong.server.service import Service

_Work: TypeAlias = Callable[[Mapping[str, Any], Service], dict[str, Any]]


class _TokenizeBody(FieldSchema):
    others: ClassVar = {"model"}
    content: str | None = None
    add_special: bool = False
    with_pieces: bool = False
    prompt: str | None = None
    add_special_tokens: bool = True


class _DetokenizeBody(FieldSchema):
    others: ClassVar = {"model"}
    tokens: object


async def answer(service: Service, work: _Work, request: Request) -> Response:
    def reply(content: bytearray) -> bytes:
        return encode(work(parse_body(content), service))

    try:
        content = await read_body(request)
        with service.place(1, request.scope[KEY]):
            async with service.turn(len(content)):
                body = await service.workers.run(reply, content)
    except ClientDisconnect:
        raise ApiError(499, "The client has gone.") from None
    except Exception as error:
        raise as_api_error(error) from None
    return Response(body, media_type="application/json")


def tokenize(fields: Mapping[str, Any], service: Service) -> dict[str, Any]:
    tokenizer = service.tokenizer
    if "messages" in fields:
        tokens: list[Any] = [*service.tokens(ChatReply.parse(fields, service))]
    else:
        body = validated(_TokenizeBody, fields)
        if (body.content is None) == (body.prompt is None):
            raise ApiError(400, "Give one of content, prompt and messages.", "content")
        special = body.add_special if body.prompt is None else body.add_special_tokens
        text = checks.text("The text", body.content or body.prompt or "")
        tokens = tokenizer.encode(text, special=special)
        if body.with_pieces:
            pieces = {one: _piece(tokenizer.token_bytes(one)) for one in set(tokens)}
            tokens = [{"id": token, "piece": pieces[token]} for token in tokens]
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.context_length}


def _piece(content: bytes) -> str | list[int]:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return list(content)


def detokenize(fields: Mapping[str, Any], service: Service) -> dict[str, Any]:
    with blaming("tokens"):
        tokens = checks.token_ids("tokens", validated(_DetokenizeBody, fields).tokens)
        checks.in_vocabulary("tokens", tokens, service.vocabulary_size)
    return dict.fromkeys(("content", "prompt"), service.tokenizer.decode(tokens, special=True))


def count_tokens(fields: Mapping[str, Any], service: Service) -> dict[str, Any]:
    return {"input_tokens": len(service.tokens(MessagesReply.parse(fields, service)))}
