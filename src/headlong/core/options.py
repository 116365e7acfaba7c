"""The options of one request. Keywords, flags and their help all come from this one list."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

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
CONSTRAINTS = ("json_schema", "regex", "grammar")

Value = TypeVar("Value")
# From a prompt and an answer to how good that is.
RewardFunction: TypeAlias = Callable[[str, str], object]


def _option(default: Value, check: Callable[[str, object], Value], description: str) -> Value:
    return field(default=default, metadata={"check": check, "description": description})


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
    value = (
        {"true": True, "false": False}.get(value.lower(), value)
        if isinstance(value, str)
        else value
    )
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


_positive = partial(checks.integer, low=1)
_fraction = partial(checks.number, high=1.0)
_penalty = partial(checks.number, low=-1e6, high=1e6)


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    draft: str = _option(
        "auto",
        draft_text,
        "How to guess ahead: auto, none, a method such as iad:length=12, or a second model.",
    )
    verifier: str = _option(
        "exact", _method, "How to check guesses. Only exact gives the tokens of plain decoding."
    )
    prediction: str = _option("", _prediction, "A text that the answer will probably resemble.")
    raw: bool = _option(False, checks.flag, "Do not apply the model's chat template.")
    chat_template_kwargs: str | None = _option(
        None,
        _template_kwargs,
        'Variables for the chat template, as JSON: {"enable_thinking": false}',
    )
    truncate: bool = _option(False, checks.flag, "Cut an overlong input instead of refusing it.")
    source_language: str | None = _option(
        None, checks.text, "The input's language code, for a multilingual translation model."
    )
    target_language: str | None = _option(
        None, checks.text, "The answer's language code, for a multilingual translation model."
    )

    max_new_tokens: int | None = _option(None, _positive, "The most tokens to generate.")
    min_new_tokens: int | None = _option(
        None, checks.integer, "The fewest tokens before an end token."
    )
    stop: tuple[str, ...] = _option((), _stop_strings, "End just before this string.")
    eos_token_id: tuple[int, ...] = _option((), checks.token_ids, "End at this token.")
    logprobs: int | None = _option(
        None, _logprobs, "Report log-probabilities, with this many best tokens a position."
    )

    temperature: float = _option(0.0, checks.number, "Above 0 samples; 0 is greedy.")
    seed: int | None = _option(
        None, partial(checks.integer, low=-(2**63), high=2**64 - 1), "Makes sampling repeatable."
    )
    top_k: int = _option(0, checks.integer, "Sample among the k likeliest tokens; 0 is all.")
    top_p: float = _option(1.0, _fraction, "Sample among the likeliest tokens of this total mass.")
    min_p: float = _option(
        0.0, _fraction, "Sample among tokens with at least this share of the best probability."
    )

    search: str | None = _option(None, _method, "How to search for the answer, such as best-of-n.")
    guides: tuple[str | Guide, ...] = _option((), _guides, "A rule that reshapes each choice.")
    reward: tuple[str | RewardFunction, ...] = _option(
        (), _rewards, "A classifier that scores answers, for a search or a guide: NAME[#LABEL]."
    )
    num_beams: int | None = _option(
        None, partial(checks.integer, low=1, high=MAX_BEAMS), "Above 1 is beam search."
    )
    length_penalty: float = _option(
        1.0,
        partial(checks.number, low=-16, high=16),
        "A finished beam's score is divided by its length to this power.",
    )
    early_stopping: bool | str = _option(
        cast("bool | str", False), _early_stopping, "When beam search ends: true, false or never."
    )
    num_return_sequences: int = _option(1, _positive, "How many of a search's answers to return.")
    required_words: tuple[str, ...] = _option((), _phrases, "A word or phrase that must appear.")
    glossary: tuple[tuple[str, str], ...] = _option(
        (), _glossary, "Where the input has one of its terms, the answer must have the translation."
    )
    unmask: tuple[str, ...] = _option((), _rules, "A rule by which a diffusion model fills masks.")
    block_length: int | None = _option(
        None, _positive, "A diffusion model fills so many positions before it goes on to the next."
    )
    document: str = _option("", checks.text, "The text that the search cfic quotes from.")
    sketch: str = _option("", checks.text, "Another model's answer, for the guide sgcd to rewrite.")

    repetition_penalty: float = _option(
        1.0,
        partial(checks.number, low=1e-6, high=1e6),
        "Above 1 discourages the tokens of the prompt and the answer.",
    )
    presence_penalty: float = _option(
        0.0, _penalty, "Subtracted from the logit of each token that the answer holds."
    )
    frequency_penalty: float = _option(
        0.0, _penalty, "Subtracted from a token's logit for each time that the answer holds it."
    )
    no_repeat_ngram_size: int = _option(
        0, checks.integer, "Never repeat a run of this many tokens."
    )
    encoder_repetition_penalty: float = _option(
        1.0, partial(checks.number, low=1e-6, high=1e6), "Above 1 favours the tokens of the input."
    )
    encoder_no_repeat_ngram_size: int = _option(
        0, checks.integer, "Never copy a run of this many tokens from the input."
    )
    logit_bias: tuple[tuple[int, float], ...] = _option((), _biases, "Added to a token's logit.")
    suppress_tokens: tuple[int, ...] = _option((), checks.token_ids, "Never generate this token.")
    bad_words_ids: tuple[tuple[int, ...], ...] = _option(
        (), _token_sequences, "Never generate this run of tokens."
    )
    forced_bos_token_id: int | None = _option(
        None, checks.integer, "The token that must follow the decoder's first."
    )
    forced_eos_token_id: tuple[int, ...] = _option(
        (), checks.token_ids, "The token that must be the last at max_new_tokens."
    )

    renormalize_logits: bool = _option(
        False, checks.flag, "In a search, rescale the probabilities after penalties and bans."
    )

    json_schema: str | None = _option(None, _schema, "The answer is JSON that fits this schema.")
    regex: str | None = _option(None, _constraint, "The answer matches this regular expression.")
    grammar: str | None = _option(
        None, _constraint, "The answer follows this grammar, in Lark's notation or in GBNF."
    )

    @property
    def constraints(self) -> list[str]:
        return [name for name in CONSTRAINTS if getattr(self, name) is not None]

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
        named: dict[str, Sequence[int]] = {
            "eos_token_id": self.eos_token_id,
            "logit_bias": [token for token, _ in self.logit_bias],
            "suppress_tokens": self.suppress_tokens,
            "bad_words_ids": [token for sequence in self.bad_words_ids for token in sequence],
            "forced_bos_token_id": [self.forced_bos_token_id or 0],
            "forced_eos_token_id": self.forced_eos_token_id,
        }
        for name, tokens in named.items():
            checks.in_vocabulary(name, tokens, vocabulary_size)


FIELDS = {option.name: option for option in fields(Options)}
