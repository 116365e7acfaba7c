"""How a model lays out a message: first its reasoning, then its text and its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headlong.chat.lark import LarkWriter, either
from headlong.chat.message import GrowingMessage
from headlong.chat.scanner import MalformedCallError, Reading, Scanner
from headlong.chat.syntaxes.base import CallSyntax
from headlong.core.request import Section
from headlong.core.tools import Tool


class ReasoningTags(NamedTuple):
    opening: str
    closing: str
    # After the opening.
    label: str = ""
    # Whether the closing starts a line.
    own_line: bool = False


class AllowedMessage(NamedTuple):
    """What a grammar is to let a message hold."""

    section: Section
    tools: Sequence[Tool]
    several_calls: bool
    # The rule for its text: TEXT for any, and nothing if it must call a tool.
    text: str


@dataclass(frozen=True)
class ChatFormat:
    reasoning: ReasoningTags | None = None
    syntax: CallSyntax | None = None

    @property
    def has_calls(self) -> bool:
        return self.syntax is not None

    def markers(self, with_calls: bool) -> tuple[str, ...]:
        """What may be a token of its own."""
        calls = self.syntax.markers if self.syntax and with_calls else ()
        return *(self.reasoning or ())[:2], *calls

    def reasoning_ends(self, with_calls: bool) -> list[str]:
        ends = [self.reasoning.closing] if self.reasoning else []
        early = with_calls and self.syntax and self.syntax.ends_reasoning
        return [*ends, self.syntax.opening] if self.syntax and early else ends

    def is_plain(self, section: Section) -> bool:
        """Whether a message without calls is only its text from here on."""
        return self.reasoning is None or section == "answer"

    def needs_header(self, section: Section) -> bool:
        """Whether the text cannot start at once."""
        return section == "reasoning"

    def read(self, scanner: Scanner, message: GrowingMessage, section: Section) -> Reading[None]:
        gap = ""
        if (tags := self.reasoning) and section != "answer":
            gap = yield from scanner.spaces()
            if (yield from scanner.take(tags.opening)) or section == "reasoning":
                yield from scanner.take(tags.label)
                yield from scanner.until(
                    message.reasoning, *self.reasoning_ends(bool(message.tools))
                )
                yield from scanner.take(tags.closing)
                yield from scanner.spaces("\n")
                gap = ""
        message.text(gap)
        if self.syntax and message.tools:
            try:
                yield from self._read_calls(self.syntax, scanner, message, section)
            except MalformedCallError:
                message.give_up("".join(scanner.passed), scanner.at_limit)
        yield from scanner.until(message.text)

    def _read_calls(
        self, syntax: CallSyntax, scanner: Scanner, message: GrowingMessage, section: Section
    ) -> Reading[None]:
        message.text((yield from scanner.spaces()))
        bare = syntax.bare and section != "answer" and (yield from scanner.at("{"))
        openings = syntax.opening, syntax.other_opening
        while bare or (yield from scanner.until(message.text, *openings)):
            bare = False
            scanner.passed.clear()
            yield from scanner.take(*openings)
            yield from syntax.read(scanner, message)

    def rule(self, lark: LarkWriter, allowed: AllowedMessage) -> str:
        if (tags := self.reasoning) is None or allowed.section == "answer":
            return self._answer_rule(lark, allowed)
        thought = f"{lark.text_then(tags.closing)} /\\n{{1,2}}/?"
        if allowed.section == "start":
            thought = f"({lark.literal(tags.opening)} {thought})?"
        return f"{thought} {self._answer_rule(lark, allowed)}"

    def _answer_rule(self, lark: LarkWriter, allowed: AllowedMessage) -> str:
        if not ((syntax := self.syntax) and allowed.tools):
            return allowed.text
        opening, text = lark.literal(syntax.opening), allowed.text
        bare = syntax.bare and allowed.section != "answer"
        if text == "TEXT" and not bare:
            calls = syntax.rule(lark, allowed.tools, several=syntax.closing == "")
            starts = map(lark.text_then, filter(None, [syntax.opening, syntax.other_opening]))
            return f"({either(*starts)} {calls})* TEXT"
        calls = lark.rule(syntax.rule(lark, allowed.tools, allowed.several_calls))
        if bare:
            opening = f"({opening})?"
            text = r"/\s*[^{\s](?s:.*)/" if text == "TEXT" else text
        return either(f"{opening} {calls}", *filter(None, [text]))
