"""The defaults that a checkpoint's generation_config.json asks for."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from headlong.backends.base import Backend
from headlong.checkpoint.config import Config
from headlong.core import checks
from headlong.core.errors import HeadlongError, HeadlongWarning, brief
from headlong.core.options import FIELDS, FOR_BEAMS, FOR_SAMPLING, IN_CONFIG, Options, tagged
from headlong.speech.tokens import SPEECH_KEYS, SpeechSettings

_SAME_AS_OUR_OPTIONS = set(tagged(FIELDS, IN_CONFIG))
_TRANSLATED = {
    "bos_token_id",
    "decoder_start_token_id",
    "do_sample",
    "force_bos_token_to_be_generated",
    "max_length",
    "min_length",
    "stop_strings",
}
# What transformers assumes when a checkpoint asks for sampling.
_SAMPLING = {"temperature": 1, "top_k": 50}
# Settings that do not affect the tokens.
_INERT = {
    "continuous_batching_config",
    "disable_compile",
    "is_assistant",
    "low_memory",
    "mask_token_id",
    "max_cache_len",
    "max_matching_ngram_size",
    "pad_token_id",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "remove_invalid_values",
    "return_dict_in_generate",
    "speculation_type",
    "target_lookbehind",
    "transformers_version",
    "use_cache",
    "use_mtp",
}
_INERT_PREFIXES = ("_", "assistant_", "cache_", "compile_", "num_assistant_", "output_")
# The sections of config.json in which a composite model describes its decoder.
_DECODER_SECTIONS = ("decoder", "generator", "text_config")


class _Scope(NamedTuple):
    """The requests whose tokens a setting changes."""

    covers: Callable[[Options], bool]
    # What a request can change so that the setting does not apply.
    remedy: str = ""


_ALWAYS = _Scope(lambda options: True)
_NEVER = _Scope(lambda options: False)
_SAMPLED = _Scope(lambda options: options.temperature > 0, "Set temperature to 0")
_BEAMS = _Scope(lambda options: (options.num_beams or 1) > 1, "Set num_beams to 1")
_GREEDY = _Scope(
    lambda options: not _SAMPLED.covers(options) and not _BEAMS.covers(options),
    "Set a temperature or num_beams",
)
# Settings that we lack, each with the value at which it does nothing.
_LACKING: dict[str, tuple[object, _Scope]] = {
    "begin_suppress_tokens": (None, _ALWAYS),
    "constraints": (None, _ALWAYS),
    "diversity_penalty": (0, _NEVER),  # It acts only through num_beam_groups.
    "dola_layers": (None, _ALWAYS),
    "epsilon_cutoff": (0, _SAMPLED),
    "eta_cutoff": (0, _SAMPLED),
    "exponential_decay_length_penalty": (None, _ALWAYS),
    "force_words_ids": (None, _ALWAYS),
    "guidance_scale": (1, _ALWAYS),
    "max_time": (None, _ALWAYS),
    "num_beam_groups": (1, _BEAMS),
    "num_return_sequences": (1, _NEVER),
    "penalty_alpha": (0, _GREEDY),
    "sequence_bias": (None, _ALWAYS),
    "token_healing": (False, _ALWAYS),
    "top_h": (None, _SAMPLED),
    "typical_p": (1, _SAMPLED),
    "watermarking_config": (None, _ALWAYS),
}
# The requests that an unusable value of one of our options affects, where that is not all.
_SCOPE_OF_OPTION = dict.fromkeys(tagged(FIELDS, FOR_BEAMS), _BEAMS)
_SCOPE_OF_OPTION |= dict.fromkeys(tagged(FIELDS, FOR_SAMPLING), _SAMPLED)


class _Unapplied(NamedTuple):
    key: str
    value: object
    scope: _Scope

    def __str__(self) -> str:
        return f"{self.key}={brief(self.value)}"


@dataclass(frozen=True)
class Defaults:
    options: Options
    # Limits on the decoder's prompt and the answer together.
    min_length: int
    max_length: int | None
    # An encoder-decoder's decoder start token.
    start_token: int | None
    # Whether that is the checkpoint's decoder_start_token_id, rather than a fallback.
    names_start_token: bool
    unapplied: tuple[_Unapplied, ...]
    where: str
    # Of a Whisper, once its tokenizer is known.
    speech: SpeechSettings | None = None

    def check_loadable(self) -> None:
        """Refuses the settings that would change every answer. Those without effect warn."""
        for setting in self.unapplied:
            if setting.scope is _ALWAYS:
                raise self._refusal(str(setting), "")
        if inert := [str(one) for one in self.unapplied if not one.scope.covers(self.options)]:
            warnings.warn(
                f"{self.where} asks for {', '.join(inert)}, which Headlong does not apply. That "
                "changes no token under the checkpoint's own way of decoding.",
                HeadlongWarning,
                stacklevel=5,
            )

    def check_applicable(self, options: Options, given: Mapping[str, object]) -> None:
        for setting in self.unapplied:
            if setting.scope.covers(options) and given.get(setting.key) is None:
                raise self._refusal(str(setting), setting.scope.remedy)
        chosen = any(given.get(key) is not None for key in ("temperature", "num_beams", "search"))
        if _SAMPLED.covers(self.options) and _BEAMS.covers(self.options) and not chosen:
            both = f"num_beams={self.options.num_beams} with do_sample"
            raise self._refusal(both, "Set temperature to 0 or num_beams to 1")

    def _refusal(self, setting: str, remedy: str) -> HeadlongError:
        remove = f"{remedy}, or remove" if remedy else "Remove"
        return HeadlongError(
            f"{self.where} asks for {setting}, which Headlong cannot apply. {remove} that setting "
            "from a copy of the checkpoint."
        )


def read_defaults(config: Config, generation: Config | None, model: Backend) -> Defaults:
    """As in transformers, a generation_config.json is all that counts where there is one."""
    generation = generation or _settings_in(config)
    if model.audio:
        others = {k: v for k, v in generation.values.items() if k not in SPEECH_KEYS}
        generation = Config(others, generation.where)
    given = {key: value for key, value in generation.values.items() if key in _SAME_AS_OUR_OPTIONS}
    given["stop"] = generation.values.get("stop_strings")
    if model.masking and not generation.has("eos_token_id"):
        # These models bring their own generation loops, which read config.json.
        given["eos_token_id"] = config.values.get("eos_token_id")
    if generation.values.get("_from_model_config") and generation.values.get(
        "force_bos_token_to_be_generated"
    ):
        given["forced_bos_token_id"] = generation.values.get("bos_token_id")
    if not generation.flag("do_sample", False):
        given["temperature"] = 0
    else:
        given |= {key: value for key, value in _SAMPLING.items() if not generation.has(key)}

    options, unapplied = Options(), _lacking(generation)
    for key, value in given.items():
        if key in ("eos_token_id", "suppress_tokens"):
            # An id that the model cannot generate changes nothing, and the others still count.
            tokens = value if isinstance(value, list) else [value]
            beyond = [t for t in tokens if type(t) is int and not 0 <= t < model.vocabulary_size]
            if beyond:
                unapplied.append(_Unapplied(key, beyond if len(beyond) > 1 else beyond[0], _NEVER))
                value = [token for token in tokens if token not in beyond]  # noqa: PLW2901
        try:
            updated = options.updated({key: value})
            updated.check_token_ids(model.vocabulary_size)
            options = updated
        except HeadlongError:
            name = "stop_strings" if key == "stop" else key
            unapplied.append(_Unapplied(name, value, _SCOPE_OF_OPTION.get(key, _ALWAYS)))

    max_length = generation.size("max_length", high=2**63) if generation.has("max_length") else None
    return Defaults(
        options=options,
        min_length=generation.token("min_length", 0),
        max_length=max_length,
        start_token=_start_token(config, generation, model) if model.encoder else None,
        names_start_token=generation.has("decoder_start_token_id"),
        unapplied=tuple(unapplied),
        where=generation.where,
    )


def _settings_in(config: Config) -> Config:
    """Older checkpoints keep these settings in config.json."""
    section = next(filter(config.values.get, _DECODER_SECTIONS), None)
    known = _SAME_AS_OUR_OPTIONS | _TRANSLATED | _LACKING.keys() | {"cache_implementation"}
    settings: dict[str, Any] = {"_from_model_config": True}
    for source in (config.section(section), config) if section else (config,):
        settings |= {key: source.values[key] for key in sorted(known) if source.has(key)}
    return Config(settings, config.where)


def _start_token(config: Config, generation: Config, model: Backend) -> int:
    start = "decoder_start_token_id"
    # transformers looks only at the first two, and does not generate without them.
    places = (generation, start), (generation, "bos_token_id"), (config, start)
    holder, key = next((place for place in places if place[0].has(place[1])), (config, start))
    token = holder.token(key, config.values.get("pad_token_id"))
    checks.in_vocabulary(f"{key!r} in {holder.where}", [token], model.vocabulary_size)
    return token


def _lacking(generation: Config) -> list[_Unapplied]:
    handled = _SAME_AS_OUR_OPTIONS | _TRANSLATED | _INERT
    settings = []
    for key, value in generation.values.items():
        # transformers itself does nothing with a key that it does not know.
        neutral, scope = _LACKING.get(key, (None, _NEVER))
        if (key, value) == ("cache_implementation", "quantized"):
            settings.append(_Unapplied(key, value, _ALWAYS))
        elif not (
            key in handled or key.startswith(_INERT_PREFIXES) or value in (None, [], {}, neutral)
        ):
            settings.append(_Unapplied(key, value, scope))
    return settings
