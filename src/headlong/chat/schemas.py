"""Reads a tool's JSON schema, for the syntaxes whose arguments are not written as JSON."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias
from urllib.parse import unquote

from headlong.core.errors import HeadlongError, brief
from headlong.core.tools import Tool

Schema: TypeAlias = dict[str, Any]

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_LACKING = {
    *("allOf", "not", "if", "contains", "prefixItems", "uniqueItems", "patternProperties"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
}
_MAX_ALTERNATIVES = 2**14
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = "([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]([.][0-9]+)?(Z|[+-][01][0-9]:[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def type_of(value: object) -> str:
    return _TYPES[type(value)]


@dataclass(frozen=True)
class SchemaReader:
    tool: Tool

    def alternatives(self, schema: object) -> list[Schema]:
        """Without references and unions: each has one `type`, and perhaps a `const`."""
        found, ahead = list[Schema](), [schema]
        for _ in range(_MAX_ALTERNATIVES):
            if not ahead:
                return found
            if (one := ahead.pop()) is not False:
                one = one if isinstance(one, dict) else {}
                parts = [*self._parts(one)]
                found += [] if parts else [one]
                ahead += reversed(parts)
        raise self.refusal(f"more than {_MAX_ALTERNATIVES} alternatives")

    def _parts(self, schema: Schema) -> Iterator[object]:
        def beside(key: str, part: object) -> object:
            rest = {name: value for name, value in schema.items() if name != key}
            return rest | part if isinstance(part, dict) else part and rest

        lists = [key for key in ("anyOf", "oneOf", "enum", "type") if _listed(schema, key)]
        if "$ref" in schema:
            yield beside("$ref", self._resolve(schema["$ref"]))
        elif len(_listed(schema, "allOf")) == 1:
            yield beside("allOf", schema["allOf"][0])
        elif lists:
            key = lists[0]
            name = {"enum": "const", "type": "type"}.get(key)
            yield from (beside(key, {name: one} if name else one) for one in schema[key])
        elif "const" in schema:
            if schema.get("type") != (kind := type_of(schema["const"])):
                yield schema | {"type": kind}
        elif schema.get("type") not in _TYPES.values():
            kinds = ["object"] if "properties" in schema else _TYPES.values()
            yield from (schema | {"type": kind} for kind in kinds if kind != "integer")

    def _resolve(self, reference: object) -> object:
        found: object = self.tool.schema
        first, *path = str(reference).split("/")
        for step in path:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            if isinstance(found, list):
                found = {str(at): one for at, one in enumerate(found)}
            found = found.get(key) if isinstance(found, dict) else None
        if first != "#" or found is None:
            raise self.refusal(f"the reference {brief(reference)}")
        return found

    def members(self, schema: Schema) -> list[tuple[str, object, bool]]:
        """An object's properties, each with its schema and whether it is required."""
        required = [name for name in _listed(schema, "required") if isinstance(name, str)]
        known = given if isinstance(given := schema.get("properties"), dict) else {}
        other = schema.get("additionalProperties", True)
        names = dict.fromkeys([*known, *required])
        return [(name, known.get(name, other), name in required) for name in names]

    def check(self, schema: Schema) -> None:
        if self.tool.strict and (lacking := sorted(filter(schema.get, _LACKING))):
            raise self.refusal(lacking[0])

    def bounds(self, schema: Schema, kind: str) -> tuple[int, int | None]:
        low, high = schema.get(f"min{kind}", 0), schema.get(f"max{kind}")
        if type(low) is not int or low < 0 or not (high is None or type(high) is int):
            raise self.refusal(f"such a min{kind} or max{kind}")
        return low, high

    def string(self, schema: Schema) -> str:
        """A terminal for a string that is written without escapes."""
        low, high = self.bounds(schema, "Length")
        terminal = f"/(?s:.{{{low},{'' if high is None else high}}})/"
        if known := _FORMATS.get(str(schema.get("format"))):
            terminal += f" & /{known}/"
        if not isinstance(pattern := schema.get("pattern"), str):
            return terminal
        anchored = re.fullmatch(r"(\^?)((?:\\.|[^\\])*?)(\$?)", pattern, re.DOTALL)
        if anchored is None:
            raise self.refusal(f"the pattern {brief(pattern)}")
        start, body, end = anchored.groups()
        body = re.sub(r"\\.|/", lambda found: found[0].rjust(2, "\\"), body).replace("\n", r"\n")
        return f"{terminal} & /{'(?s:.*)' * (not start)}(?:{body}){'(?s:.*)' * (not end)}/"

    def refusal(self, feature: str) -> HeadlongError:
        return HeadlongError(
            f"The schema of the tool {self.tool.name} has {feature}, which cannot be enforced in "
            "this model's format of calls."
        )


def _listed(schema: Schema, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []
