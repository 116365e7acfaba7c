"""The checks of a request's options. Each returns the value in its one internal form."""

import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from headlong.core import checks
from headlong.core.custom import Drafter, Guide
from headlong.core.errors import HeadlongError

MAX_LOGPROBS = 100
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_LENGTH = 1024
MAX_CONSTRAINT_LENGTH = 2**16
MAX_GUIDES = 16
MAX_PHRASES, MAX_PHRASE_LENGTH, MAX_TERMS = 64, 256, 10_000
MAX_TEMPLATE_KWARGS_LENGTH = 2**16
# transformers' apply_chat_template reads these itself, so they are no variables of a template.
_NOT_TEMPLATE_VARIABLES = (
    *("messages", "conversation", "tools", "chat_template", "continue_final_message"),
    *("sanitize_control_tokens", "tokenize", "tokenizer_kwargs", "padding", "truncation"),
    *("max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
)
# Scores a prompt and its answer. Higher is better.
RewardFunction: TypeAlias = Callable[[str, str], object]


def draft_text(name: str, value: object) -> str:
    """A path is made absolute, so that it cannot be taken for a method or for a hub name."""
    if isinstance(value, Drafter):
        return type(value).__name__
    if isinstance(value, Mapping):
        return method_spec(name, value)
    if isinstance(value, os.PathLike):
        value = str(Path(os.path.expanduser(os.fsdecode(value))).absolute())  # noqa: PTH111
    if not isinstance(value, str):
        raise checks.refuse(name, "a string, a path, a headlong.Drafter or a loaded model", value)
    return checks.text(name, value)


def stop_strings(name: str, value: object) -> tuple[str, ...]:
    given = [value] if isinstance(value, str) else checks.items(name, value, "a list of strings")
    strings = tuple(checks.text(f"Each {name} string", string) for string in given)
    checks.integer("The number of stop strings", len(strings), high=MAX_STOP_STRINGS)
    for string in strings:
        checks.integer("The length of a stop string", len(string), 1, MAX_STOP_STRING_LENGTH)
    return strings


def logprobs(name: str, value: object) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    return checks.integer(name, value, high=MAX_LOGPROBS)


def prediction_text(name: str, value: object) -> str:
    if isinstance(value, Mapping) and value.get("type") == "content":
        value = value.get("content")
    return checks.content(name, value)


def biases(name: str, value: object) -> tuple[tuple[int, float], ...]:
    if not isinstance(value, Mapping):
        raise checks.refuse(name, "a mapping from token ids to numbers", value)
    return tuple(
        (
            checks.integer(f"Each id in {name}", token),
            checks.number(f"Each value in {name}", bias, low=-1e30),
        )
        for token, bias in value.items()
    )


def token_sequences(name: str, value: object) -> tuple[tuple[int, ...], ...]:
    given = checks.items(name, value, "a list of lists of token ids")
    return tuple(ids for sequence in given if (ids := checks.token_ids(name, sequence)))


def constraint_text(name: str, value: object) -> str:
    text = checks.text(name, value)
    checks.integer(f"The length of {name}", len(text), high=MAX_CONSTRAINT_LENGTH)
    return text


def schema_text(name: str, value: object) -> str:
    if callable(describe := getattr(value, "model_json_schema", None)):
        value = describe()
    try:
        schema = json.loads(constraint_text(name, value)) if isinstance(value, str) else value
        if isinstance(schema, dict):
            return constraint_text(name, json.dumps(schema, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        pass
    raise checks.refuse(name, "a JSON schema: a dict, its JSON, or a Pydantic model", value)


def template_kwargs(name: str, value: object) -> str:
    """Kept as JSON, so that a template is handed plain data and never an object with methods."""
    wanted = 'a dict of JSON values, or its JSON, such as {"enable_thinking": false}'
    try:
        given = json.loads(value) if isinstance(value, str) else value
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise checks.refuse(name, wanted, value)
        text = json.dumps(dict(given), ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise checks.refuse(name, wanted, value) from None
    checks.integer(f"The length of {name}", len(text), high=MAX_TEMPLATE_KWARGS_LENGTH)
    for key in _NOT_TEMPLATE_VARIABLES:
        if key in given:
            raise HeadlongError(f"{name} cannot set {key}. Leave it out.")
    return checks.text(name, text)


def method_spec(name: str, value: object) -> str:
    """A mapping, as in {"name": "patience", "factor": 2}, spares the caller the quoting."""
    if not isinstance(value, Mapping):
        return checks.text(name, value)
    settings = {checks.text(f"Each key in {name}", key): one for key, one in value.items()}
    method = checks.text(f"The name in {name}", settings.pop("name", None))
    for key, one in settings.items():
        if isinstance(one, bool) or not isinstance(one, str | int | float | os.PathLike):
            raise checks.refuse(f"{key} in {name}", "a string or a number", one)
    written = ",".join(f"{key}={json.dumps(str(one))}" for key, one in settings.items())
    return f"{method}:{written}" if written else method


def _several(name: str, value: object) -> list[Any]:
    given = list(value) if isinstance(value, list | tuple) else [value]
    checks.integer(f"The length of {name}", len(given), high=MAX_GUIDES)
    return given


def guide_list(name: str, value: object) -> tuple[str | Guide, ...]:
    for guide in (given := _several(name, value)):
        if not isinstance(guide, str | Mapping | Guide):
            raise checks.refuse("Each guide", "a name, or an object of a headlong.Guide", guide)
    return tuple(one if isinstance(one, Guide) else method_spec(name, one) for one in given)


def rule_list(name: str, value: object) -> tuple[str, ...]:
    specs = (method_spec(name, one) for one in _several(name, value))
    return tuple(rule for spec in specs for rule in ([spec] if '"' in spec else spec.split(" + ")))


def reward_list(name: str, value: object) -> tuple[str | RewardFunction, ...]:
    for reward in (given := _several(name, value)):
        if not (callable(reward) or isinstance(reward, str | os.PathLike)):
            raise checks.refuse(name, "a function, or the name of a classifier", reward)
    return tuple(one if callable(one) else draft_text(name, one) for one in given)


def early_stopping(name: str, value: object) -> bool | str:
    if isinstance(value, str):
        value = {"true": True, "false": False}.get(value.lower(), value)
    if not isinstance(value, bool) and value != "never":
        raise checks.refuse(name, "true, false or 'never'", value)
    return value if isinstance(value, bool) else "never"


def _phrase(name: str, value: object) -> str:
    text = " ".join(checks.text(name, value).split())
    checks.integer(f"The length of {name.lower()}", len(text), 1, MAX_PHRASE_LENGTH)
    return text


def phrase_list(name: str, value: object) -> tuple[str, ...]:
    given = [value] if isinstance(value, str) else checks.items(name, value, "a list of strings")
    checks.integer(f"The number of {name}", len(given), high=MAX_PHRASES)
    return tuple(_phrase(f"Each of {name}", phrase) for phrase in given)


def glossary(name: str, value: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, Mapping):
        raise checks.refuse(name, "a mapping from terms to their translations", value)
    checks.integer(f"The number of terms in {name}", len(value), high=MAX_TERMS)
    term = f"Each term in {name}"
    return tuple((_phrase(term, one), _phrase(term, other)) for one, other in value.items())


positive = partial(checks.integer, low=1)
seed = partial(checks.integer, low=-(2**63), high=2**64 - 1)
fraction = partial(checks.number, high=1.0)
factor = partial(checks.number, low=1e-6, high=1e6)
penalty = partial(checks.number, low=-1e6, high=1e6)
exponent = partial(checks.number, low=-16, high=16)
