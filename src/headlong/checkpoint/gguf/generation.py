"""The generation_config.json that a GGUF file's settings amount to."""

import warnings
from collections.abc import Mapping
from typing import Any

from headlong.checkpoint.config import Config
from headlong.checkpoint.gguf.vocabulary import GgufVocabulary
from headlong.core import checks
from headlong.core.errors import HeadlongWarning, brief

_PREFIX = "general.sampling."
# transformers' names for the keys under that prefix, and for Ollama's parameters.
_NAMES = {
    "temp": "temperature",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_new_tokens",
}
_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}
# Settings that change the tokens and are not applied, each with the value at which it does nothing.
_UNAPPLIED = {
    "frequency_penalty": 0,
    "mirostat": 0,
    "presence_penalty": 0,
    "typical_p": 1,
    "xtc_probability": 0,
}


def generation_config(vocabulary: GgufVocabulary, parameters: Mapping[str, Any]) -> Config:
    """`parameters` are Ollama's, and come before the file's."""
    metadata = vocabulary.metadata
    given = {
        k.removeprefix(_PREFIX): v for k, v in metadata.values.items() if k.startswith(_PREFIX)
    }
    settings: dict[str, Any] = {}
    unapplied = []
    for key, value in (*given.items(), *parameters.items()):
        if key in _NAMES or key in _UNAPPLIED:
            checks.number(f"{key!r} in {metadata.where}", value, low=-1e30)
        if key in _NAMES:
            settings[_NAMES[key]] = value
        elif key in _UNAPPLIED and value != _UNAPPLIED[key]:
            unapplied.append(f"{key}={brief(value)}")
    if unapplied:
        warnings.warn(
            f"{metadata.where} suggests {', '.join(unapplied)}, which is not applied.",
            HeadlongWarning,
            stacklevel=2,
        )
    # A number below 1 stands for no limit.
    if settings.get("max_new_tokens", 1) < 1:
        del settings["max_new_tokens"]
    if settings.get("top_k", 0) < 0:
        settings["top_k"] = 0
    settings["do_sample"] = bool(_SAMPLING & settings.keys()) and settings.get("temperature", 1) > 0

    # A special token is never printed, so as a string it would stop nothing.
    where = f"'stop' in {metadata.where}"
    stops = [
        checks.text(where, one) for one in checks.items(where, parameters.get("stop", []), "a list")
    ]
    ends = [vocabulary.added[stop] for stop in stops if stop in vocabulary.added]
    settings["eos_token_id"] = list(dict.fromkeys([*vocabulary.end_tokens(), *ends])) or None
    settings["stop_strings"] = [
        stop for stop in stops if stop and stop not in vocabulary.added
    ] or None
    settings["suppress_tokens"] = vocabulary.suppressed() or None
    return Config(settings, metadata.where)
