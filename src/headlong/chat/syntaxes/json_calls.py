"""Calls whose arguments are JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headlong.chat.lark import LarkWriter, either, quoted
from headlong.chat.message import GrowingMessage, parse_json
from headlong.chat.scanner import Emit, MalformedCallError, Reading, Scanner
from headlong.chat.syntaxes.base import CallSyntax
from headlong.core.tools import Tool

# Models write line ends and tabs into strings as they are, which JSON forbids.
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def copy_value(scanner: Scanner, emit: Emit) -> Reading[None]:
    """It only finds where a value ends. Whether that is valid shows when it is parsed."""
    yield from scanner.spaces()
    if not (yield from scanner.at("{", "[", '"')):
        emit((yield from scanner.before(",", "}")))
        return
    depth = 0
    while True:
        emit(sign := (yield from scanner.character()))
        depth += (sign in "{[") - (sign in "}]")
        while sign == '"':
            stop = yield from scanner.until(lambda text: emit(text.translate(_CONTROLS)), '"', "\\")
            emit((yield from scanner.character()))
            if stop == '"':
                break
            emit((yield from scanner.character()))
        if not depth:
            return
        yield from scanner.until(emit, *'{}[]"')


def _value(scanner: Scanner) -> Reading[Any]:
    pieces: list[str] = []
    yield from copy_value(scanner, pieces.append)
    return parse_json("".join(pieces))


@dataclass(frozen=True, kw_only=True)
class JsonSyntax(CallSyntax):
    """An object with the name and the arguments."""

    escapes = True

    arguments: str = "arguments"
    # Inside the opening and the closing.
    padding: str = ""
    # Whether all calls are in one list.
    listed: bool = False

    def read(self, scanner: Scanner, message: GrowingMessage) -> Reading[None]:
        yield from scanner.spaces()
        if not (yield from scanner.take("[")):
            yield from self._read_object(scanner, message)
            yield from self._close(scanner)
            message.end_call()
            return
        sign = ","
        while sign == ",":
            yield from self._read_object(scanner, message)
            message.end_call()
            scanner.passed.clear()
            sign = yield from scanner.expect(",", "]")
        yield from self._close(scanner)

    def _read_object(self, scanner: Scanner, message: GrowingMessage) -> Reading[None]:
        name, sent = None, False
        arguments: object = None
        sign = yield from scanner.expect("{")
        while sign != "}":
            key = yield from _value(scanner)
            yield from scanner.expect(":")
            yield from scanner.spaces()
            if key == "name" and name is None:
                name = yield from _value(scanner)
            elif key not in ("arguments", "parameters"):
                # Arguments beside the name would be lost.
                if key not in ("id", "type"):
                    raise MalformedCallError
                yield from _value(scanner)
            elif sent:
                raise MalformedCallError
            elif sent := name is not None and bool((yield from scanner.at("{"))):
                message.begin_call(name)
                yield from copy_value(scanner, message.arguments)
            else:
                arguments = yield from _value(scanner)
            sign = yield from scanner.expect(",", "}")
        # Without an opening, only its arguments tell a call from an answer that has a name.
        if not sent and arguments is None and self.bare:
            raise MalformedCallError
        if not sent:
            message.begin_call(name)
            # Some models put them in a string, as OpenAI's API does.
            written = "{}" if arguments is None else as_json(arguments)
            message.arguments(arguments if isinstance(arguments, str) else written)

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        call = as_json({"name": name, self.arguments: arguments})
        body = f"[{call}]" if self.listed else call
        return self.opening + self.padding + body + self.padding + self.closing

    def call_rule(self, lark: LarkWriter, tool: Tool) -> str:
        # Cut as llguidance cuts JSON, so that an answer in JSON may start the same way.
        start = [self.padding + "{", '"name"', ": ", as_json(tool.name), ", "]
        start.append(f'"{self.arguments}": ')
        arguments = lark.json(tool.schema, tool.strict)
        return f"{' '.join(map(quoted, start))} {arguments} {quoted('}' + self.padding)}"

    def rule(self, lark: LarkWriter, tools: Sequence[Tool], several: bool) -> str:
        if not self.listed:
            return super().rule(lark, tools, several)
        call = lark.rule(either(*(self.call_rule(lark, tool) for tool in tools)))
        more = f'(", " {call})*' * several
        return f'" "? "[" {call} {more} "]"'


@dataclass(frozen=True, kw_only=True)
class MistralSyntax(CallSyntax):
    """[TOOL_CALLS]name[ARGS]{...}, as Mistral's tokenizers have it from version 11 on."""

    escapes = True

    writes_id: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, "[ARGS]", "[CALL_ID]"

    def read(self, scanner: Scanner, message: GrowingMessage) -> Reading[None]:
        message.begin_call((yield from scanner.before("[CALL_ID]", "[ARGS]")).strip())
        yield from scanner.before("[ARGS]")
        yield from scanner.take("[ARGS]")
        yield from copy_value(scanner, message.arguments)
        message.end_call()

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{self.opening}{name}[ARGS]{as_json(arguments)}"

    def call_rule(self, lark: LarkWriter, tool: Tool) -> str:
        own_id = f"({lark.literal('[CALL_ID]')} /[0-9A-Za-z]{{9}}/)?" * self.writes_id
        arguments = lark.json(tool.schema, tool.strict)
        return f"{quoted(tool.name)} {own_id} {lark.literal('[ARGS]')} {arguments}"
