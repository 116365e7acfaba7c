"""The options of one request. Keywords, flags and their help all come from this one list."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from headlong.core import checks
from headlong.core.errors import HeadlongError, unknown_name

DEFAULT_BATCH_SIZE = 32
MOST_LOGPROBS = 100
MOST_STOP_STRINGS = 64
LONGEST_STOP_STRING = 1024
LONGEST_CONSTRAINT = 2**16
CONSTRAINTS = ("json_schema", "regex", "grammar")

Value = TypeVar("Value")


def _option(default: Value, check: Callable[[str, object], Value], description: str) -> Value:
    return field(default=default, metadata={"check": check, "description": description})


def draft_text(name: str, value: object) -> str:
    """A path is made absolute, so that it cannot be taken for a method or for a hub name."""
    if isinstance(value, os.PathLike):
        value = str(Path(os.path.expanduser(os.fsdecode(value))).absolute())  # noqa: PTH111
    if not isinstance(value, str):
        raise checks.refuse(name, "a string, a path or a model from headlong.load", value)
    return checks.text(name, value)


def _stop_strings(name: str, value: object) -> tuple[str, ...]:
    given = [value] if isinstance(value, str) else checks.items(name, value, "a list of strings")
    strings = tuple(checks.text(f"Each {name} string", string) for string in given)
    checks.integer("The number of stop strings", len(strings), high=MOST_STOP_STRINGS)
    for string in strings:
        checks.integer("The length of a stop string", len(string), 1, LONGEST_STOP_STRING)
    return strings


def _logprobs(name: str, value: object) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    return checks.integer(name, value, high=MOST_LOGPROBS)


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
    checks.integer(f"The length of {name}", len(text), high=LONGEST_CONSTRAINT)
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


def _one_beam(name: str, value: object) -> int:
    if checks.integer(name, value, low=1) > 1:
        raise HeadlongError(f"Beam search is not supported: leave {name} at 1.")
    return 1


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
        "exact", checks.text, "How to check guesses. Only exact gives the tokens of plain decoding."
    )
    prediction: str = _option("", _prediction, "A text that the answer will probably resemble.")
    raw: bool = _option(False, checks.flag, "Do not apply the model's chat template.")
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
    num_beams: int = _option(1, _one_beam, "Must be 1.")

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
