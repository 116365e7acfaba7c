"""From the fields of a request to prompts and options. Only what is listed here gets through."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from headlong.core import checks
from headlong.core.errors import HeadlongError, brief
from headlong.core.options import FIELDS, Options
from headlong.engine.registry import parse_guides, parse_search, parse_unmasking
from headlong.server.errors import ApiError, blaming
from headlong.server.settings import (
    MAX_ANSWERS,
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_TOP_LOGPROBS,
    Settings,
)
from headlong.tokenizer.chat import template_messages

# These mean what the options of the same names do. None of them can name a model or a file.
_OPTIONS = (
    "block_length",
    "document",
    "early_stopping",
    "frequency_penalty",
    "glossary",
    "grammar",
    "length_penalty",
    "min_p",
    "no_repeat_ngram_size",
    "num_beams",
    "prediction",
    "presence_penalty",
    "regex",
    "repetition_penalty",
    "required_words",
    "sketch",
    "source_language",
    "target_language",
    "temperature",
    "top_p",
    "truncate",
)
# Requests share cached text only if they agree in all of these.
_SALTS = ("cache_salt", "prompt_cache_key", "safety_identifier", "user")
# These have no bearing on the answer.
_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_options",
    "prompt_cache_retention",
    "service_tier",
    "store",
}
# What we lack, each with the values at which it does nothing.
_NEUTRAL: dict[str, list[object]] = {
    "add_generation_prompt": [True],
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "ignore_eos": [False],
    "include_stop_str_in_output": [False],
    "modalities": [["text"]],
    "skip_special_tokens": [True],
    "stop_token_ids": [[]],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "use_beam_search": [False],
    "verbosity": ["medium"],
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_COMPLETION_TOKENS = 16


@dataclass(frozen=True)
class CompletionRequest:
    """A request whose fields have been checked."""

    chat: bool
    prompts: list[object]
    options: dict[str, object]
    # The choices for each prompt.
    n: int
    stream: bool
    include_usage: bool
    include_drafts: bool
    # A digest of the fields by which a client keeps its texts apart from those of its key.
    salt: bytes | None


class _Fields:
    """Hands out each field once, so that what is left over can be refused."""

    def __init__(self, body: Mapping[str, Any], prefix: str = "") -> None:
        self._left = {name: value for name, value in body.items() if value is not None}
        self._prefix = prefix

    def take(self, name: str, check: Callable[..., Any], *limits: object) -> Any:
        if name not in self._left:
            return None
        with blaming(self._prefix + name):
            return check(self._prefix + name, self._left.pop(name), *limits)

    def need(self, name: str, check: Callable[..., Any]) -> Any:
        if name not in self._left:
            raise ApiError(400, f"The field {name} is missing.", name, "missing_required_parameter")
        return self.take(name, check)

    def refuse_the_rest(self, ignored: set[str]) -> None:
        for name, value in self._left.items():
            if name not in ignored and value not in _NEUTRAL.get(name, ()):
                param = (self._prefix + name)[:100]
                message = f"The field {brief(param)} is not supported. Leave it out."
                raise ApiError(400, message, param, "unsupported_parameter")


def read_order(
    body: Mapping[str, Any], chat: bool, has_template: bool, settings: Settings
) -> CompletionRequest:
    fields = _Fields(body)
    check_model(fields.take("model", checks.text), settings)
    options = {name: fields.take(name, _option) for name in _OPTIONS}
    options |= {
        "draft": fields.take("draft", _draft),
        "guides": fields.take("guides", _methods),
        "search": fields.take("search", _methods),
        "unmask": fields.take("unmask", _methods),
        "json_schema": fields.take("response_format", _response_format),
        "logit_bias": fields.take("logit_bias", _biases),
        "max_new_tokens": _token_limit(fields, chat, settings),
        "min_new_tokens": _either(fields, "min_tokens", "min_new_tokens", checks.integer),
        "seed": fields.take("seed", _seed),
        "stop": fields.take("stop", _stop),
        "top_k": fields.take("top_k", _top_k),
        "chat_template_kwargs": _template_variables(fields, settings),
    }
    if chat:
        messages = fields.need("messages", _messages)
        text = "\n".join(message["content"] or "" for message in messages)
        prompts = [messages if has_template else text]
        options["logprobs"] = _chat_logprobs(fields)
    else:
        prompts = fields.need("prompt", _prompts)
        options["logprobs"] = fields.take("logprobs", _logprobs)
    n = fields.take("n", checks.integer, 1, min(MAX_CHOICES, MAX_ANSWERS // len(prompts))) or 1
    stream = bool(fields.take("stream", checks.flag))
    extras = _Fields(fields.take("stream_options", _mapping) or {}, "stream_options.")
    usage, drafts = (extras.take(f"include_{what}", checks.flag) for what in ("usage", "drafts"))
    extras.refuse_the_rest({"include_obfuscation"})
    salt = _salt(fields)
    fields.refuse_the_rest(_IGNORED)
    given = {name: value for name, value in options.items() if value is not None}
    merged = {**settings.options, **given, "raw": not chat}
    return CompletionRequest(chat, prompts, merged, n, stream, bool(usage), bool(drafts), salt)


def check_model(name: str | None, settings: Settings) -> None:
    if name not in (None, settings.name):
        message = f"The model {brief(name)} does not exist here. This server has {settings.name!r}."
        raise ApiError(404, message, "model", "model_not_found")


def _token_limit(fields: _Fields, chat: bool, settings: Settings) -> int | None:
    asked = _either(fields, "max_tokens", "max_completion_tokens", _length, settings.token_limit)
    if asked or chat or "max_new_tokens" in settings.options:
        return asked
    return min(_COMPLETION_TOKENS, settings.token_limit)


def _either(
    fields: _Fields, name: str, synonym: str, check: Callable[..., int], *limits: object
) -> int | None:
    given: set[int] = {fields.take(one, check, *limits) for one in (name, synonym)} - {None}
    if len(given) > 1:
        raise ApiError(400, f"Give {name} or {synonym}, not both.", name)
    return next(iter(given), None)


def _is_unset(value: object) -> bool:
    """The clients of vLLM and llama.cpp send -1 for a number that is not to apply."""
    return isinstance(value, int) and value == -1


def _length(name: str, value: object, limit: int) -> int:
    if _is_unset(value) or (isinstance(value, int) and value > limit):
        return limit
    return checks.integer(name, value, low=1)


def _seed(name: str, value: object) -> object:
    return secrets.randbits(64) if _is_unset(value) else _option(name, value)


def _top_k(name: str, value: object) -> object:
    return 0 if _is_unset(value) else _option(name, value)


def _stop(name: str, value: object) -> object:
    given = [value] if isinstance(value, str) else checks.items(name, value, "a list of strings")
    return _option(name, [string for string in given if string != ""])


def _logprobs(name: str, value: object) -> object:
    if isinstance(value, bool):
        return _option(name, value)
    return checks.integer(name, value, 0, MAX_TOP_LOGPROBS)


def _template_variables(fields: _Fields, settings: Settings) -> dict[str, object] | None:
    """A request's go on top of the server's own."""
    variables = fields.take("chat_template_kwargs", _thinking) or {}
    if fields.take("reasoning_effort", _no_effort):
        variables["enable_thinking"] = False
    if not variables:
        return None
    own = _option("chat_template_kwargs", settings.options.get("chat_template_kwargs") or {})
    return {**json.loads(str(own)), **variables}


def _thinking(name: str, value: object) -> dict[str, object]:
    """A template is a program, and one with a client's variables could run for any time."""
    variables = _Fields(_mapping(name, value), f"{name}.")
    thinks = variables.take("enable_thinking", checks.flag)
    variables.refuse_the_rest(set())
    return {} if thinks is None else {"enable_thinking": thinks}


def _no_effort(name: str, value: object) -> bool:
    if value != "none":
        raise checks.refuse(name, "'none' or left out", value)
    return True


def _salt(fields: _Fields) -> bytes | None:
    given = [fields.take(name, lambda _, value: None if value == "" else value) for name in _SALTS]
    if all(value is None for value in given):
        return None
    return hashlib.sha256(json.dumps(given).encode()).digest()


def _chat_logprobs(fields: _Fields) -> int | None:
    top = fields.take("top_logprobs", checks.integer, 0, MAX_TOP_LOGPROBS)
    if fields.take("logprobs", checks.flag):
        return top or 0
    if top:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    return None


def _mapping(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise checks.refuse(name, "an object", value)
    return value


def _option(name: str, value: object) -> object:
    """It will be checked once more, and a glossary's checked form is no mapping."""
    checked = FIELDS[name].metadata["check"](name, value)
    return value if name == "glossary" else checked


def _methods(name: str, value: object) -> object:
    options = Options().updated({name: value})
    for method in (parse_search(options), *parse_guides(options), *parse_unmasking(options)):
        if method and method.named_models:
            raise HeadlongError(f"Only the server's owner may name a model for {method.name}.")
    return value


def _draft(name: str, value: object) -> str | None:
    """Any other draft could name a model or a file, so only the server's owner may choose one."""
    if value not in ("auto", "none"):
        raise checks.refuse(name, "'auto' or 'none'", value)
    return "none" if value == "none" else None


def _biases(name: str, value: object) -> dict[int, float]:
    biases = {}
    for token, bias in _mapping(name, value).items():
        if not re.fullmatch("[0-9]{1,9}", token):
            raise checks.refuse(f"Each key of {name}", "a token's id", token)
        biases[int(token)] = checks.number(f"Each value of {name}", bias, -100, 100)
    return biases


def _response_format(name: str, value: object) -> str | None:
    match _mapping(name, value):
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            schema = {"type": "object"}
        case {"type": "json_schema", "json_schema": dict(described)}:
            schema = _mapping("The schema", described.get("schema"))
        case _:
            raise checks.refuse(name, "of type text, json_object or json_schema", value)
    text: str = FIELDS["json_schema"].metadata["check"](name, schema)
    return text


def _messages(name: str, value: object) -> list[dict[str, str | None]]:
    given = checks.items(name, value, "a list of messages")
    checks.integer("The number of messages", len(given), 1, MAX_MESSAGES)
    for number, message in enumerate(given):
        for field in ("tool_calls", "function_call", "audio"):
            if isinstance(message, dict) and message.get(field):
                raise HeadlongError(f"{name}[{number}].{field} is not supported. Leave it out.")
    messages = []
    for message in template_messages(given):
        if message["role"] not in _ROLES:
            raise checks.refuse("A role", f"one of {', '.join(_ROLES)}", message["role"])
        named = {"name": checks.text("A name", message["name"])} if message.get("name") else {}
        role, content = _ROLES[message["role"]], message.get("content")
        messages.append({"role": role, "content": content, **named})
    return messages


def _prompts(name: str, value: object) -> list[object]:
    wanted = "a string, a list of token ids, or a list of either"
    several: list[object] = [value] if isinstance(value, str) else checks.items(name, value, wanted)
    if several and isinstance(several[0], Integral):
        several = [several]
    checks.integer("The number of prompts", len(several), 1, MAX_ANSWERS)
    return [checks.text(name, one) if isinstance(one, str) else _ids(name, one) for one in several]


def _ids(name: str, value: object) -> list[object]:
    """They are counted before each is checked."""
    ids = checks.items(f"Each {name}", value, "a string or a list of token ids")
    checks.token_ids(name, ids[:1])
    return ids
