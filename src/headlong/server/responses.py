"""OpenAI's Responses API, translated to and from a chat completion. Nothing is stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, ClassVar, Literal

from pydantic import Field

from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.core.result import Result
from headlong.server.blocks import BlockReply, ContentBlock
from headlong.server.chats import ChatMessage, joined, tool_call
from headlong.server.completions import ChatReply
from headlong.server.errors import ApiError, blaming
from headlong.server.fields import EXTENSIONS, CompletionRequest, FieldSchema, validated
from headlong.server.replies import Event, lacking_tools
from headlong.server.service import Service, ServingPlan

_SAME = (
    "model",
    "stream",
    "temperature",
    "top_p",
    "tool_choice",
    "parallel_tool_calls",
    *EXTENSIONS,
)
# These have no bearing on the answer.
_IGNORED = (
    *("client_metadata", "include", "max_tool_calls", "metadata", "prompt_cache_options"),
    *("prompt_cache_retention", "service_tier", "store", "stream_options"),
)
_STORED = ("conversation", "previous_response_id", "prompt")
_NOT_STORED = "This server stores no responses. Send the whole conversation as the input."
# For each kind of block: the prefix of its id, and the names of its part and of its text's events.
_NAMES = {
    "reasoning": ("rs_", "reasoning_text"),
    "text": ("msg_", "output_text"),
    "call": ("fc_", "function_call_arguments"),
}


class _ReasoningField(FieldSchema):
    prefix, others = "reasoning.", {"context", "generate_summary", "summary"}
    effort: str | None = None


class _TextField(FieldSchema):
    prefix, others = "text.", {"verbosity"}
    format: dict[str, Any] | None = None


class _ResponsesBody(FieldSchema):
    others: ClassVar = {*_SAME, *_IGNORED}
    input: object
    instructions: str = ""
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    reasoning: _ReasoningField = _ReasoningField()
    text: _TextField = _TextField()
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    # An input that is too long is refused either way.
    truncation: Literal["auto", "disabled"] = "disabled"


class ResponsesReply(BlockReply):
    id_prefix = "resp_"

    def __init__(self, service: Service, plan: ServingPlan) -> None:
        super().__init__(service, plan)
        self._sequence = count()

    @staticmethod
    def parse(fields: Mapping[str, Any], service: Service) -> CompletionRequest:
        for name in filter(fields.get, _STORED):
            raise ApiError(400, _NOT_STORED, name, "unsupported_parameter")
        body = validated(_ResponsesBody, fields)
        with blaming("input"):
            items = (
                [{"role": "user", "content": body.input}]
                if isinstance(body.input, str)
                else body.input
            )
            parts = [{"role": "system", "content": body.instructions}] if body.instructions else []
            parts += map(_part, checks.items("input", items, "a string or a list of items"))
        shape = body.text.format
        chat = {name: fields.get(name) for name in _SAME} | {
            "messages": [*joined(parts)],
            "max_tokens": body.max_output_tokens,
            "tools": [tool for tool in body.tools if tool.get("type") == "function"],
            "reasoning_effort": body.reasoning.effort,
            "response_format": shape and {"type": shape.get("type"), "json_schema": shape},
        }
        warnings = lacking_tools(body.tools, ["function"])
        return replace(ChatReply.parse(chat, service), warnings=warnings, given=fields)

    def begin(self) -> Iterator[Event]:
        response = self._response("in_progress")
        yield from (self._event(name, response=response) for name in ("created", "in_progress"))

    def opened(self, block: ContentBlock) -> Iterator[Event]:
        empty: Event = {} if block.call else {"content": []}
        item = _item(block) | {"status": "in_progress"} | empty
        yield self._event("output_item.added", output_index=block.index, item=item)
        if not block.call:
            yield self._about(block, "content_part.added", part=_content(block))

    def grown(self, block: ContentBlock, piece: str) -> Iterator[Event]:
        yield self._text_event(block, "delta", delta=piece)

    def closed(self, block: ContentBlock) -> Iterator[Event]:
        # Some agents run a call at the end of its item, whatever its status.
        if block.is_cut_off:
            return
        if block.call:
            yield self._text_event(block, "done", name=block.call.name, arguments=block.text)
        else:
            yield self._text_event(block, "done", text=block.text)
            yield self._about(block, "content_part.done", part=_content(block))
        yield self._event("output_item.done", output_index=block.index, item=_item(block))

    def last_events(self, results: Sequence[Result]) -> Iterator[Event]:
        response = self.summary(results[0])
        yield self._event(response["status"], response=response)

    def error_event(self, error: ApiError) -> Event:
        cause = {"code": "server_error", "message": str(error)}
        return self._event("failed", response=self._response("failed") | {"error": cause})

    def summary(self, result: Result) -> Event:
        stats, written, cut_off = (
            result.stats,
            len(result.token_ids),
            result.finish_reason == "length",
        )
        return self._response("incomplete" if cut_off else "completed") | {
            "output": [*map(_item, self.blocks)],
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "usage": {
                "input_tokens": stats.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": stats.reused_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens(result)},
                "total_tokens": stats.prompt_tokens + written,
            },
        }

    def _response(self, status: str) -> Event:
        given, options = self.request.given, self.tasks[0].options
        return {
            **{name: given.get(name) for name in ("instructions", "max_output_tokens", "metadata")},
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.service.settings.name,
            "status": status,
            "output": [],
            "temperature": options.temperature,
            "top_p": options.top_p,
            "tools": given.get("tools") or [],
            "tool_choice": given.get("tool_choice") or "auto",
            "parallel_tool_calls": options.parallel_tool_calls,
            **self.warn(),
        }

    def _text_event(self, block: ContentBlock, step: str, **fields: object) -> Event:
        fields |= {"logprobs": []} if block.kind == "text" else {}
        return self._about(block, f"{_NAMES[block.kind][1]}.{step}", **fields)

    def _about(self, block: ContentBlock, kind: str, /, **fields: object) -> Event:
        fields |= {} if block.call else {"content_index": 0}
        return self._event(kind, item_id=_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, /, **fields: object) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}


def _id(block: ContentBlock) -> str:
    return _NAMES[block.kind][0] + block.id


def _content(block: ContentBlock) -> Event:
    notes: Event = {"annotations": []} if block.kind == "text" else {}
    return {"type": _NAMES[block.kind][1], "text": block.text, **notes}


def _item(block: ContentBlock) -> Event:
    item = {"id": _id(block), "status": "incomplete" if block.is_cut_off else "completed"}
    if call := block.call:
        return item | {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": block.text,
        }
    if block.kind == "reasoning":
        return {**item, "type": "reasoning", "summary": [], "content": [_content(block)]}
    return {**item, "type": "message", "role": "assistant", "content": [_content(block)]}


def _part(item: Any) -> ChatMessage:
    match item:
        case {
            "type": "function_call",
            "call_id": str(own_id),
            "name": str(name),
            "arguments": text,
        }:
            return {"role": "assistant", "tool_calls": [tool_call(own_id, name, text)]}
        case {"type": "function_call_output", "call_id": str(own_id), "output": output}:
            return {"role": "tool", "tool_call_id": own_id, "content": _text(output)}
        case {"type": "reasoning"}:
            return {"role": "assistant", "reasoning_content": _text(item.get("content") or "")}
        case {"type": "item_reference"}:
            raise HeadlongError(_NOT_STORED)
        case {"role": "system" | "developer", "content": content}:
            return {"role": "system", "content": _text(content)}
        case {"role": "user" | "assistant" as role, "content": content}:
            return {"role": role, "content": _text(content)}
    raise checks.refuse("Each item", "a message, reasoning, a function's call or its output", item)


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in checks.items("A content", content, "a string or a list of parts"):
        match part:
            case {
                "type": "input_text" | "output_text" | "reasoning_text" | "text",
                "text": str(text),
            }:
                texts.append(text)
            case _:
                raise checks.refuse("Each part of a content", "text", part)
    return "".join(texts)
