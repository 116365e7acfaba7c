"""A format that the checkpoint describes in its `response_template`, for transformers to parse."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from headlong.chat.formats import ChatFormat
from headlong.chat.message import GrowingMessage
from headlong.chat.scanner import MalformedCallError, Reading, Scanner
from headlong.chat.syntaxes.json_calls import as_json
from headlong.core.errors import HeadlongError, first_line
from headlong.core.request import Section
from headlong.tokenizer.chat import REASONING_KEYS


@dataclass(frozen=True, kw_only=True)
class DescribedFormat(ChatFormat):
    """It has no grammar, and a call's arguments come in one piece."""

    template: dict[str, Any]
    # The special tokens that the description or the chat template names.
    special: tuple[str, ...]
    # The request's prompt, which may have begun the message.
    prompt: str = ""

    @property
    def has_calls(self) -> bool:
        return "tool_calls" in self.template.get("fields", ())

    def markers(self, with_calls: bool) -> tuple[str, ...]:
        return (*dict.fromkeys([*super().markers(with_calls), *self.special]),)

    def is_plain(self, section: Section) -> bool:
        return section == "answer"

    def read(self, scanner: Scanner, message: GrowingMessage, section: Section) -> Reading[None]:
        from transformers.utils.chat_parsing import ResponseParser

        tools = [tool.definition for tool in message.tools.values()]
        try:
            parser = ResponseParser(self.template, self.prompt, tools=[*tools])
        except Exception as error:  # The description may be wrong in any way.
            raise HeadlongError(
                f"The checkpoint's response_template cannot be used: {first_line(error)}"
            ) from None
        # What has been fed, and has become neither text nor reasoning nor a call.
        pending: list[str] = []

        def feed(text: str) -> None:
            pending.append(text)
            _file(parser.feed(text), message, pending)

        try:
            yield from scanner.until(feed)
            last = parser.finalize()[1]
            if scanner.cut_off and any(event["field"] == "tool_calls" for event in last):
                raise MalformedCallError
            _file(last, message, pending)
        except (MalformedCallError, ValueError, LookupError, TypeError):
            message.give_up("".join(pending), scanner.at_limit)
            yield from scanner.until(message.text)


def _file(events: Iterable[dict[str, Any]], message: GrowingMessage, pending: list[str]) -> None:
    for event in events:
        match event["type"], event["field"]:
            case "region_close", "tool_calls":
                for call in (
                    event["value"] if isinstance(event["value"], list) else [event["value"]]
                ):
                    message.begin_call(call["function"]["name"])
                    message.arguments(as_json(call["function"]["arguments"]))
                    message.end_call()
            case "region_chunk", "content":
                message.text(event["text"])
            case "region_chunk", field if field in REASONING_KEYS:
                message.reasoning(event["text"])
            case _:
                continue
        pending.clear()
