"""An assistant's message as it is read: its text, its reasoning and its tool calls."""

import json
import math
import re
import secrets
from collections.abc import Mapping
from typing import Any

from headlong.chat.scanner import MalformedCallError
from headlong.core.result import CallStatus, ToolCall, ToolCallDelta
from headlong.core.tools import Tool

# JSON can escape half of a character, which no later prompt could hold.
_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_json(text: str) -> Any:
    """Only what any other parser of JSON takes too."""
    try:
        return json.loads(text, parse_float=finite_float, parse_constant=finite_float)
    except (ValueError, RecursionError):
        raise MalformedCallError from None


def finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


class GrowingMessage:
    def __init__(self, tools: Mapping[str, Tool], one_call: bool) -> None:
        self.tools, self._one_call = tools, one_call
        # Each of these three only grows.
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.deltas: list[ToolCallDelta] = []
        self.calls: list[ToolCall] = []
        # White space waits, since it is dropped beside a call and at the end of the reasoning.
        self._text_gap = self._thought_gap = ""
        self._after_call = False
        self._id = self._name = self._unsent = ""
        self._arguments: list[str] = []

    @property
    def complete(self) -> bool:
        return self._one_call and bool(self.calls)

    def text(self, piece: str) -> None:
        piece = self._text_gap + piece
        certain = piece.rstrip() if self.tools else piece
        self._text_gap = piece[len(certain) :]
        if certain and not self.complete:
            self.texts.append(certain if self.texts or not self.calls else certain.lstrip())
            self._after_call = False

    def finish(self) -> None:
        if self._text_gap and not self._after_call:
            self.texts.append(self._text_gap)

    def reasoning(self, piece: str) -> None:
        piece = self._thought_gap + piece if self.thoughts else piece.lstrip()
        self._thought_gap = piece[len(certain := piece.rstrip()) :]
        if certain:
            self.thoughts.append(certain)

    def begin_call(self, name: object) -> Tool:
        if not isinstance(name, str) or name not in self.tools or self.complete:
            raise MalformedCallError
        self._id, self._name, self._arguments = f"call_{secrets.token_hex(12)}", name, []
        self._send("")
        return self.tools[name]

    def arguments(self, piece: str) -> None:
        """The last brace waits, so that what is sent of an unfinished call is never valid JSON."""
        if not (self._arguments or piece.lstrip().startswith("{")):
            raise MalformedCallError
        self._arguments.append(piece)
        piece = self._unsent + piece
        self._unsent = piece[len(certain := piece.rstrip("} \t\r\n")) :]
        if certain:
            self._send(certain)

    def end_call(self) -> None:
        if not isinstance(arguments := parse_json("".join(self._arguments)), dict):
            raise MalformedCallError
        if _SURROGATE.search(json.dumps(arguments, ensure_ascii=False)):
            raise MalformedCallError
        self._send(self._unsent, "finished")
        self.calls.append(ToolCall(id=self._id, name=self._name, arguments=arguments))
        self._unsent, self._text_gap, self._after_call = "", "", True

    def give_up(self, written: str, at_limit: bool) -> None:
        """On what was meant as a call, and is cut off or malformed. It stays, as text."""
        if self.deltas and self.deltas[-1].status == "unfinished":
            self._send("", "cut_off" if at_limit else "malformed")
        self.text(written)

    def _send(self, arguments: str, status: CallStatus = "unfinished") -> None:
        delta = ToolCallDelta(
            index=len(self.calls), id=self._id, name=self._name, arguments=arguments, status=status
        )
        self.deltas.append(delta)
