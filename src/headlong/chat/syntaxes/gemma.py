"""Gemma's calls: like JSON, but with bare keys, and with a token around each string."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headlong.chat.lark import LarkWriter, either, quoted
from headlong.chat.message import GrowingMessage
from headlong.chat.scanner import Reading, Scanner
from headlong.chat.schemas import Schema, SchemaReader
from headlong.chat.syntaxes.base import CallSyntax
from headlong.chat.syntaxes.json_calls import as_json
from headlong.core.errors import brief
from headlong.core.tools import Tool

_QUOTE = '<|"|>'


@dataclass(frozen=True, kw_only=True)
class GemmaSyntax(CallSyntax):
    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing, _QUOTE

    def read(self, scanner: Scanner, message: GrowingMessage) -> Reading[None]:
        yield from scanner.expect("call:")
        message.begin_call((yield from scanner.before("{")))
        emit, brackets = message.arguments, list[str]()
        while True:
            sign = yield from scanner.expect(_QUOTE, "None", *"{}[],")
            if sign == _QUOTE:
                emit('"')
                yield from scanner.until(lambda text: emit(as_json(text)[1:-1]), _QUOTE)
                yield from scanner.expect(_QUOTE)
            emit({_QUOTE: '"', "None": "null", ",": ", "}.get(sign, sign))
            if sign in "{[":
                brackets.append(sign)
            elif sign in "}]" and brackets.pop() and not brackets:
                break
            yield from scanner.spaces()
            if sign in "{," and brackets[-1] == "{" and not (yield from scanner.at(_QUOTE, "}")):
                emit(as_json((yield from scanner.before(":")).strip()))
            yield from scanner.until(emit, _QUOTE, "None", *"{}[],")
        yield from self._close(scanner)
        message.end_call()

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{self.opening}call:{name}{_written(arguments)}{self.closing}"

    def call_rule(self, lark: LarkWriter, tool: Tool) -> str:
        arguments = _GemmaRules(lark, SchemaReader(tool)).value(tool.schema)
        return f"{quoted(f'call:{tool.name}')} {arguments}"


def _written(value: object) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, Mapping):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{key}:{_written(value[key])}" for key in keys) + "}"
    return f"[{','.join(map(_written, value))}]" if isinstance(value, list) else as_json(value)


class _GemmaRules:
    def __init__(self, lark: LarkWriter, reader: SchemaReader) -> None:
        self._lark, self._reader = lark, reader
        self._names: dict[str, str] = {}

    def value(self, schema: object) -> str:
        if (key := as_json(schema)) not in self._names:
            name = self._names[key] = self._lark.new_name()
            self._lark.rule(either(*map(self._one, self._reader.alternatives(schema))), name)
        return self._names[key]

    def _one(self, schema: Schema) -> str:
        lark, reader = self._lark, self._reader
        reader.check(schema)
        if "const" in schema:
            return lark.literal(_written(schema["const"]))
        match schema["type"]:
            case "string":
                return f"{lark.literal(_QUOTE)} {lark.text_then(_QUOTE, reader.string(schema))}"
            case "object":
                return f'"{{" {self._members(schema)} "}}"'
            case "array":
                low, high = reader.bounds(schema, "Items")
                item = self.value(schema.get("items", True))
                count = f"{max(0, low - 1)},{'' if high is None else high - 1}"
                items = item if high == 1 else f'{item} ("," {item}){{{count}}}'
                return '"[" "]"' if high == 0 else f'"[" ({items}){"?" * (not low)} "]"'
        return lark.json(schema, reader.tool.strict)

    def _members(self, schema: Schema) -> str:
        """In the order of their names, as the template writes them."""
        members = sorted(self._reader.members(schema), key=lambda member: member[0].lower())
        other = schema.get("additionalProperties", True)
        if not members and other is not False:
            pair = self._lark.rule(f"/[\\w.-]+:/ {self.value(other)}")
            return f'({pair} ("," {pair})*)?'
        # What may come from a member on: before any was written, and after one.
        first = later = ""
        for name, member, required in reversed(members):
            if ":" in name:
                raise self._reader.refusal(f"a colon in the name {brief(name)}")
            if member is not False:
                pair = f"{quoted(f'{name}:')} {self.value(member)}"
                first = self._lark.rule(f"{pair} {later}" + f" | {first}" * (not required))
                later = self._lark.rule(f'("," {pair}){"?" * (not required)} {later}')
        return first
