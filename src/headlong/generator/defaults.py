"""The defaults that a checkpoint's generation_config.json asks for."""

import warnings
from dataclasses import dataclass

from headlong.checkpoint.config import Config
from headlong.core import checks
from headlong.core.errors import HeadlongError, HeadlongWarning, brief
from headlong.core.options import Options
from headlong.core.rows import Backend

_SAME_AS_OUR_OPTIONS = {
    "bad_words_ids",
    "early_stopping",
    "eos_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "length_penalty",
    "max_new_tokens",
    "min_new_tokens",
    "min_p",
    "no_repeat_ngram_size",
    "num_beams",
    "renormalize_logits",
    "repetition_penalty",
    "suppress_tokens",
    "temperature",
    "top_k",
    "top_p",
}
_TRANSLATED = {
    "decoder_start_token_id",
    "do_sample",
    "max_length",
    "min_length",
    "stop_strings",
}
# What transformers assumes when a checkpoint asks for sampling.
_SAMPLING = {"temperature": 1, "top_k": 50}
# Settings that we lack, each with the value at which it does nothing.
_NEUTRAL = {
    "diversity_penalty": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "token_healing": False,
    "typical_p": 1,
}
# Settings that do not bear on the tokens.
_INERT = {
    "bos_token_id",
    "low_memory",
    "mask_token_id",
    "pad_token_id",
    "remove_invalid_values",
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


def read_defaults(config: Config, generation: Config | None, model: Backend) -> Defaults:
    if generation is None:
        # Older checkpoints keep these settings in config.json.
        known = _SAME_AS_OUR_OPTIONS | _TRANSLATED | _NEUTRAL.keys()
        generation = Config({k: v for k, v in config.values.items() if k in known}, config.where)

    given = {key: value for key, value in generation.values.items() if key in _SAME_AS_OUR_OPTIONS}
    given["stop"] = generation.values.get("stop_strings")
    if not generation.has("eos_token_id"):
        given["eos_token_id"] = config.values.get("eos_token_id")
    if not generation.flag("do_sample", False):
        given["temperature"] = 0
    else:
        given |= {key: value for key, value in _SAMPLING.items() if not generation.has(key)}

    options, ignored = Options(), _unhonoured(generation)
    for key, value in given.items():
        try:
            updated = options.updated({key: value})
            updated.check_token_ids(model.vocabulary_size)
            options = updated
        except HeadlongError:
            ignored[key] = value
    if options.temperature and (options.num_beams or 1) > 1:
        ignored["num_beams"] = options.num_beams
    if ignored:
        settings = ", ".join(f"{key}={brief(value)}" for key, value in ignored.items())
        warnings.warn(
            f"{generation.where} asks for {settings}, which Headlong does not apply. Answers may "
            "differ from those of transformers.",
            HeadlongWarning,
            stacklevel=4,
        )

    start_token = None
    if model.encoder is not None:
        start = "decoder_start_token_id"
        holder = generation if generation.has(start) else config
        usual = generation.values.get("bos_token_id")
        start_token = holder.token(
            start, config.values.get("pad_token_id") if usual is None else usual
        )
        checks.in_vocabulary(f"{start!r} in {holder.where}", [start_token], model.vocabulary_size)
    max_length = generation.size("max_length", high=2**63) if generation.has("max_length") else None
    return Defaults(options, generation.token("min_length", 0), max_length, start_token)


def _unhonoured(generation: Config) -> dict[str, object]:
    handled = _SAME_AS_OUR_OPTIONS | _TRANSLATED | _INERT
    return {
        key: value
        for key, value in generation.values.items()
        if key not in handled
        and not key.startswith(_INERT_PREFIXES)
        and value not in (None, [], {}, _NEUTRAL.get(key))
    }
