"""Every method, by name. A new one is a file of its own and a line in a METHODS."""

from dataclasses import fields
from typing import Any, TypeVar

from headlong.core.errors import unknown_name
from headlong.core.options import Options
from headlong.parts import guides, searches, unmasking, verifiers
from headlong.parts.draft_models.assistants import names_checkpoint
from headlong.parts.drafter import Drafter
from headlong.parts.drafters import iterating, modelling, recalling
from headlong.parts.drafters.amateur import Amateur
from headlong.parts.drafters.auto import Auto
from headlong.parts.drafters.bandit import Bandit
from headlong.parts.drafters.diffusing import Diffusing
from headlong.parts.drafters.edit_aware import Copy
from headlong.parts.drafters.plain import Plain
from headlong.parts.drafters.trained import Learned
from headlong.parts.drafters.unique_suffix import InputGuided
from headlong.parts.guide import Guide
from headlong.parts.guides.own import Own
from headlong.parts.method import Method, parse_choice
from headlong.parts.search import Search
from headlong.parts.verifier import Verifier

METHODS: list[type[Method]] = [
    Auto,
    Plain,
    InputGuided,
    Copy,
    *recalling.METHODS,
    Bandit,
    *modelling.METHODS,
    *iterating.METHODS,
    Learned,
    Amateur,
    Diffusing,
    *verifiers.METHODS,
    *searches.METHODS,
    *guides.METHODS,
    *unmasking.METHODS,
]

Part = TypeVar("Part", bound=Method)


def parse(spec: str, kind: type[Part]) -> Part:
    methods = {method.name: method for method in METHODS if issubclass(method, kind)}
    return parse_choice(spec, methods, kind.role)


def parse_drafter(spec: str) -> Drafter:
    """A second model by itself, whatever characters its name holds, stands for `auto` with it."""
    name = spec.partition(":")[0].strip()
    if all(method.name != name for method in METHODS):
        if names_checkpoint(spec):
            return Auto(model=spec)
        drafters = (method.name for method in METHODS if issubclass(method, Drafter))
        raise unknown_name("drafter", name, [*drafters, "a model", "a trained drafter's folder"])
    return parse(spec, Drafter)  # type: ignore[type-abstract]


def parse_verifier(spec: str) -> Verifier:
    return parse(spec, Verifier)  # type: ignore[type-abstract]


def parse_search(options: Options) -> Search | None:
    """Some options ask for a search by themselves."""
    implied = "beam" if (options.num_beams or 1) > 1 else None
    spec = options.search or ("dba" if options.required_words or options.glossary else implied)
    return parse(spec, Search) if spec else None  # type: ignore[type-abstract]


def parse_guides(options: Options) -> list[Guide]:
    return [
        parse(guide, Guide) if isinstance(guide, str) else Own(guide)  # type: ignore[type-abstract]
        for guide in options.guides
    ]


def parse_unmasking(options: Options) -> list[Method]:
    methods = {method.name: method for method in unmasking.METHODS}
    return [parse_choice(spec, methods, "rule for unmasking") for spec in options.unmask]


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
