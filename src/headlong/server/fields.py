"""From the fields of a request to prompts and options. Only what is listed here gets through."""

import hashlib
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from headlong.core import checks
from headlong.core.errors import HeadlongError, brief
from headlong.core.options import FIELDS, Options
from headlong.engine.registry import parse_guides, parse_search, parse_unmasking
from headlong.server.chats import checked_messages
from headlong.server.errors import ApiError, blaming
from headlong.server.settings import (
    MAX_ANSWERS,
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_TOP_LOGPROBS,
    Settings,
)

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
    "reasoning_budget",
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
_CHAT_OPTIONS = ("continue_final_message", "parallel_tool_calls", "tool_choice", "tools")
# These too, but a method can name a model.
_METHODS = ("guides", "search", "unmask")
# Requests share the prefix cache only if they agree in all of these.
SALTS = ("cache_salt", "prompt_cache_key", "safety_identifier", "user")
# What the routes of the other protocols take too, beside their own fields.
EXTENSIONS = (
    *("chat_template_kwargs", "draft", "frequency_penalty", "min_p", "prediction"),
    *("presence_penalty", "reasoning_budget", "repetition_penalty", "seed", "stop", "top_k"),
    *("truncate", *SALTS),
)
# These have no bearing on the answer.
_IGNORED = {
    "metadata",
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
    "parallel_tool_calls": [True, False],
    "parse_special": [True],
    "skip_special_tokens": [True],
    "stop_token_ids": [[]],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "use_beam_search": [False],
    "verbosity": ["medium"],
}
_EFFORTS = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# Templates know only the three in the middle.
_NEAREST_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
_MAX_VARIABLES, _MAX_VARIABLE_LENGTH = 16, 1024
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
    # Whether the reply starts with the prompt, and whether any token is to follow that.
    echo: bool = False
    generates: bool = True
    warnings: Sequence[str] = ()
    # The fields as they came, for a protocol that repeats some in its reply.
    given: Mapping[str, Any] = field(default_factory=dict)


_Length = Annotated[
    int, AfterValidator(lambda n: checks.MAX_COUNT if n == _UNSET else n), Field(ge=1)
]
_TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_TokenKey = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]


class FieldSchema(BaseModel, strict=True):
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


Fields = TypeVar("Fields", bound=FieldSchema)


class _StreamOptions(FieldSchema):
    prefix, others = "stream_options.", {"include_obfuscation"}
    include_usage: bool = False
    include_drafts: bool = False


class _Body(FieldSchema):
    others = {"model", *_OPTIONS, *_METHODS, *SALTS, *_IGNORED}
    # Any other draft could name a model or a file, so only the server's owner may choose one.
    draft: Literal["auto", "none"] = "auto"
    response_format: dict[str, Any] | None = None
    logit_bias: dict[_TokenKey, _Bias] | None = Field(None, fail_fast=True)
    max_tokens: _Length | None = None
    max_completion_tokens: _Length | None = None
    min_tokens: object = None
    chat_template_kwargs: dict[str, Any] = Field({}, max_length=_MAX_VARIABLES)
    reasoning_effort: _EFFORTS | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class _ChatBody(_Body):
    others = {*_Body.others, *_CHAT_OPTIONS}
    add_generation_prompt: bool = True
    messages: list[object] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0


class _TextBody(_Body):
    prompt: object
    suffix: str = ""
    echo: bool = False
    logprobs: _TopLogprobs | bool | None = None


def parse_request(
    fields: Mapping[str, Any], chat: bool, has_template: bool, settings: Settings
) -> CompletionRequest:
    check_model(_checked("model", fields.get("model"), checks.text), settings)
    lengths = ("max_tokens", "max_completion_tokens")
    unwanted = {name: 1 for name in lengths if fields.get(name) == 0 and fields.get("echo") is True}
    body = validated(_ChatBody if chat else _TextBody, {**fields, **unwanted})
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
        options |= {name: _checked(name, fields.get(name), _option) for name in _CHAT_OPTIONS}
        if not (body.add_generation_prompt or options["continue_final_message"]):
            message = "add_generation_prompt may be false only with continue_final_message."
            raise ApiError(400, message, "add_generation_prompt")
        messages = _checked("messages", body.messages, checked_messages)
        text = "\n".join(message["content"] or "" for message in messages)
        prompts = [messages if has_template else text]
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        options["logprobs"] = body.top_logprobs if body.logprobs else None
    elif isinstance(body, _TextBody):
        if body.echo and body.suffix:
            raise ApiError(400, "Give echo or suffix, not both.", "echo")
        prompts = _checked("prompt", body.prompt, _prompts)
        options["suffix"] = _checked("suffix", body.suffix or None, _option)
        options["logprobs"] = _checked("logprobs", body.logprobs, _option)
    with blaming("n"):
        checks.integer("n", body.n, high=MAX_ANSWERS // len(prompts))
    given = {name: value for name, value in options.items() if value is not None}
    merged = {**settings.options, **given, "raw": not chat}
    usage, drafts = body.stream_options.include_usage, body.stream_options.include_drafts
    echo = isinstance(body, _TextBody) and body.echo
    return CompletionRequest(
        chat,
        prompts,
        merged,
        body.n,
        body.stream,
        usage,
        drafts,
        salt_of(fields),
        echo,
        not unwanted,
    )


def validated(schema: type[Fields], fields: object) -> Fields:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise _refusal(error) from None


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
    """A request's go on top of the server's own.

    A template is a program, and with a client's numbers or lists it could run for any time.
    """
    given = {name: one for name, one in body.chat_template_kwargs.items() if one is not None}
    for name, value in given.items():
        short = isinstance(value, str) and len(value) <= _MAX_VARIABLE_LENGTH
        if name.endswith("_token") or not (short or isinstance(value, bool)):
            param = f"chat_template_kwargs.{name}"[:100]
            message = f"{brief(param)} must be true, false or a short string, and no special token."
            raise ApiError(400, message, param)
    if effort := body.reasoning_effort:
        given["enable_thinking"] = effort != "none"
    if effort and effort != "none":
        given["reasoning_effort"] = _NEAREST_EFFORTS.get(effort, effort)
    if not given:
        return None
    _checked("chat_template_kwargs", given, _option)
    own = _option("chat_template_kwargs", settings.options.get("chat_template_kwargs") or {})
    return {**json.loads(str(own)), **given}


def salt_of(fields: Mapping[str, Any]) -> bytes | None:
    given = [None if fields.get(name) == "" else fields.get(name) for name in SALTS]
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
