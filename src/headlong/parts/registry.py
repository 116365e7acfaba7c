"""Every method, by name. A new one is a file of its own and a line here."""

import re
from dataclasses import fields
from typing import Any, TypeVar

from headlong.core import checks
from headlong.core.errors import HeadlongError, brief, unknown_name
from headlong.parts.drafter import Drafter
from headlong.parts.drafters.edit_aware import Auto, Copy
from headlong.parts.drafters.plain import Plain
from headlong.parts.drafters.unique_suffix import InputGuided
from headlong.parts.method import Method
from headlong.parts.verifiers import ExactMatch

METHODS: list[type[Method]] = [Auto, Plain, InputGuided, Copy, ExactMatch]

Part = TypeVar("Part", bound=Method)


def parse(spec: str, kind: type[Part]) -> Part:
    """The method that `name` or `name:option=value,option=value` stands for."""
    name, _, settings = (part.strip() for part in spec.partition(":"))
    methods = {method.name: method for method in METHODS if issubclass(method, kind)}
    if name not in methods:
        raise unknown_name(kind.role, name, methods)
    limits = {option.name: option.metadata for option in fields(methods[name])}
    options: dict[str, int] = {}
    for setting in settings.split(",") if settings else []:
        key, _, value = (part.strip() for part in setting.partition("="))
        if not limits:
            raise HeadlongError(
                f"The {kind.role} {name} has no options: leave out {brief(setting)}."
            )
        if key not in limits:
            raise unknown_name(f"option of {name}:", key, limits)
        if key in options:
            raise HeadlongError(f"The option {key} of {name} is given twice.")
        number = int(value) if re.fullmatch(r"-?[0-9]{1,18}", value) else value
        options[key] = checks.integer(
            f"{name}'s {key}", number, limits[key]["low"], limits[key]["high"]
        )
    return methods[name](**options)


def parse_drafter(spec: str) -> Drafter:
    return parse(spec, Drafter)  # type: ignore[type-abstract]


def describe(method: type[Method]) -> dict[str, Any]:
    return {
        "name": method.name,
        "role": str(method.role),
        "guarantee": str(method.guarantee),
        "paper": method.paper,
        "summary": method.summary,
        "options": {
            option.name: {"default": option.default, "description": option.metadata["description"]}
            for option in fields(method)
        },
    }
