"""A client's chat messages, with only the fields that a template may see."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, TypeAlias

from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.tokenizer.chat import template_messages

ChatMessage: TypeAlias = dict[str, Any]

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_TEXTS = ("name", "tool_call_id", "reasoning_content")


def checked_messages(name: str, given: list[object]) -> list[ChatMessage]:
    for number, message in enumerate(given):
        for field in ("function_call", "audio"):
            if isinstance(message, dict) and message.get(field):
                raise HeadlongError(f"{name}[{number}].{field} is not supported. Leave it out.")
    return [_checked(message) for message in template_messages(given)]


def _checked(message: ChatMessage) -> ChatMessage:
    if (role := _ROLES.get(message["role"])) is None:
        raise checks.refuse("A role", f"one of {', '.join(_ROLES)}", message["role"])
    texts = {key: checks.text(key, message[key]) for key in _TEXTS if message.get(key)}
    if role == "tool" and "tool_call_id" not in texts:
        raise HeadlongError("A tool's message needs the tool_call_id of its call.")
    calls = [*map(_call, checks.items("tool_calls", message.get("tool_calls", []), "a list"))]
    return {"role": role, "content": message.get("content"), **texts, "tool_calls": calls or None}


def _call(given: object) -> ChatMessage:
    match given:
        case {
            "id": str(own_id),
            "function": {"name": str(name), "arguments": str() | dict() as text},
        }:
            return tool_call(own_id, name, text)
    raise checks.refuse("Each tool call", "an id, and a function's name and arguments", given)


def tool_call(own_id: str, name: str, arguments: object) -> ChatMessage:
    return {"id": own_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def joined(parts: Iterable[ChatMessage]) -> Iterator[ChatMessage]:
    """Other protocols cut a message into items or blocks. Templates want roles to take turns."""
    for role, run in groupby(parts, lambda part: part["role"]):
        if role == "tool":
            yield from run
            continue
        group, message = list(run), ChatMessage(role=role, content="")
        for key in ("content", "reasoning_content"):
            if texts := [part[key] for part in group if part.get(key)]:
                message[key] = "\n\n".join(texts)
        yield message | {
            "tool_calls": [call for one in group for call in one.get("tool_calls", ())]
        }
