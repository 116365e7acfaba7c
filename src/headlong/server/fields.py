"""From the fields of a request to prompts and options. Only what is listed here gets through."""

import hashlib
import json
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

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
    "min_new_tokens",
    "min_p",
    "no_repeat_ngram_size",
    "num_beams",
    "prediction",
    "presence_penalty",
    "regex",
    "repetition_penalty",
    "required_words",
    "seed",
    "sketch",
    "source_language",
    "stop",
    "target_language",
    "temperature",
    "top_k",
    "top_p",
    "truncate",
)
# These too, but a method can name a model.
_METHODS = ("guides", "search", "unmask")
# Requests share the prefix cache only if they agree in all of these.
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
# Unsupported fields, each with the values that do nothing and so are accepted.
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
# The clients of vLLM and llama.cpp send this for a number that is not to apply.
_UNSET = -1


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


_Length = Annotated[
    int, AfterValidator(lambda n: checks.MAX_COUNT if n == _UNSET else n), Field(ge=1)
]
_TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_TokenKey = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]


class _Schema(BaseModel, strict=True):
    # What an error's `param` starts with.
    prefix: ClassVar[str] = ""
    # The other fields that may be given. They are ignored, or checked elsewhere.
    others: ClassVar[set[str]] = set()

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: object) -> object:
        """Null is as good as left out. extra="forbid" would list every unknown field of a body."""
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        known = cls.others.union(cls.model_fields)
        for name, value in given.items():
            if name not in known and value not in _NEUTRAL.get(name, ()):
                param = (cls.prefix + name)[:100]
                message = f"The field {brief(param)} is not supported. Leave it out."
                raise ApiError(400, message, param, "unsupported_parameter")
        return given


class _StreamOptions(_Schema):
    prefix, others = "stream_options.", {"include_obfuscation"}
    include_usage: bool = False
    include_drafts: bool = False


class _TemplateVariables(_Schema):
    """A template is a program, and one with a client's variables could run for any time."""

    prefix = "chat_template_kwargs."
    enable_thinking: bool | None = None


class _Body(_Schema):
    others = {"model", *_OPTIONS, *_METHODS, *_SALTS, *_IGNORED}
    # Any other draft could name a model or a file, so only the server's owner may choose one.
    draft: Literal["auto", "none"] = "auto"
    response_format: dict[str, Any] | None = None
    logit_bias: dict[_TokenKey, _Bias] | None = Field(None, fail_fast=True)
    max_tokens: _Length | None = None
    max_completion_tokens: _Length | None = None
    min_tokens: object = None
    chat_template_kwargs: _TemplateVariables = _TemplateVariables()
    reasoning_effort: Literal["none"] | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class _ChatBody(_Body):
    messages: list[object] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0


class _TextBody(_Body):
    prompt: object
    logprobs: _TopLogprobs | bool | None = None


def parse_request(
    fields: Mapping[str, Any], chat: bool, has_template: bool, settings: Settings
) -> CompletionRequest:
    check_model(_checked("model", fields.get("model"), checks.text), settings)
    try:
        body = (_ChatBody if chat else _TextBody).model_validate(fields)
    except ValidationError as error:
        raise _refusal(error) from None
    options = {name: _checked(name, fields.get(name), _option) for name in _OPTIONS}
    options |= {name: _checked(name, fields.get(name), _methods) for name in _METHODS}
    min_tokens = _checked("min_tokens", body.min_tokens, checks.integer)
    options |= {
        "draft": None if body.draft == "auto" else body.draft,
        "json_schema": _checked("response_format", body.response_format, _json_schema),
        "max_new_tokens": _token_limit(body, chat, settings),
        "min_new_tokens": _either(min_tokens=min_tokens, min_new_tokens=options["min_new_tokens"]),
        "chat_template_kwargs": _template_variables(body, settings),
    }
    if body.logit_bias is not None:
        options["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
    if isinstance(body, _ChatBody):
        messages = _checked("messages", body.messages, _messages)
        text = "\n".join(message["content"] or "" for message in messages)
        prompts = [messages if has_template else text]
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        options["logprobs"] = body.top_logprobs if body.logprobs else None
    else:
        prompts = _checked("prompt", body.prompt, _prompts)
        options["logprobs"] = _checked("logprobs", body.logprobs, _option)
    with blaming("n"):
        checks.integer("n", body.n, high=MAX_ANSWERS // len(prompts))
    given = {name: value for name, value in options.items() if value is not None}
    merged = {**settings.options, **given, "raw": not chat}
    usage, drafts = body.stream_options.include_usage, body.stream_options.include_drafts
    return CompletionRequest(
        chat, prompts, merged, body.n, body.stream, usage, drafts, _salt(fields)
    )


def check_model(name: str | None, settings: Settings) -> None:
    if name not in (None, settings.name):
        message = f"The model {brief(name)} does not exist here. This server has {settings.name!r}."
        raise ApiError(404, message, "model", "model_not_found")


def _refusal(error: ValidationError) -> ApiError:
    fault = error.errors(include_url=False)[0]
    path = [str(key) for key in fault["loc"]]
    # Below these two, the path names a token's id or a branch of a union.
    param = path[0] if path[0] in ("logit_bias", "logprobs") else ".".join(path)
    if fault["type"] == "missing":
        return ApiError(400, f"The field {param} is missing.", param, "missing_required_parameter")
    # Pydantic's own message for this names our class.
    problem = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
    return ApiError(400, f"{param} cannot take {brief(fault['input'])}. {problem}.", param)


def _checked(name: str, value: object, check: Callable[[str, Any], Any]) -> Any:
    with blaming(name):
        return None if value is None else check(name, value)


def _option(name: str, value: object) -> object:
    if name in ("seed", "top_k") and isinstance(value, int) and value == _UNSET:
        return secrets.randbits(64) if name == "seed" else 0
    if name == "stop" and isinstance(value, str | list):
        value = [one for one in ([value] if isinstance(value, str) else value) if one != ""]
    checked = FIELDS[name].metadata["check"](name, value)
    # It will be checked once more, and a glossary's checked form is no mapping.
    return value if name == "glossary" else checked


def _methods(name: str, value: object) -> object:
    options = Options().updated({name: value})
    for method in (parse_search(options), *parse_guides(options), *parse_unmasking(options)):
        if method and method.named_models:
            raise HeadlongError(f"Only the server's owner may name a model for {method.name}.")
    return value


def _token_limit(body: _Body, chat: bool, settings: Settings) -> int | None:
    asked = body.model_dump(include={"max_tokens", "max_completion_tokens"}, exclude_none=True)
    if not (asked or chat or "max_new_tokens" in settings.options):
        asked = {"max_tokens": _COMPLETION_TOKENS}
    return _either(**{name: min(count, settings.token_limit) for name, count in asked.items()})


def _either(**synonyms: int | None) -> int | None:
    given = set(synonyms.values()) - {None}
    if len(given) > 1:
        raise ApiError(400, f"Give {' or '.join(synonyms)}, not both.", next(iter(synonyms)))
    return next(iter(given), None)


def _template_variables(body: _Body, settings: Settings) -> dict[str, object] | None:
    """A request's go on top of the server's own."""
    thinks = False if body.reasoning_effort else body.chat_template_kwargs.enable_thinking
    if thinks is None:
        return None
    own = _option("chat_template_kwargs", settings.options.get("chat_template_kwargs") or {})
    return {**json.loads(str(own)), "enable_thinking": thinks}


def _salt(fields: Mapping[str, Any]) -> bytes | None:
    given = [None if fields.get(name) == "" else fields.get(name) for name in _SALTS]
    if all(value is None for value in given):
        return None
    return hashlib.sha256(json.dumps(given).encode()).digest()


def _json_schema(name: str, response_format: dict[str, Any]) -> object:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            schema = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            pass
        case _:
            wanted = (
                "of type text, json_object, or json_schema with an object in json_schema.schema"
            )
            raise checks.refuse(name, wanted, response_format)
    return FIELDS["json_schema"].metadata["check"](name, schema)


def _messages(name: str, given: list[object]) -> list[dict[str, str | None]]:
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
    if several and isinstance(several[0], int):
        several = [several]
    checks.integer("The number of prompts", len(several), 1, MAX_ANSWERS)
    return [checks.text(name, one) if isinstance(one, str) else _ids(name, one) for one in several]


def _ids(name: str, value: object) -> list[object]:
    """They are counted before each is checked."""
    ids = checks.items(f"Each {name}", value, "a string or a list of token ids")
    checks.token_ids(name, ids[:1])
    return ids
