"""A back end that implements only `Executor` gets all that the native one has."""

import random
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import psutil
import pytest
from backends.numpy_executor import NumpyExecutor
from support import open_sequence, random_tree, run_rows, scheduler_of
from tiny import VOCABULARY

import headlong
from headlong.api import placement, trained
from headlong.backends.draft_heads import build_draft_heads
from headlong.backends.quantized import QuantizedRunner

PROMPT = "the quick brown fox"
GREEDY = {"min_new_tokens": 20, "max_new_tokens": 20, "logprobs": 1}


def native_and_numpy(folder):
    with mock.patch.object(placement, "NativeExecutor", return_value=NumpyExecutor()):
        numpy = headlong.load(folder)
    assert isinstance(numpy._placement.executor, NumpyExecutor)
    return headlong.load(folder, threads=2), numpy


def assert_same_answer(ours, theirs):
    assert ours.token_ids == theirs.token_ids
    logprobs = ([one.logprob for one in result.logprobs] for result in (ours, theirs))
    np.testing.assert_allclose(*logprobs, atol=2e-4)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_it_generates_and_drafts_with_its_quantized_copy(checkpoint, kind):
    native, numpy = native_and_numpy(checkpoint(kind))
    expected = native.generate(PROMPT, draft="none", **GREEDY)
    assert_same_answer(numpy.generate(PROMPT, draft="none", **GREEDY), expected)
    with mock.patch.object(
        QuantizedRunner, "run", autospec=True, side_effect=QuantizedRunner.run
    ) as run:
        drafted = numpy.generate(PROMPT, draft="svip:model=int8,entropy=100,length=4", **GREEDY)
    assert_same_answer(drafted, expected)
    assert run.called
    assert drafted.stats.passes < expected.stats.passes / 2


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("drafter", ["block", "hybrid"])
def test_it_runs_a_drafter_that_was_trained_on_the_native_engine(
    checkpoint, drafter_for, kind, drafter, rounds, monkeypatch
):
    # The two back ends quantize differently, so only at full precision are their drafts the same.
    monkeypatch.setattr(trained, "build_draft_heads", partial(build_draft_heads, precision="full"))
    draft = f"trained:model={drafter_for(checkpoint(kind), drafter, 40)},shape=chain"
    native, numpy = (
        [list(one.tokens) for _, one in rounds(model, PROMPT, draft=draft)]
        for model in native_and_numpy(checkpoint(kind))
    )
    assert numpy == native
    assert sum(map(len, numpy)) > 10


def outputs_of(model):
    """Of two sequences in one pass, each with a cached prefix, a prefill and a tree."""
    rng, variants, found = random.Random(0), scheduler_of(model).backend.variants, []
    with ExitStack() as stack:
        batch = []
        for length in (40, 9):
            tokens = [rng.randrange(VOCABULARY) for _ in range(length)]
            sequence = stack.enter_context(closing(open_sequence(model, tokens)))
            run_rows(sequence.rows(tokens[:-3], scored=False))
            sequence.accept()
            batch.append(sequence.rows(tokens[-3:], random_tree(rng, 6, VOCABULARY)))
        for scores in variants.layerwise.run(batch):
            assert len(scores.rows) == 7 * (variants.block_layers[-1] + 1)
            found.append([variants.hidden_state(scores, row) for row in scores.rows])
        attending = [replace(rows, runner=variants.attending) for rows in batch]
        for scores in variants.attending.run(attending):
            found.append(variants.attention(scores))
            np.testing.assert_allclose(found[-1].sum(axis=1), np.ones(7), rtol=1e-5)
        return [*found, *run_rows(*attending), variants.read_kv(1, batch[0].table)]


@pytest.mark.parametrize("kind", ["llama", "t5", "gemma3", "bart"])
def test_hidden_states_attention_and_kv_are_the_native_engines(checkpoint, kind):
    native, numpy = map(outputs_of, native_and_numpy(checkpoint(kind)))
    for ours, theirs in zip(numpy, native, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def test_native_programs_that_are_kept_hold_no_activations(checkpoint):
    # One thread, since the copies of the rows all write the same slots.
    llama = headlong.load(checkpoint(), threads=1)
    variants, process = scheduler_of(llama).backend.variants, psutil.Process()
    with closing(open_sequence(llama, [])) as sequence:
        batch = [sequence.rows([5] * 20, scored=False)] * 2000
        batch[0].runner.run(batch)
        runners = [variants.skipping(frozenset({0, block})) for block in range(4)]
        before = process.memory_info().rss
        for runner in runners:
            runner.run(batch)
        one_buffer = 20 * 2000 * variants.embeddings([5]).nbytes
        assert process.memory_info().rss - before < 2 * one_buffer
