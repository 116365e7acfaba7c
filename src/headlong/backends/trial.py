"""A short test at load, of a back end whose kernels were compiled on this machine."""

import random
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from headlong.backends.abridged import abridged
from headlong.backends.assembly import assemble
from headlong.backends.base import Backend
from headlong.backends.executor import Executor
from headlong.core import _native
from headlong.core.batch import GIVEN, Floats, Scores, SequenceRows
from headlong.core.draft import ROOT, Draft, Origin
from headlong.core.precision import CachePrecision, Precision
from headlong.kvcache.prefix_cache import PrefixCache
from headlong.kvcache.sequence import CachedSequence
from headlong.kvcache.slots import SlotAllocator
from headlong.models import operations as op

# The draft then crosses the first boundary between attention's splits.
_PROMPT, _DRAFTED = 254, 3
_SOURCE, _NEIGHBOUR = 21, 7
# Of the root mean square of the logits. The lower precisions round otherwise on each back end.
_FULL_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.1
_SAMPLERS = (1.5, 0, 1.0, 0.0), (3.0, 20, 0.9, 0.0), (2.0, 0, 0.8, 0.001)


def is_batch_invariant(backend: Backend, longest: int) -> bool:
    """One row at a time, against a prefill and a tree in one pass beside another sequence."""
    rng, slots, vocabulary = random.Random(0), SlotAllocator(), range(backend.vocabulary_size)
    length = max(1, min(_PROMPT, longest - _DRAFTED))
    prompt, drafted = (rng.choices(vocabulary, k=n) for n in (length, min(_DRAFTED, longest - 1)))
    source, neighbour = (rng.choices(vocabulary, k=min(n, longest)) for n in (_SOURCE, _NEIGHBOUR))
    with ExitStack() as stack:
        plain, beside, drafting = (stack.enter_context(_open(backend, slots)) for _ in range(3))
        if encoder := backend.encoder:
            encoder.run([_encoder_rows(backend, plain, source)])
            pairs = (beside, neighbour), (drafting, source)
            encoder.run([_encoder_rows(backend, *pair) for pair in pairs])
        expected = []
        for tokens in (prompt[:-1], *([token] for token in prompt[-1:] + drafted)):
            if tokens:
                expected.append(_summary(backend.decoder.run([plain.rows(tokens)])[0], 0))
                plain.accept()
        # Each token stands behind a wrong sibling, and so away from its own position.
        nodes = [token for right in drafted for token in (prompt[0], right)]
        parents = [max(ROOT, node - node % 2 - 1) for node in range(len(nodes))]
        tree = Draft(nodes, parents, [Origin.MODEL] * len(nodes))
        _, scores = backend.decoder.run([beside.rows(neighbour), drafting.rows(prompt, tree)])
        found = [_summary(scores, row) for row in range(0, len(nodes) + 1, 2)]
        if drafted:
            # A recurrent layer goes on from what it recorded of the accepted rows.
            drafting.accept(range(1, len(nodes) - 1, 2))
            found.append(_summary(backend.decoder.run([drafting.rows(drafted[-1:])])[0], 0))
            expected.append(expected[-1])
    return found == expected[-len(found) :]


def selects_as_the_host(backend: Backend) -> bool:
    """Whether the LM head's own ranking and sampling agree with its logits."""
    with _open(backend, SlotAllocator()) as sequence:
        (scores,) = backend.decoder.run([_own_source(sequence.rows([0]))])
        logits = scores.logits(0)
    processors = _penalty(np.argsort(-logits, kind="stable")[:3].tolist())
    edited = logits.copy()
    processors.apply(edited, ())
    samplers = [_native.NativeSampler(*settings, seed) for seed, settings in enumerate(_SAMPLERS)]
    return (
        [logit for _, logit in scores.top(0, 5)] == np.sort(logits)[::-1][:5].tolist()
        and scores.best(0) == logits.argmax()
        and abs(scores.log_sum_exp(0) - np.logaddexp.reduce(logits.astype(np.float64))) < 1e-3
        and all(
            scores.sample(0, sampler, processors, ()) in (-1, sampler.sample(edited, 0))
            for sampler in samplers
        )
    )


def computes_alike(
    executors: Sequence[Executor],
    architecture: op.Architecture,
    precision: Precision,
    cache_precision: CachePrecision = "full",
) -> bool:
    """Whether two executors agree on one block of each kind that the decoder has."""
    error = relative_error(executors, architecture, precision, cache_precision)
    return error < (
        _FULL_TOLERANCE if precision == cache_precision == "full" else _ROUNDED_TOLERANCE
    )


def relative_error(
    executors: Sequence[Executor],
    architecture: op.Architecture,
    precision: Precision,
    cache_precision: CachePrecision = "full",
) -> float:
    cut, results = abridged(architecture), list[Floats]()
    for executor in executors:
        backend = assemble(executor, cut, precision, cache_precision)
        count = min(_SOURCE, architecture.positions or _SOURCE)
        tokens = random.Random(0).choices(range(backend.vocabulary_size), k=count)
        with _open(backend, SlotAllocator()) as sequence:
            rows = _own_source(replace(sequence.rows(tokens), outputs=count))
            (scores,) = backend.decoder.run([rows])
            results.append(np.array([scores.logits(row) for row in range(count)]))
    found, expected = results
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) + 1e-30))


def _open(backend: Backend, slots: SlotAllocator) -> closing[CachedSequence]:
    return closing(CachedSequence(backend.decoder, slots, PrefixCache(slots, 0)))


def _encoder_rows(backend: Backend, sequence: CachedSequence, tokens: list[int]) -> SequenceRows:
    """An encoder of audio gets noise, which the tokens seed."""
    assert backend.encoder is not None
    if backend.audio is None:
        return sequence.encoder_rows(backend.encoder, tokens)
    shape = min(len(tokens), backend.audio.input.positions), backend.audio.width
    rows = sequence.encoder_rows(backend.encoder, [GIVEN] * shape[0])
    return replace(rows, vectors=np.random.default_rng(tokens).random(shape, np.float32))


def _own_source(rows: SequenceRows) -> SequenceRows:
    """Cross-attention reads the rows' own keys, so that no encoder need run."""
    return replace(rows, source=rows.table)


def _summary(scores: Scores, row: int) -> object:
    return scores.logits(row).tobytes(), scores.log_sum_exp(row), scores.best(row)


def _penalty(prompt: Sequence[int]) -> _native.LogitsProcessors:
    return _native.LogitsProcessors(
        prompt=prompt,
        input=(),
        logit_bias=(),
        encoder_repetition_penalty=1,
        repetition_penalty=2,
        presence_penalty=0,
        frequency_penalty=0,
        no_repeat_ngram_size=0,
        encoder_no_repeat_ngram_size=0,
        bad_words_ids=(),
        eos_token_id=(),
        min_new_tokens=0,
        max_new_tokens=1,
        forced_bos_token_id=(),
        forced_eos_token_id=(),
        suppress_tokens=prompt[:1],
    )
