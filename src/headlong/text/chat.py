"""Chat messages and chat templates."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from headlong.core import checks
from headlong.core.errors import HeadlongError, first_line


def checked_messages(messages: list[object]) -> list[dict[str, Any]]:
    """The messages with each content as one string."""
    checked = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise checks.refuse(f"Message {number}", "a dict with 'role' and 'content'", message)
        role = checks.text(f"The role of message {number}", message["role"])
        content = checks.content(f"The content of message {number}", message["content"])
        checked.append({**message, "role": role, "content": content})
    return checked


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
        self._source = source
        self._special_tokens = special_tokens

    @cached_property
    def _template(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        return environment.from_string(self._source)

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, object]) -> str:
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            rendered = self._template.render(
                {**self._special_tokens, **usual, **variables}, messages=messages
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise HeadlongError(
                f"The model's chat template failed: {first_line(error).rstrip('.')}. Change the "
                "messages, or pass a string with raw=True."
            ) from None
        return checks.text("The prompt", rendered)
