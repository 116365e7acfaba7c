"""The native logits processors, without a request."""

from headlong.core import _native

_IDLE = {
    "prompt": [],
    "input": [],
    "logit_bias": [],
    "encoder_repetition_penalty": 1,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "eos_token_id": [],
    "min_new_tokens": 0,
    "max_new_tokens": 99,
    "forced_bos_token_id": [],
    "forced_eos_token_id": [],
    "suppress_tokens": [],
}


def processors_with(**options):
    return _native.LogitsProcessors(**_IDLE | options)
