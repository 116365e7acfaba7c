"""gpt-oss's Harmony: a turn is several messages, each with a header that names its channel."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headlong.chat.formats import AllowedMessage, ChatFormat, ReasoningTags
from headlong.chat.lark import LarkWriter, either
from headlong.chat.message import GrowingMessage
from headlong.chat.scanner import MalformedCallError, Reading, Scanner
from headlong.chat.syntaxes.base import CallSyntax
from headlong.chat.syntaxes.json_calls import as_json, copy_value
from headlong.core.errors import HeadlongError
from headlong.core.request import Section
from headlong.core.tools import Tool

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN = "<|constrain|>"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


@dataclass(frozen=True, kw_only=True)
class _HarmonySyntax(CallSyntax):
    escapes = True

    def read(self, scanner: Scanner, message: GrowingMessage) -> Reading[None]:
        """The header has named the tool."""
        yield from copy_value(scanner, message.arguments)
        message.end_call()

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return self.opening + _header(name) + as_json(arguments)

    def call_rule(self, lark: LarkWriter, tool: Tool) -> str:
        return f"{lark.literal(_header(tool.name))} {lark.json(tool.schema, tool.strict)}"


def _header(name: str) -> str:
    return f"commentary to=functions.{name} {_CONSTRAIN}json{_MESSAGE}"


_SYNTAX = _HarmonySyntax(
    signs=(f"{_CHANNEL}final{_MESSAGE}",), opening=_CHANNEL, parallel=False, end_token="<|call|>"
)


@dataclass(frozen=True)
class HarmonyFormat(ChatFormat):
    reasoning: ReasoningTags = ReasoningTags(_CHANNEL, _END, f"analysis{_MESSAGE}")  # noqa: RUF009
    syntax: CallSyntax = _SYNTAX

    def markers(self, with_calls: bool) -> tuple[str, ...]:
        return _START, _CHANNEL, _MESSAGE, _END, _CONSTRAIN

    def needs_header(self, section: Section) -> bool:
        return section != "answer"

    def read(self, scanner: Scanner, message: GrowingMessage, section: Section) -> Reading[None]:
        try:
            while not (yield from scanner.at_end()):
                scanner.passed.clear()
                header: list[str] = []
                if (yield from scanner.at(_START, _CHANNEL, " to=")):
                    yield from scanner.until(header.append, _MESSAGE)
                    if not (yield from scanner.take(_MESSAGE)):
                        message.text("" if scanner.cut_off else "".join(header))
                        return
                if recipient := _RECIPIENT.search("".join(header)):
                    message.begin_call(recipient[1])
                    yield from self.syntax.read(scanner, message)
                    continue
                thinks = f"{_CHANNEL}analysis" in "".join(header) or section == "reasoning"
                yield from scanner.until(message.reasoning if thinks else message.text, _END)
                yield from scanner.take(_END)
                section = "start"
        except MalformedCallError:
            message.give_up("".join(scanner.passed), scanner.at_limit)
            yield from scanner.until(message.text)

    def rule(self, lark: LarkWriter, allowed: AllowedMessage) -> str:
        if allowed.section == "answer":
            if not allowed.text:
                raise HeadlongError("This model cannot call a tool in a message that it continues.")
            return allowed.text
        tags = self.reasoning
        thought = f"{lark.text_then(_END)} {lark.literal(f'{_START}assistant')}"
        if allowed.section == "start":
            thought = f"({lark.literal(tags.opening + tags.label)} {thought})?"
        ends = [self.syntax.call_rule(lark, tool) for tool in allowed.tools]
        ends += [f"{lark.literal(f'final{_MESSAGE}')} {allowed.text}"] * bool(allowed.text)
        return f"{thought} {lark.literal(_CHANNEL)} {either(*ends)}"
