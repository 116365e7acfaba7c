"""Plainer forms of a chat, for the templates that fail on what clients really send."""

from collections.abc import Iterator
from typing import Any

from headlong.chat.history import Message


def plainer(messages: list[Message], tools: Any) -> Iterator[tuple[list[Message], Any]]:
    """The messages and the tools' definitions, each time with one more change."""
    # OpenAI's clients send a null content.
    yield (messages := [{"content": "", **message} for message in messages]), tools
    yield (messages := folded(messages, after_results=True)), tools
    yield messages, _plain_schema(tools)


def folded(messages: list[Message], after_results: bool) -> list[Message]:
    """A later system message becomes the user's. With `after_results`, that joins a result."""
    kept: list[Message] = []
    joins = False
    for given in messages:
        is_late = given["role"] == "system" and bool(kept)
        before = kept[-1]["role"] if kept else ""
        joins |= is_late or before == "tool"
        hosts = ("user", "system" * is_late, "tool" * after_results)
        if joins and before in filter(None, hosts) and (is_late or given["role"] == "user"):
            texts = kept[-1].get("content"), given.get("content")
            kept[-1] = kept[-1] | {"content": "\n\n".join(filter(None, texts))}
        else:
            kept.append(given | {"role": "user"} if is_late else given)
            joins = is_late
    return kept


def _plain_schema(value: Any) -> Any:
    """Templates that rewrite a schema as code expect one type, and a string as the default."""
    if isinstance(value, list):
        return [*map(_plain_schema, value)]
    if not isinstance(value, dict):
        return value
    plain = {key: _plain_schema(one) for key, one in value.items()}
    if isinstance(types := plain.get("type"), list) and types:
        plain["type"] = types[0]
    if not isinstance(plain.get("default", ""), str | dict):
        del plain["default"]
    return plain
