"""What every syntax of tool calls offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from headlong.chat.lark import LarkWriter, either
from headlong.chat.message import GrowingMessage
from headlong.chat.scanner import Reading, Scanner
from headlong.core.tools import Tool


@dataclass(frozen=True, kw_only=True)
class CallSyntax(ABC):
    # Whether a string is written with JSON's escapes.
    escapes: ClassVar[bool] = False

    # What the family's chat template holds, and no other.
    signs: tuple[str, ...]
    opening: str
    # What the models also write in its place.
    other_opening: str = ""
    closing: str = ""
    # Between two calls.
    separator: str = ""
    # Whether a call may lack its opening, if it starts the answer.
    bare: bool = False
    parallel: bool = True
    # Whether the family's models may go from their reasoning to a call without closing the first.
    ends_reasoning: bool = False
    # The token by which the model asks for the results, if that is not its usual end token.
    end_token: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        """What may be a token of its own."""
        return self.opening, self.closing

    @abstractmethod
    def read(self, scanner: Scanner, message: GrowingMessage) -> Reading[None]:
        """From after the opening to after the closing."""

    @abstractmethod
    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        """The whole of one call."""

    @abstractmethod
    def call_rule(self, lark: LarkWriter, tool: Tool) -> str:
        """What lies between the opening and the closing."""

    def rule(self, lark: LarkWriter, tools: Sequence[Tool], several: bool) -> str:
        """All calls, from after the first opening."""
        calls = either(*(self.call_rule(lark, tool) for tool in tools))
        call = lark.rule(f"{calls} {lark.literal(self.closing)}")
        more = f"({lark.literal(self.separator + self.opening)} {call})*"
        last = f"({lark.literal(self.separator)})?" * bool(self.separator)
        return f"{call} {more} {last}" if several else call

    def _close(self, scanner: Scanner) -> Reading[None]:
        """Models that end their turn at once leave the closing out."""
        if self.closing:
            yield from scanner.spaces()
            if scanner.cut_off or not (yield from scanner.at_end()):
                yield from scanner.expect(self.closing)
