"""The defaults that a checkpoint's generation_config.json asks for."""

import warnings
from dataclasses import dataclass

from headlong.checkpoint.config import Config
from headlong.core.errors import HeadlongError, HeadlongWarning, brief
from headlong.core.options import Options

_SAME_AS_OUR_OPTIONS = {
    "bad_words_ids",
    "eos_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "max_new_tokens",
    "min_new_tokens",
    "min_p",
    "no_repeat_ngram_size",
    "repetition_penalty",
    "suppress_tokens",
    "temperature",
    "top_k",
    "top_p",
}
_TRANSLATED = {"decoder_start_token_id", "do_sample", "max_length", "min_length", "stop_strings"}
# Settings that we lack, each with the value at which it does nothing.
_NEUTRAL = {
    "diversity_penalty": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "token_healing": False,
    "typical_p": 1,
}
# Settings that do not bear on the tokens. Those of beam search are covered by num_beams.
_INERT = {
    "bos_token_id",
    "early_stopping",
    "length_penalty",
    "low_memory",
    "pad_token_id",
    "remove_invalid_values",
    "renormalize_logits",
    "return_dict_in_generate",
    "target_lookbehind",
    "transformers_version",
    "use_cache",
}
_INERT_PREFIXES = ("_", "assistant_", "cache_", "compile_", "num_assistant_", "output_")


@dataclass(frozen=True)
class Defaults:
    options: Options
    # Limits on the decoder's prompt and the answer together.
    min_length: int
    max_length: int | None
    # The decoder's first token, behind an encoder.
    start_token: int | None


def read_defaults(config: Config, generation: Config | None, has_encoder: bool) -> Defaults:
    if generation is None:
        # Older checkpoints keep these settings in config.json.
        known = _SAME_AS_OUR_OPTIONS | _TRANSLATED | _NEUTRAL.keys()
        generation = Config({k: v for k, v in config.values.items() if k in known}, config.where)
    _warn_of_the_unhonoured(generation)

    given = {key: value for key, value in generation.values.items() if key in _SAME_AS_OUR_OPTIONS}
    given["stop"] = generation.values.get("stop_strings")
    if not generation.has("eos_token_id"):
        given["eos_token_id"] = config.values.get("eos_token_id")
    if not generation.flag("do_sample", False):
        given["temperature"] = 0
    elif not generation.has("temperature"):
        given["temperature"] = 1
    try:
        options = Options().updated(given)
    except HeadlongError as error:
        raise HeadlongError(f"In {generation.where}: {error}") from None

    start_token = None
    if has_encoder:
        start = "decoder_start_token_id"
        holder = generation if generation.has(start) else config
        start_token = holder.token(start, config.values.get("pad_token_id"))
    max_length = generation.size("max_length", high=2**63) if generation.has("max_length") else None
    return Defaults(options, generation.token("min_length", 0), max_length, start_token)


def _warn_of_the_unhonoured(generation: Config) -> None:
    handled = _SAME_AS_OUR_OPTIONS | _TRANSLATED | _INERT
    ignored = [
        f"{key}={brief(value)}"
        for key, value in generation.values.items()
        if key not in handled
        and not key.startswith(_INERT_PREFIXES)
        and value not in (None, [], {}, _NEUTRAL.get(key))
    ]
    if ignored:
        warnings.warn(
            f"{generation.where} asks for {', '.join(ignored)}, which Headlong does not apply. "
            "Answers may differ from those of transformers.",
            HeadlongWarning,
            stacklevel=4,
        )
