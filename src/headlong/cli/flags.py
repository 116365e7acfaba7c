"""The flags that commands share: those of `load`, and one for each option of a request."""

import inspect
import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from headlong.core.custom import Guide
from headlong.core.errors import HeadlongError, brief
from headlong.core.options import FIELDS, Options, RewardFunction

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")]
Encoding = Annotated[str | None, typer.Option(help="The input's encoding, if not detected right.")]
Trace = Annotated[
    Path | None, typer.Option(help="An HTML file to show how the answers were decoded.")
]

Command = TypeVar("Command", bound=Callable[..., None])

_LOADING: dict[str, tuple[Any, str]] = {
    "precision": (
        str,
        "full (the weights as stored, arithmetic in float32), bfloat16, int8 or int4.",
    ),
    "backend": (str, "auto, native or torch."),
    "device": (str, "auto, cpu, cuda, cuda:N or mps."),
    "threads": (int, "By default, the physical cores that this process may use."),
    "revision": (str, "A branch, tag or commit on the hub."),
    "context_length": (int, "The most tokens that the model may read, in place of its own limit."),
    "reuse_prefixes": (bool, "Keep recent prompts in the cache. On by default."),
    "remember": (bool, "Let earlier requests' text speed up later ones. On by default."),
    "corpus": (str, "A text or JSON Lines file of texts that answers may resemble."),
    "trust_remote_code": (bool, "Let the checkpoint run Python code of its own."),
}
# For the commands that take no search.
SEARCH_ONLY = ["search", "num_beams", "length_penalty", "early_stopping", "renormalize_logits"]
SEARCH_ONLY += ["num_return_sequences", "required_words", "glossary", "document"]
_ON_BY_DEFAULT = {"reuse_prefixes", "remember"}
_JSON_EXAMPLES = {"logit_bias": '{"198": -5}', "bad_words_ids": "[[12, 7], [99]]"}
_FLAG_TYPES: dict[Any, Any] = {
    int | None: int,
    str | None: str,
    tuple[str, ...]: list[str],
    tuple[int, ...]: list[int],
    tuple[str | Guide, ...]: list[str],
    tuple[str | RewardFunction, ...]: list[str],
    bool | str: str,
}


def with_flags_but(unused: Collection[str]) -> Callable[[Command], Command]:
    return lambda command: with_shared_flags(command, unused)


def with_shared_flags(command: Command, unused: Collection[str] = ()) -> Command:
    """Declares the flags that the command takes through its `**flags`."""
    signature = inspect.signature(command)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    described = {name: _describe(name) for name in FIELDS} | _LOADING
    taken = {*signature.parameters, *unused}
    shared = [_flag(name, *about) for name, about in described.items() if name not in taken]
    command.__signature__ = signature.replace(parameters=own + shared)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in own + shared}
    return command


def split_flags(flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords for `load` and for a request. Bad options fail here, before any download."""
    from headlong.engine.registry import (
        parse_drafter,
        parse_guides,
        parse_search,
        parse_unmasking,
        parse_verifier,
    )
    from headlong.files.glossary import read_glossary

    given = {name: value for name, value in flags.items() if value not in (None, [])}
    loading = {name: given.pop(name) for name in _LOADING if name in given}
    for name in _JSON_EXAMPLES.keys() & given.keys():
        given[name] = _from_json(name, given[name])
    if "glossary" in given:
        given["glossary"] = read_glossary(given["glossary"])
    options = Options().updated(given)
    parse_drafter(options.draft)
    parse_verifier(options.verifier)
    parse_search(options)
    parse_guides(options)
    parse_unmasking(options)
    return loading, given


def _describe(name: str) -> tuple[Any, str]:
    option = FIELDS[name]
    description = option.metadata["description"]
    if name == "glossary":
        return str, f"{description} A table of two columns, or a JSON file."
    if name in _JSON_EXAMPLES:
        return str, f"{description} As JSON: {_JSON_EXAMPLES[name]}"
    kind = _FLAG_TYPES.get(option.type, option.type)
    return kind, description + (" May be repeated." if option.default == () else "")


def _flag(name: str, kind: Any, description: str) -> inspect.Parameter:
    # A switch that is off by default needs no --no- form.
    names = [f"--{name.replace('_', '-')}"] if kind is bool and name not in _ON_BY_DEFAULT else []
    annotation = Annotated[kind | None, typer.Option(*names, help=description, show_default=False)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _from_json(name: str, text: str) -> object:
    try:
        value = json.loads(text)
        return {int(k): v for k, v in value.items()} if isinstance(value, dict) else value
    except (ValueError, RecursionError):
        raise HeadlongError(
            f"{name} must be JSON such as {_JSON_EXAMPLES[name]}, not {brief(text)}."
        ) from None
