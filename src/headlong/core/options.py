"""The options of a request, and how any option is declared.

An option is one field: `name: Annotated[type, GROUP, *traits] = option(default, check, help)`.
Its keyword, its check, its flag and its place in `--help` all follow from that.
"""
# ruff: noqa: RUF009 (`option` returns a dataclass field)

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_args

from headlong.core import checks
from headlong.core.custom import Drafter, Guide
from headlong.core.errors import HeadlongError, unknown_name

DEFAULT_BATCH_SIZE = 32
MAX_LOGPROBS = 100
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_LENGTH = 1024
MAX_CONSTRAINT_LENGTH = 2**16
MAX_BEAMS = 256
MAX_GUIDES = 16
MAX_PHRASES, MAX_PHRASE_LENGTH, MAX_TERMS = 64, 256, 10_000
MAX_TEMPLATE_KWARGS_LENGTH = 2**16
# transformers' apply_chat_template reads these itself, so they are no variables of a template.
_NOT_TEMPLATE_VARIABLES = (
    *("messages", "conversation", "tools", "chat_template", "continue_final_message"),
    *("sanitize_control_tokens", "tokenize", "tokenizer_kwargs", "padding", "truncation"),
    *("max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
)

# The groups, each by its title. --help shows them in the order of their first options below.
COMMON = "Common options"
PROMPT = "Prompt"
OUTPUT = "Output"
SAMPLING = "Sampling"
DRAFTING = "Speculative decoding"
CONSTRAINT = "Constrained output (give at most one)"
LOGITS = "Penalties and token bans"
SEARCH = "Beam search and other searches"
GUIDES = "Guides and rewards"
DIFFUSION = "Diffusion models"
LOADING = "Loading the model"

# The traits.
CAUSAL = "needs left-to-right decoding, so a diffusion model refuses it"
IN_CONFIG = "generation_config.json gives its default, under the same name"
TOKEN_IDS = "every int in its value must be in the model's vocabulary"
FOR_METHOD = "is an error unless a search or a guide of the request lists it in `uses`"
FOR_BEAMS = "acts only in beam search; as in transformers, it is ignored where there is no search"
FOR_SAMPLING = "acts only at a temperature above 0"
SPEED_ONLY = "changes no token under exact verification, so `run` may resume with another value"
NO_EDIT = "is not for `edit`"
NO_SERVE = "is not for `serve`, where only a client may set it"
NO_TRAIN = "is not for `train`"

Value = TypeVar("Value")
# Scores a prompt and its answer. Higher is better.
RewardFunction: TypeAlias = Callable[[str, str], object]
_Check: TypeAlias = Callable[[str, object], Value]
_Ids: TypeAlias = tuple[int, ...]


def option(default: object, check: _Check[Value], description: str, example: str = "") -> Value:
    """`check` gets the name and a user's value. With an `example`, the flag takes JSON."""
    metadata = {"check": check, "description": description, "example": example}
    return cast("Value", field(default=default, metadata=metadata))


def tagged(declared: Mapping[str, Field[Any]], *tags: str) -> list[str]:
    """The names of the options that have any of these groups or traits."""
    return [name for name, one in declared.items() if set(tags) & set(get_args(one.type)[1:])]


def draft_text(name: str, value: object) -> str:
    """A path is made absolute, so that it cannot be taken for a method or for a hub name."""
    if isinstance(value, Drafter):
        return type(value).__name__
    if isinstance(value, Mapping):
        return _method(name, value)
    if isinstance(value, os.PathLike):
        value = str(Path(os.path.expanduser(os.fsdecode(value))).absolute())  # noqa: PTH111
    if not isinstance(value, str):
        raise checks.refuse(name, "a string, a path, a headlong.Drafter or a loaded model", value)
    return checks.text(name, value)


def _stop_strings(name: str, value: object) -> tuple[str, ...]:
    given = [value] if isinstance(value, str) else checks.items(name, value, "a list of strings")
    strings = tuple(checks.text(f"Each {name} string", string) for string in given)
    checks.integer("The number of stop strings", len(strings), high=MAX_STOP_STRINGS)
    for string in strings:
        checks.integer("The length of a stop string", len(string), 1, MAX_STOP_STRING_LENGTH)
    return strings


def _logprobs(name: str, value: object) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    return checks.integer(name, value, high=MAX_LOGPROBS)


def _prediction(name: str, value: object) -> str:
    if isinstance(value, Mapping) and value.get("type") == "content":
        value = value.get("content")
    return checks.content(name, value)


def _biases(name: str, value: object) -> tuple[tuple[int, float], ...]:
    if not isinstance(value, Mapping):
        raise checks.refuse(name, "a mapping from token ids to numbers", value)
    return tuple(
        (
            checks.integer(f"Each id in {name}", token),
            checks.number(f"Each value in {name}", bias, low=-1e30),
        )
        for token, bias in value.items()
    )


def _token_sequences(name: str, value: object) -> tuple[tuple[int, ...], ...]:
    given = checks.items(name, value, "a list of lists of token ids")
    return tuple(ids for sequence in given if (ids := checks.token_ids(name, sequence)))


def _constraint(name: str, value: object) -> str:
    text = checks.text(name, value)
    checks.integer(f"The length of {name}", len(text), high=MAX_CONSTRAINT_LENGTH)
    return text


def _schema(name: str, value: object) -> str:
    if callable(describe := getattr(value, "model_json_schema", None)):
        value = describe()
    try:
        schema = json.loads(_constraint(name, value)) if isinstance(value, str) else value
        if isinstance(schema, dict):
            return _constraint(name, json.dumps(schema, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        pass
    raise checks.refuse(name, "a JSON schema: a dict, its JSON, or a Pydantic model", value)


def _template_kwargs(name: str, value: object) -> str:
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


def _method(name: str, value: object) -> str:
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


def _guides(name: str, value: object) -> tuple[str | Guide, ...]:
    for guide in (given := _several(name, value)):
        if not isinstance(guide, str | Mapping | Guide):
            raise checks.refuse("Each guide", "a name, or an object of a headlong.Guide", guide)
    return tuple(one if isinstance(one, Guide) else _method(name, one) for one in given)


def _rules(name: str, value: object) -> tuple[str, ...]:
    specs = (_method(name, one) for one in _several(name, value))
    return tuple(rule for spec in specs for rule in ([spec] if '"' in spec else spec.split(" + ")))


def _rewards(name: str, value: object) -> tuple[str | RewardFunction, ...]:
    for reward in (given := _several(name, value)):
        if not (callable(reward) or isinstance(reward, str | os.PathLike)):
            raise checks.refuse(name, "a function, or the name of a classifier", reward)
    return tuple(one if callable(one) else draft_text(name, one) for one in given)


def _early_stopping(name: str, value: object) -> bool | str:
    if isinstance(value, str):
        value = {"true": True, "false": False}.get(value.lower(), value)
    if not isinstance(value, bool) and value != "never":
        raise checks.refuse(name, "true, false or 'never'", value)
    return value if isinstance(value, bool) else "never"


def _phrase(name: str, value: object) -> str:
    text = " ".join(checks.text(name, value).split())
    checks.integer(f"The length of {name.lower()}", len(text), 1, MAX_PHRASE_LENGTH)
    return text


def _phrases(name: str, value: object) -> tuple[str, ...]:
    given = [value] if isinstance(value, str) else checks.items(name, value, "a list of strings")
    checks.integer(f"The number of {name}", len(given), high=MAX_PHRASES)
    return tuple(_phrase(f"Each of {name}", phrase) for phrase in given)


def _glossary(name: str, value: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, Mapping):
        raise checks.refuse(name, "a mapping from terms to their translations", value)
    checks.integer(f"The number of terms in {name}", len(value), high=MAX_TERMS)
    term = f"Each term in {name}"
    return tuple((_phrase(term, one), _phrase(term, other)) for one, other in value.items())


def _ints(value: object) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, tuple):
        for member in value:
            yield from _ints(member)


_positive = partial(checks.integer, low=1)
_seed = partial(checks.integer, low=-(2**63), high=2**64 - 1)
_fraction = partial(checks.number, high=1.0)
_factor = partial(checks.number, low=1e-6, high=1e6)
_penalty = partial(checks.number, low=-1e6, high=1e6)
_exponent = partial(checks.number, low=-16, high=16)


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    max_new_tokens: Annotated[int | None, COMMON, IN_CONFIG] = option(
        None, _positive, "The most tokens to generate."
    )
    temperature: Annotated[float, COMMON, IN_CONFIG] = option(
        0.0, checks.number, "0 is greedy decoding; above 0 samples."
    )
    draft: Annotated[str, COMMON, SPEED_ONLY, NO_TRAIN] = option(
        "auto", draft_text, "auto, none, a method (see `headlong methods`) or a draft model."
    )
    prediction: Annotated[str, COMMON, SPEED_ONLY, NO_EDIT, NO_SERVE, NO_TRAIN] = option(
        "", _prediction, "A text that the answer will probably resemble, to draft from."
    )

    raw: Annotated[bool, PROMPT, NO_EDIT, NO_SERVE] = option(
        False, checks.flag, "Do not apply the model's chat template."
    )
    chat_template_kwargs: Annotated[str | None, PROMPT] = option(
        None, _template_kwargs, 'Chat template variables, as JSON: {"enable_thinking": false}'
    )
    truncate: Annotated[bool, PROMPT, NO_EDIT] = option(
        False, checks.flag, "Cut an input that is too long, instead of refusing it."
    )
    source_language: Annotated[str | None, PROMPT] = option(
        None, checks.text, "The input's language code, for a multilingual translation model."
    )
    target_language: Annotated[str | None, PROMPT] = option(
        None, checks.text, "The answer's language code, for a multilingual translation model."
    )

    min_new_tokens: Annotated[int | None, OUTPUT, IN_CONFIG] = option(
        None, checks.integer, "Ban the end tokens until the answer has this many tokens."
    )
    stop: Annotated[tuple[str, ...], OUTPUT, NO_EDIT] = option(
        (), _stop_strings, "End the answer just before this string."
    )
    eos_token_id: Annotated[_Ids, OUTPUT, IN_CONFIG, TOKEN_IDS] = option(
        (), checks.token_ids, "End the answer at this token id."
    )
    logprobs: Annotated[int | None, OUTPUT, NO_EDIT, NO_SERVE, NO_TRAIN] = option(
        None, _logprobs, "Report each token's log-probability, and this many top tokens."
    )

    seed: Annotated[int | None, SAMPLING] = option(None, _seed, "Makes sampling repeatable.")
    top_k: Annotated[int, SAMPLING, IN_CONFIG, FOR_SAMPLING] = option(
        0, checks.integer, "Sample among the k likeliest tokens; 0 is all."
    )
    top_p: Annotated[float, SAMPLING, IN_CONFIG, FOR_SAMPLING] = option(
        1.0, _fraction, "Sample among the likeliest tokens whose probabilities sum to this."
    )
    min_p: Annotated[float, SAMPLING, IN_CONFIG, FOR_SAMPLING] = option(
        0.0, _fraction, "Sample among tokens with at least this share of the top probability."
    )

    verifier: Annotated[str, DRAFTING, CAUSAL, NO_TRAIN] = option(
        "exact", _method, "How to verify draft tokens. Any but exact may change the answer."
    )

    json_schema: Annotated[str | None, CONSTRAINT, CAUSAL] = option(
        None, _schema, "Answer in JSON that fits this JSON schema."
    )
    regex: Annotated[str | None, CONSTRAINT, CAUSAL] = option(
        None, _constraint, "Answer with a match of this regular expression."
    )
    grammar: Annotated[str | None, CONSTRAINT, CAUSAL] = option(
        None, _constraint, "Answer by this grammar, in Lark's notation or in GBNF."
    )

    repetition_penalty: Annotated[float, LOGITS, CAUSAL, IN_CONFIG] = option(
        1.0, _factor, "Above 1 discourages tokens that are in the prompt or the answer."
    )
    presence_penalty: Annotated[float, LOGITS, CAUSAL] = option(
        0.0, _penalty, "Subtracted from the logit of each token that is in the answer."
    )
    frequency_penalty: Annotated[float, LOGITS, CAUSAL] = option(
        0.0, _penalty, "Subtracted from a token's logit for each time it is in the answer."
    )
    no_repeat_ngram_size: Annotated[int, LOGITS, CAUSAL, IN_CONFIG] = option(
        0, checks.integer, "Never repeat an n-gram of this many tokens."
    )
    encoder_repetition_penalty: Annotated[float, LOGITS, CAUSAL, IN_CONFIG] = option(
        1.0, _factor, "Above 1 favours the tokens of the input."
    )
    encoder_no_repeat_ngram_size: Annotated[int, LOGITS, CAUSAL, IN_CONFIG] = option(
        0, checks.integer, "Never copy an n-gram of this many tokens from the input."
    )
    logit_bias: Annotated[tuple[tuple[int, float], ...], LOGITS, TOKEN_IDS] = option(
        (), _biases, "Added to the logits of these token ids.", example='{"198": -5}'
    )
    suppress_tokens: Annotated[_Ids, LOGITS, IN_CONFIG, TOKEN_IDS] = option(
        (), checks.token_ids, "Never generate this token id."
    )
    bad_words_ids: Annotated[tuple[_Ids, ...], LOGITS, CAUSAL, IN_CONFIG, TOKEN_IDS] = option(
        (), _token_sequences, "Never generate these token sequences.", example="[[12, 7], [99]]"
    )
    forced_bos_token_id: Annotated[int | None, LOGITS, CAUSAL, IN_CONFIG, TOKEN_IDS] = option(
        None, checks.integer, "The token id that must follow the decoder's start token."
    )
    forced_eos_token_id: Annotated[_Ids, LOGITS, CAUSAL, IN_CONFIG, TOKEN_IDS] = option(
        (), checks.token_ids, "The token id that must come last at max_new_tokens."
    )

    num_beams: Annotated[int | None, SEARCH, IN_CONFIG, FOR_METHOD] = option(
        None, partial(_positive, high=MAX_BEAMS), "Above 1 is beam search with this many beams."
    )
    search: Annotated[str | None, SEARCH, CAUSAL] = option(
        None, _method, "A search method, such as best-of-n: see `headlong methods`."
    )
    length_penalty: Annotated[float, SEARCH, IN_CONFIG, FOR_BEAMS] = option(
        1.0, _exponent, "A finished beam's score is divided by its length to this power."
    )
    early_stopping: Annotated[bool | str, SEARCH, IN_CONFIG, FOR_BEAMS] = option(
        False, _early_stopping, "true ends beam search at num_beams answers; or false, or never."
    )
    renormalize_logits: Annotated[bool, SEARCH, IN_CONFIG] = option(
        False, checks.flag, "Renormalize the probabilities after penalties and bans."
    )
    num_return_sequences: Annotated[int, SEARCH, CAUSAL, NO_EDIT, NO_SERVE] = option(
        1, _positive, "How many of a search's answers to return."
    )
    required_words: Annotated[tuple[str, ...], SEARCH, CAUSAL, FOR_METHOD] = option(
        (), _phrases, "A word or phrase that the answer must contain."
    )
    glossary: Annotated[tuple[tuple[str, str], ...], SEARCH, CAUSAL, FOR_METHOD] = option(
        (), _glossary, "Terms and their required translations: a two-column table or a JSON file."
    )
    document: Annotated[str, SEARCH, CAUSAL, FOR_METHOD, NO_SERVE] = option(
        "", checks.text, "The text that the search cfic quotes from."
    )

    guides: Annotated[tuple[str | Guide, ...], GUIDES, CAUSAL] = option(
        (), _guides, "A guide, which changes each step's logits: see `headlong methods`."
    )
    reward: Annotated[tuple[str | RewardFunction, ...], GUIDES, CAUSAL, FOR_METHOD] = option(
        (), _rewards, "A classifier that scores answers, for a search or a guide: NAME[#LABEL]."
    )
    sketch: Annotated[str, GUIDES, CAUSAL, FOR_METHOD, NO_SERVE] = option(
        "", checks.text, "Another model's answer, for the guide sgcd to rewrite."
    )

    unmask: Annotated[tuple[str, ...], DIFFUSION] = option(
        (), _rules, "A rule for filling masks: see `headlong methods`."
    )
    block_length: Annotated[int | None, DIFFUSION] = option(
        None, _positive, "How many masks are filled before the next block opens."
    )

    @property
    def constraints(self) -> list[str]:
        return [name for name in _CONSTRAINTS if getattr(self, name) is not None]

    def updated(self, given: Mapping[str, object]) -> "Options":
        """With the given options checked and in place. None leaves an option as it is."""
        changes: dict[str, Any] = {}
        for name, value in given.items():
            if name == "do_sample":
                raise HeadlongError(
                    "There is no do_sample: a temperature above 0 samples, and 0 is greedy."
                )
            if name not in FIELDS:
                raise unknown_name("option", name, FIELDS)
            if value is not None:
                changes[name] = FIELDS[name].metadata["check"](name, value)
        return replace(self, **changes)

    def check_token_ids(self, vocabulary_size: int) -> None:
        for name in _WITH_TOKEN_IDS:
            checks.in_vocabulary(name, list(_ints(getattr(self, name))), vocabulary_size)


FIELDS = {one.name: one for one in fields(Options)}
_CONSTRAINTS, _WITH_TOKEN_IDS = tagged(FIELDS, CONSTRAINT), tagged(FIELDS, TOKEN_IDS)
