"""A request's penalties and bans. `csrc/processors.h` applies them."""

from headlong.core import _native
from headlong.core.checks import MAX_COUNT
from headlong.core.request import Request


def processors_for(request: Request) -> _native.LogitsProcessors:
    options = request.options
    # transformers does not let bad_words_ids ban an end token on its own.
    ends = [(token,) for token in options.eos_token_id]
    first = options.forced_bos_token_id
    return _native.LogitsProcessors(
        prompt=request.prompt,
        input=request.input,
        logit_bias=options.logit_bias,
        encoder_repetition_penalty=options.encoder_repetition_penalty,
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        no_repeat_ngram_size=options.no_repeat_ngram_size,
        encoder_no_repeat_ngram_size=options.encoder_no_repeat_ngram_size,
        bad_words_ids=[run for run in options.bad_words_ids if run not in ends],
        eos_token_id=options.eos_token_id,
        min_new_tokens=min(request.min_new_tokens, MAX_COUNT),
        max_new_tokens=min(request.max_new_tokens, MAX_COUNT),
        forced_bos_token_id=[first] if first is not None and len(request.prompt) == 1 else [],
        forced_eos_token_id=options.forced_eos_token_id,
        suppress_tokens=options.suppress_tokens,
        begin_suppress_tokens=request.begin_suppress_tokens,
        timestamps=request.timestamps,
    )
