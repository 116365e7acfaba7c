"""Anthropic's Messages API, translated to and from a chat completion."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from headlong.chat.message import parse_json
from headlong.core import checks
from headlong.core.result import Result
from headlong.server.blocks import BlockReply, ContentBlock
from headlong.server.chats import ChatMessage, joined, tool_call
from headlong.server.completions import ChatReply
from headlong.server.errors import ApiError, blaming
from headlong.server.fields import EXTENSIONS, CompletionRequest, FieldSchema, validated
from headlong.server.replies import Event, lacking_tools
from headlong.server.service import Service

_SAME = ("model", "max_tokens", "stream", "temperature", "top_p", *EXTENSIONS)
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Claude Code starts with such a block, which differs in each request and would defeat the cache.
_BILLING = "x-anthropic-billing-header:"
# Other types of tools run on Anthropic's servers, or have a schema that only its models know.
_FUNCTIONS = None, "custom"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Thinking(FieldSchema):
    prefix, others = "thinking.", {"display"}
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class _AnthropicToolChoice(FieldSchema):
    prefix = "tool_choice."
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _OutputConfig(FieldSchema):
    prefix = "output_config."
    effort: str | None = None
    format: dict[str, Any] | None = None


class _MessagesBody(FieldSchema):
    # The last four have no bearing on the answer.
    others: ClassVar = {
        *_SAME,
        "cache_control",
        "context_management",
        "inference_geo",
        "service_tier",
    }
    messages: list[object] = Field(min_length=1)
    system: object = ""
    stop_sequences: list[object] = Field([])
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    tool_choice: _AnthropicToolChoice = _AnthropicToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field({})
    metadata: dict[str, Any] = Field({})


class MessagesReply(BlockReply):
    id_prefix = "msg_"

    @staticmethod
    def parse(fields: Mapping[str, Any], service: Service) -> CompletionRequest:
        body = validated(_MessagesBody, fields)
        with blaming("messages"):
            system = _parts({"role": "system", "content": body.system}) if body.system else ()
            parts = [one for one in system if not one.get("content", "").startswith(_BILLING)]
            messages = [*joined([*parts, *(part for one in body.messages for part in _parts(one))])]
        own = [tool for tool in body.tools if tool.get("type") in _FUNCTIONS]
        choice, thinking, output = body.tool_choice, body.thinking, body.output_config
        named = {"type": "function", "name": choice.name}
        effort = "none" if thinking and thinking.type == "disabled" else output.effort
        chat = {name: fields.get(name) for name in _SAME} | {
            "messages": messages,
            "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
            "stop": body.stop_sequences or fields.get("stop"),
            "tools": [*map(_function, own)],
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": effort,
            "response_format": output.format
            and {"type": "json_schema", "json_schema": output.format},
            "user": body.metadata.get("user_id") or fields.get("user"),
        }
        if thinking and not effort:
            chat["chat_template_kwargs"] = {"enable_thinking": True} | body.chat_template_kwargs
        if thinking and thinking.budget_tokens is not None:
            chat["reasoning_budget"] = thinking.budget_tokens
        warnings = lacking_tools(body.tools, _FUNCTIONS)
        return replace(ChatReply.parse(chat, service), warnings=warnings)

    def begin(self) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._message(0)}

    def opened(self, block: ContentBlock) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _shown(block)}

    def grown(self, block: ContentBlock, piece: str) -> Iterator[Event]:
        kind, key = _DELTAS[block.kind]
        yield {
            "type": "content_block_delta",
            "index": block.index,
            "delta": {"type": kind, key: piece},
        }

    def closed(self, block: ContentBlock) -> Iterator[Event]:
        yield {"type": "content_block_stop", "index": block.index}

    def last_events(self, results: Sequence[Result]) -> Iterator[Event]:
        usage = self._message(len(results[0].token_ids))["usage"]
        yield {"type": "message_delta", "delta": self._stop(results[0]), "usage": usage}
        yield {"type": "message_stop"}

    def error_event(self, error: ApiError) -> Event:
        return error.anthropic_body()

    def summary(self, result: Result) -> Event:
        content = {"content": [*map(_shown, self.blocks)]}
        return self._message(len(result.token_ids)) | content | self._stop(result)

    def _stop(self, result: Result) -> Event:
        found = self.answer.stop_string if result.finish_reason == "stop" else None
        reason = "stop_sequence" if found else _STOP_REASONS[result.finish_reason]
        return {"stop_reason": reason, "stop_sequence": found}

    def _message(self, output_tokens: int) -> Event:
        stats = self.tasks[0].stats
        usage = {
            "input_tokens": stats.prompt_tokens - stats.reused_tokens,
            "cache_read_input_tokens": stats.reused_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }
        head = {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.service.settings.name,
        }
        empty: Event = {"content": [], "stop_reason": None, "stop_sequence": None}
        return {**head, **empty, "usage": usage, **self.warn()}


def _shown(block: ContentBlock) -> Event:
    if call := block.call:
        arguments = parse_json(block.text or "{}")
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _function(tool: Mapping[str, Any]) -> dict[str, Any]:
    keys = {
        "name": "name",
        "description": "description",
        "parameters": "input_schema",
        "strict": "strict",
    }
    return {ours: tool.get(theirs) for ours, theirs in keys.items()}


def _parts(message: object) -> Iterator[ChatMessage]:
    match message:
        case {"role": "system" | "user" | "assistant" as role, "content": str(text)}:
            yield {"role": role, "content": text}
        case {"role": "system" | "user" | "assistant" as role, "content": list(blocks)}:
            yield from (_part(role, block) for block in blocks)
        case _:
            raise checks.refuse("Each message", "a role with a text or a list of blocks", message)


def _part(role: str, block: object) -> ChatMessage:
    match block:
        case {"type": "text", "text": str(text)}:
            return {"role": role, "content": text}
        case {"type": "thinking", "thinking": str(text)}:
            return {"role": role, "reasoning_content": text}
        case {"type": "redacted_thinking"}:
            return {"role": role}
        case {"type": "tool_use", "id": str(own_id), "name": str(name), "input": dict(arguments)}:
            return {"role": role, "tool_calls": [tool_call(own_id, name, arguments)]}
        case {"type": "tool_result", "tool_use_id": str(own_id), **rest}:
            text = checks.content("A tool's result", rest.get("content") or "")
            # No template has a place for that flag.
            text = f"Error: {text}" if rest.get("is_error") else text
            return {"role": "tool", "tool_call_id": own_id, "content": text}
    raise checks.refuse("Each block", "text, thinking, tool_use or tool_result", block)
