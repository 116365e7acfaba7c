"""Logits processors: penalties and bans that depend only on the tokens before a row.

They keep no state, so a rejected draft token cannot leave a trace in them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from headlong.core.batch import Floats, Tokens
from headlong.core.request import Request


@dataclass(frozen=True)
class LogitsProcessor:
    # Changes the logits in place, given the decoder's prompt followed by the answer so far.
    apply: Callable[[Floats, Tokens], None]
    # The lengths of the answer at which it acts.
    during: range
    # Whether all that it does is to ban a few tokens.
    only_bans: bool


def processors_for(request: Request) -> list[LogitsProcessor]:
    """In transformers' order."""
    options, limit, prompt = request.options, request.max_new_tokens, len(request.prompt)
    chain: list[LogitsProcessor] = []

    def add(
        wanted: object, change: Callable[..., None], *settings: object, during: range = range(limit)
    ) -> None:
        if wanted:
            chain.append(LogitsProcessor(partial(change, *settings), during, change in _BANS))

    add(options.logit_bias, _bias, options.logit_bias)
    if (favour := options.encoder_repetition_penalty) != 1:
        add(True, _penalise_input, np.array(request.input), 1 / favour)
    add(options.repetition_penalty != 1, _penalise_repetition, options.repetition_penalty)
    penalties = options.presence_penalty, options.frequency_penalty
    add(any(penalties), _penalise_counts, prompt, *penalties)
    add(options.no_repeat_ngram_size, _ban_repeated_ngrams, options.no_repeat_ngram_size)
    if size := options.encoder_no_repeat_ngram_size:
        add(True, _ban_copied_ngrams, np.array(request.input), size)
    # transformers does not let this option ban an end token on its own.
    ends = [(token,) for token in options.eos_token_id]
    runs = [run for run in options.bad_words_ids if run not in ends]
    add(runs, _ban_runs, runs)
    add(options.eos_token_id, _ban, options.eos_token_id, during=range(request.min_new_tokens))
    first = options.forced_bos_token_id
    add(first is not None and prompt == 1, _force, [first], during=range(1))
    last = options.forced_eos_token_id
    add(last, _force, last, during=range(limit - 1, limit))
    add(options.suppress_tokens, _ban, options.suppress_tokens)
    return chain


def _bias(biases: Sequence[tuple[int, float]], logits: Floats, history: Tokens) -> None:
    for token, bias in biases:
        logits[token] += bias


def _penalise_repetition(penalty: float, logits: Floats, history: Tokens) -> None:
    seen = logits[history]
    logits[history] = np.where(seen < 0, seen * penalty, seen / penalty)


def _penalise_input(source: Tokens, penalty: float, logits: Floats, history: Tokens) -> None:
    _penalise_repetition(penalty, logits, source)


def _penalise_counts(
    prompt: int, presence: float, frequency: float, logits: Floats, history: Tokens
) -> None:
    tokens, counts = np.unique(history[prompt:], return_counts=True)
    logits[tokens] -= presence + frequency * counts


def _ban_repeated_ngrams(size: int, logits: Floats, history: Tokens) -> None:
    _ban_copied_ngrams(history, size, logits, history)


def _ban_copied_ngrams(source: Tokens, size: int, logits: Floats, history: Tokens) -> None:
    followers = np.arange(size - 1, len(source))
    for back in range(1, size):
        if not followers.size or back > len(history):
            return
        followers = followers[source[followers - back] == history[-back]]
    logits[source[followers]] = -np.inf


def _ban_runs(runs: Sequence[tuple[int, ...]], logits: Floats, history: Tokens) -> None:
    for *start, last in runs:
        if not start or history[-len(start) :].tolist() == start:
            logits[last] = -np.inf


def _ban(tokens: Sequence[int], logits: Floats, history: Tokens) -> None:
    logits[list(tokens)] = -np.inf


def _force(tokens: Sequence[int], logits: Floats, history: Tokens) -> None:
    logits[:] = -np.inf
    logits[list(tokens)] = 0


_BANS = (_ban, _ban_runs, _ban_repeated_ngrams, _ban_copied_ngrams)
