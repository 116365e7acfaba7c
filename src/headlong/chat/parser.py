"""Parses an answer's tokens as they come, into its text, its reasoning and its tool calls."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from headlong.chat.message import GrowingMessage
from headlong.chat.scanner import Scanner
from headlong.chat.turn import AssistantTurn
from headlong.core.result import ToolCallDelta
from headlong.tokenizer.detokenizer import TextStream


class MessageParser:
    """Takes the place of a `TextStream`, and returns only the text. The rest is in `message`."""

    def __init__(self, turn: AssistantTurn, context: Sequence[int], stops: Sequence[str]) -> None:
        self.message = GrowingMessage(turn.tools, one_call=not turn.several_calls)
        self._scanner = scanner = Scanner(turn.token_markers)
        stand_ins = {token: scanner.stand_ins[one] for one, token in turn.token_markers.items()}
        self._stops = {one: stop for stop in stops for one in (stop, scanner.marked(stop))}
        self._stream = TextStream(turn.tokenizer, context, [*self._stops], True, stand_ins)
        self._reading = turn.format.read(scanner, self.message, turn.section)
        self._texts = self._thoughts = self._deltas = 0
        self._read("")

    @property
    def stopped(self) -> bool:
        return self._stream.stopped or self.message.complete

    @property
    def stop_string(self) -> str | None:
        return self._stops.get(self._stream.stop_string or "")

    def push(self, token: int) -> str:
        return self._read(self._stream.push(token))

    def finish(self, cut_off: bool = False) -> str:
        text, scanner = self._read(self._stream.finish()), self._scanner
        scanner.ended, scanner.cut_off = True, cut_off or self._stream.stopped
        scanner.at_limit = cut_off and not self._stream.stopped
        return text + self._read("")

    def take(self) -> tuple[str, list[ToolCallDelta]]:
        """The reasoning and the pieces of calls that are new."""
        message = self.message
        thoughts, deltas = message.thoughts[self._thoughts :], message.deltas[self._deltas :]
        self._thoughts, self._deltas = len(message.thoughts), len(message.deltas)
        return "".join(thoughts), merged(deltas)

    def _read(self, text: str) -> str:
        self._scanner.unread += text
        next(self._reading, None)
        if self._scanner.ended:
            self.message.finish()
        first, self._texts = self._texts, len(self.message.texts)
        return "".join(self.message.texts[first:])


def merged(deltas: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    """One for each call."""
    calls = (list(pieces) for _, pieces in groupby(deltas, lambda delta: delta.index))
    return [replace(call[-1], arguments="".join(one.arguments for one in call)) for call in calls]
