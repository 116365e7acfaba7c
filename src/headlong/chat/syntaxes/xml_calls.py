"""Calls with a tag for each argument, whose string is written as it is."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from headlong.chat.lark import LarkWriter, either, quoted
from headlong.chat.message import GrowingMessage, parse_json
from headlong.chat.scanner import MalformedCallError, Reading, Scanner
from headlong.chat.schemas import Schema, SchemaReader, type_of
from headlong.chat.syntaxes.base import CallSyntax
from headlong.chat.syntaxes.json_calls import as_json
from headlong.core.errors import HeadlongError
from headlong.core.tools import Tool

_END = "\n</parameter>\n"
# Models may leave out its line ends. Then only the next tag tells it from a value's own text.
_VALUE_ENDS = (
    _END,
    *(
        f"{before}</parameter>{after}{tag}"
        for before, after in (("\n", ""), ("", "\n"), ("", ""))
        for tag in ("<parameter=", "</function>")
    ),
)
# The templates print these through Python.
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_VALUES: dict[str, list[object]] = {"boolean": [True, False], "null": [None]}


@dataclass(frozen=True, kw_only=True)
class XmlSyntax(CallSyntax):
    def read(self, scanner: Scanner, message: GrowingMessage) -> Reading[None]:
        yield from scanner.expect("<function=")
        tool = message.begin_call((yield from scanner.before(">")))
        yield from scanner.take(">")
        message.arguments("{")
        comma = ""
        while (yield from scanner.expect("<parameter=", "</function>")) == "<parameter=":
            name = yield from scanner.before(">")
            yield from scanner.take(">\n", ">")
            message.arguments(f"{comma}{as_json(name)}: ")
            if (types := _types(tool, name)) == {"string"}:
                message.arguments('"')
                yield from scanner.until(
                    lambda text: message.arguments(as_json(text)[1:-1]), *_VALUE_ENDS
                )
                message.arguments('"')
            else:
                message.arguments(as_json(_typed((yield from scanner.before(*_VALUE_ENDS)), types)))
            yield from scanner.expect("</parameter>")
            comma = ", "
        message.arguments("}")
        yield from self._close(scanner)
        message.end_call()

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        tags = "".join(
            f"<parameter={key}>\n{_written(value)}\n</parameter>\n"
            for key, value in arguments.items()
        )
        return f"{self.opening}\n<function={name}>\n{tags}</function>\n{self.closing}"

    def call_rule(self, lark: LarkWriter, tool: Tool) -> str:
        reader, bodies = SchemaReader(tool), []
        for whole in reader.alternatives(tool.schema):
            reader.check(whole)
            tags = []
            for name, schema, required in reader.members(whole):
                values = [_value_rule(lark, reader, one) for one in reader.alternatives(schema)]
                start = quoted(f"<parameter={name}>\n")
                tags += [f"({start} {either(*values)}){'?' * (not required)}"] * bool(values)
            if not tags and whole.get("additionalProperties") is not False:
                tags = [f"(/<parameter=[\\w.-]+>\\n/ {lark.text_then(_END)})*"]
            bodies.append(" ".join([*tags, quoted("</function>\n")]))
        return quoted(f"\n<function={tool.name}>\n") + " " + either(*bodies)


def _value_rule(lark: LarkWriter, reader: SchemaReader, schema: Schema) -> str:
    if schema["type"] in ("boolean", "null"):
        values = [schema["const"]] if "const" in schema else _VALUES[schema["type"]]
        return either(*(quoted(spell(one) + _END) for one in values for spell in (str, as_json)))
    if "const" in schema:
        return quoted(_written(schema["const"]) + _END)
    if schema["type"] == "string":
        reader.check(schema)
        return lark.text_then(_END, reader.string(schema))
    if (reference := '"$ref": "#') in as_json(schema):
        # References start at the tool's whole schema, so that is taken along.
        whole = as_json(schema | {"$defs": {"root": reader.tool.schema}})
        schema = json.loads(whole.replace(reference, f"{reference}/$defs/root"))
    return f"{lark.json(schema, reader.tool.strict)} {quoted(_END)}"


def _written(value: object) -> str:
    return value if isinstance(value, str) else as_json(value)


def _types(tool: Tool, name: str) -> set[str]:
    """Only the schema tells the number 7 from the string."""
    reader = SchemaReader(tool)
    with suppress(HeadlongError):
        members = (
            one for whole in reader.alternatives(tool.schema) for one in reader.members(whole)
        )
        return {
            one["type"]
            for key, schema, _ in members
            if key == name
            for one in reader.alternatives(schema)
        }
    return set()


def _typed(text: str, types: set[str]) -> object:
    with suppress(MalformedCallError):
        value = parse_json(_CONSTANTS.get(text.strip(), text))
        kinds = {type_of(value), *["number"] * (type(value) is int)} - {"string"}
        if kinds & types or (kinds and "string" not in types):
            return value
    return text
