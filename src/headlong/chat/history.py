"""Earlier calls and their results, in the form that a model's template can show."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from headlong.chat.message import parse_json
from headlong.chat.scanner import MalformedCallError
from headlong.chat.syntaxes.base import CallSyntax
from headlong.core import checks

Message: TypeAlias = dict[str, Any]

# Mistral's templates take ids of no other length.
_ID_LENGTH = 9


def with_calls_shown(
    messages: list[Message], syntax: CallSyntax | None, source: str
) -> list[Message]:
    """`source` is that of the chat template."""
    shown, names = list[Message](), dict[str, str]()

    def fitting(given: object) -> str:
        fits = "[TOOL_CALLS]" not in source or len(str(given)) == _ID_LENGTH
        return (
            str(given) if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[:_ID_LENGTH]
        )

    for given in messages:
        message = {key: value for key, value in given.items() if key != "tool_calls"}
        calls = [*map(_call, checks.items("tool_calls", given.get("tool_calls", []), "a list"))]
        for call in calls:
            if "id" in call:
                call["id"] = fitting(call["id"])
                names[call["id"]] = call["function"]["name"]
        if "tool_call_id" in message:
            message["tool_call_id"] = answered = fitting(message["tool_call_id"])
            message = {"name": names[answered]} | message if answered in names else message
        if calls and syntax and "tool_calls" not in source:
            # The templates of SmolLM3 and Granite 3 would hide from the model what it has called.
            written = (syntax.write(**call["function"]) for call in calls)
            message["content"] = "\n".join(filter(None, [message.get("content"), *written]))
        elif "tool_calls" in given:
            message["tool_calls"] = calls
        shown.append(message)
    return shown if syntax is None or syntax.parallel else [*_one_by_one(shown)]


def _call(given: object) -> Message:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not (isinstance(given, Mapping) and isinstance(function, Mapping)):
        raise checks.refuse("Each of tool_calls", "a dict with a function's name", given)
    name, arguments = checks.text("A call's name", function.get("name")), function.get("arguments")
    if isinstance(arguments, str):
        # OpenAI's clients send JSON, and templates want its value.
        with suppress(MalformedCallError):
            arguments = parse_json(arguments)
    if arguments and not isinstance(arguments, Mapping):
        # A client may send back a call that was cut off.
        arguments = {"unparsed": arguments}
    if function is given:
        given = {key: given[key] for key in ("id", "type") if key in given}
    return {**given, "function": {"name": name, "arguments": arguments or {}}}


def _one_by_one(messages: list[Message]) -> Iterator[Message]:
    """For a template that shows one call of a message. Each result then follows its own call."""
    waiting: list[Message] = []
    # The message that made those calls, until the first of them is shown.
    caller: Message = {}

    def show(call: Message) -> Message:
        message = {"role": "assistant", **caller, "tool_calls": [call]}
        waiting.remove(call)
        caller.clear()
        # gpt-oss's template refuses a call with both, and shows either as the reasoning.
        if message.get("thinking") and message.get("content"):
            message["thinking"] += "\n\n" + message.pop("content")
        return message

    for message in messages:
        if message["role"] != "tool":
            yield from map(show, waiting.copy())
        elif waiting:
            answered = (one for one in waiting if one.get("id") == message.get("tool_call_id"))
            yield show(next(answered, waiting[0]))
        if message.get("tool_calls"):
            waiting += message["tool_calls"]
            caller |= message
        else:
            yield message
    yield from map(show, waiting.copy())
