"""The tools that a request offers, and the checks of those options."""

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headlong.core import checks
from headlong.core.errors import HeadlongError, brief, first_line, unknown_name

MAX_TOOLS = 256
MAX_TOOLS_LENGTH = 2**19
_MODES = ("auto", "none", "required")
# No format's syntax can be broken by these.
_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_CHOICE = re.compile(f"(auto|required|one)( {_NAME.pattern})+")


@dataclass(frozen=True)
class Tool:
    # In OpenAI's form, as a chat template gets it.
    definition: dict[str, Any]
    name: str
    # Of the arguments, for a grammar.
    schema: dict[str, Any]
    strict: bool

    def blanks(self) -> dict[str, object]:
        known = self.schema.get("properties", {})
        strings = {key for key, one in known.items() if "string" in str(one)}
        return {key: "" if key in strings else 0 for key in known}


def offered_tools(tools: str | None, choice: str) -> dict[str, Tool]:
    """From the checked options."""
    offered = {}
    for definition in json.loads(tools or "[]"):
        function = definition["function"]
        schema = function["parameters"] | {"type": "object"}
        # Otherwise a grammar would let a small model make up arguments without end.
        schema = {"additionalProperties": False} | schema if "properties" in schema else schema
        name, strict = function["name"], function.get("strict", False)
        if not strict:
            schema = json.loads(json.dumps(schema), object_hook=_without_look_around)
        offered[name] = Tool(definition, name, schema, strict)
    if choice not in ("auto", "none") and not offered:
        raise HeadlongError(f"tool_choice is {brief(choice.split()[-1])}, and there are no tools.")
    for name in set(choice.split()[1:]) - offered.keys():
        raise unknown_name("tool_choice", name, [*_MODES, *offered])
    return {} if choice == "none" else offered


def _without_look_around(schema: dict[str, Any]) -> dict[str, Any]:
    """No grammar has that, and zod and Pydantic write it for e-mail addresses and decimals."""
    if isinstance(pattern := schema.get("pattern"), str) and re.search(r"\(\?<?[=!]", pattern):
        del schema["pattern"]
    return schema


def tool_list(name: str, value: object) -> str | None:
    """Kept as JSON, so that a template is handed plain data."""
    wanted = "a list of functions or of their JSON schemas"
    try:
        given = checks.items(name, json.loads(value) if isinstance(value, str) else value, wanted)
        checks.integer(f"The number of {name}", len(given), high=MAX_TOOLS)
        definitions = [{"type": "function", "function": _function(tool)} for tool in given]
        text = json.dumps(definitions, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise checks.refuse(name, wanted, value) from None
    checks.integer(f"The length of {name}", len(text), high=MAX_TOOLS_LENGTH)
    names = [one["function"]["name"] for one in json.loads(text)]
    if twice := [one for one in names if names.count(one) > 1]:
        raise HeadlongError(f"Two tools are named {twice[0]}.")
    return checks.text(name, text) if given else None


def _function(tool: object) -> dict[str, Any]:
    if callable(describe := getattr(tool, "model_json_schema", None)):
        schema = describe()
        about = schema.pop("description", "")
        tool = {"name": schema.pop("title", None), "description": about, "parameters": schema}
    elif inspect.isroutine(tool):
        tool = _described(tool)
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise checks.refuse("Each tool", "a function, or a dict of the type 'function'", tool)
    if not isinstance(given := tool.get("function", tool), Mapping):
        raise checks.refuse("A tool's function", "a dict", given)
    function = {key: one for key, one in given.items() if one is not None and key != "type"}
    if not _NAME.fullmatch(name := checks.text("A tool's name", function.get("name"))):
        raise checks.refuse("A tool's name", "up to 128 letters, digits and signs of _.:-", name)
    # Some templates fail without these two.
    checks.text(f"The description of {name}", function.setdefault("description", ""))
    schema = function.setdefault("parameters", {"type": "object", "properties": {}})
    if isinstance(schema, dict) and schema.get("properties", {}) is None:
        schema = function["parameters"] = schema | {"properties": {}}
    if not (isinstance(schema, dict) and isinstance(schema.get("properties", {}), dict)):
        raise checks.refuse(f"The parameters of {name}", "the JSON schema of an object", schema)
    checks.flag(f"strict in {name}", function.get("strict", False))
    return function


def _described(function: Any) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # Its two exceptions have no other base in common.
        raise HeadlongError(
            f"{first_line(error).rstrip('.!')}. A tool needs type hints, and a docstring that "
            "describes each argument under Args:."
        ) from None


def tool_choice(name: str, value: object) -> str:
    """A mode, and after it the names of any tools to which it is limited. `one` is one call."""
    match value:
        case str() if value in _MODES or _CHOICE.fullmatch(value):
            return value
        case {"type": "allowed_tools", "allowed_tools": {**allowed}}:
            return tool_choice(name, {**allowed, "type": "allowed_tools", "allowed_tools": None})
        case {
            "type": "allowed_tools",
            "mode": "auto" | "required" as mode,
            "tools": [_, *_] as tools,
        }:
            return " ".join([mode, *(_chosen(name, tool) for tool in tools)])
    return f"one {_chosen(name, value)}"


def _chosen(name: str, value: object) -> str:
    match value:
        case (
            str(tool) | {"function": {"name": str(tool)}} | {"type": "function", "name": str(tool)}
        ):
            if _NAME.fullmatch(tool):
                return tool
    raise checks.refuse(name, "auto, none, required, a tool's name, or as in OpenAI's API", value)
