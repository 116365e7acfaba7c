"""Chat messages and chat templates."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from headlong.core import checks
from headlong.core.errors import HeadlongError, first_line

# Templates differ in where they look for an assistant's reasoning.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# transformers' mark for the end of a message that is to be continued. Some templates know it.
_CONTINUE = "CONTINUE_FINAL_MESSAGE_TAG "


def template_messages(messages: list[object]) -> list[dict[str, Any]]:
    """The messages as transformers shows them to a template: a key set to None is left out.

    A content that is there is one string.
    """
    return [_template_message(message, number) for number, message in enumerate(messages, 1)]


def _template_message(message: object, number: int) -> dict[str, Any]:
    if not (
        isinstance(message, Mapping)
        and "role" in message
        and ("content" in message or "tool_calls" in message)
    ):
        raise checks.refuse(f"Message {number}", "a dict with 'role' and 'content'", message)
    shown = {key: value for key, value in message.items() if value is not None}
    checks.text(f"The role of message {number}", message["role"])
    if "content" in shown:
        shown["content"] = checks.content(f"The content of message {number}", shown["content"])
    for key in REASONING_KEYS:
        if key in shown:
            return {"thinking": shown[key], **shown, "reasoning_content": shown[key]}
    return shown


class TemplateFailedError(HeadlongError):
    """The template cannot show these messages or tools."""


def template_failure(error: Exception) -> HeadlongError:
    return TemplateFailedError(
        f"The model's chat template failed: {first_line(error).rstrip('.')}. Change the "
        "messages, or pass a string with raw=True."
    )


class _GenerationTag(Extension):
    """Templates mark the assistant's words for training. In a prompt the mark means nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    # Jinja's own filter escapes for HTML.
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


class ChatTemplate:
    """Renders in a sandbox, with the names that transformers gives to templates."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens

    @cached_property
    def _template(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        return environment.from_string(self.source)

    def render(
        self, messages: list[dict[str, Any]], variables: Mapping[str, object]
    ) -> Iterator[str]:
        """Piece by piece, so that the caller can give up on a text that grows too long."""
        if not variables.get("continue_final_message"):
            return self._pieces(messages, variables)
        last = messages[-1] | {"content": messages[-1].get("content", "") + _CONTINUE}
        whole = "".join(self._pieces([*messages[:-1], last], variables))
        before, mark, after = whole.rpartition(_CONTINUE.strip())
        if not mark:
            raise HeadlongError("The model's chat template leaves out the message to continue.")
        # A template that has trimmed the mark would have trimmed the text.
        return iter([before if after.startswith(" ") else before.rstrip()])

    def _pieces(
        self, messages: list[dict[str, Any]], variables: Mapping[str, object]
    ) -> Iterator[str]:
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            yield from self._template.generate(
                {**self._special_tokens, **usual, **variables}, messages=messages
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise template_failure(error) from None
