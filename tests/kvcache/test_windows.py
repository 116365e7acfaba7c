"""Sliding layers free their older keys, and every answer stays that of a cache that frees none."""

import random
from unittest import mock

import numpy as np
import pytest
import tiny
from support import answer_of, reference_logits, scheduler_of

import headlong
from headlong.kvcache import windows
from headlong.kvcache.windows import SlidingWindows, WindowState
from headlong.training.recording import PromptRow, Recorded, record

OPTIONS = {"max_new_tokens": 12, "eos_token_id": [], "logprobs": 1}


def text(length, seed=0):
    return random.Random(seed).choices(range(2, 300), k=length)


def cache_of(model):
    return scheduler_of(model).backend.variants.decoder.cache.storage


@pytest.fixture
def narrow(monkeypatch):
    for name, value in {"_MARGIN": 20, "_HEAD": 50, "_STEP": 4}.items():
        monkeypatch.setattr(windows, name, value)


@pytest.fixture
def keeping(checkpoint):
    def load(kind):
        with mock.patch("headlong.backends.cache_programs._windows", return_value={}):
            return headlong.load(checkpoint(kind), context_length=10**4, reuse_prefixes=False)

    return load


@pytest.mark.parametrize(("reuses", "most"), [(False, 1280), (True, 4096)])
def test_a_long_prompt_takes_no_more_memory_than_a_shorter_one(checkpoint, keeping, reuses, most):
    model = headlong.load(checkpoint("mistral"), context_length=10**4, reuse_prefixes=reuses)
    whole = keeping("mistral")
    found, expected = (one.generate(text(9000), **OPTIONS) for one in (model, whole))
    assert answer_of(found) == answer_of(expected)
    assert cache_of(model).bytes <= most * cache_of(model).slot_bytes < cache_of(whole).bytes / 2


def test_a_long_answer_frees_keys_too(checkpoint):
    model = headlong.load(checkpoint("mistral"), reuse_prefixes=False)
    result = model.generate([7], **OPTIONS | {"max_new_tokens": 1500}, temperature=1, seed=0)
    assert cache_of(model).bytes == 768 * cache_of(model).slot_bytes
    logits = reference_logits(tiny.build_model("mistral"), [], [7, *result.token_ids[:-1]])[-1]
    expected = logits[result.token_ids[-1]] - np.logaddexp.reduce(logits)
    assert result.logprobs[-1].logprob == pytest.approx(expected, abs=1e-3)


@pytest.mark.usefixtures("narrow")
@pytest.mark.parametrize("kind", ["mistral", "gemma3", "gemma4", "gpt-oss"])
def test_later_prompts_find_the_windows_that_they_are_likely_to_need(checkpoint, keeping, kind):
    model, whole, first = headlong.load(checkpoint(kind)), keeping(kind), text(1200)

    def reused(prompt):
        result = model.generate(prompt, **OPTIONS | {"max_new_tokens": 90})
        expected = whole.generate(prompt, draft="none", **OPTIONS | {"max_new_tokens": 90})
        assert answer_of(result) == answer_of(expected)
        return result.stats.reused_tokens, result.token_ids

    _, answer = reused(first)
    assert reused([*first, *answer, 5, 6])[0] == len(first) + 89  # The next turn.
    first = text(1200, 1)
    reused(first)
    assert reused([*first[:-15], 301, 302])[0] == len(first) - 15  # Another question.
    assert reused([*first[:40], 303, 304])[0] == 40  # The same system prompt.
    # Where prompts part in the middle, the window is gone, and is kept from then on.
    assert reused([*first[:300], 305, *text(900, 2)])[0] == 50
    assert reused([*first[:300], 306, 307])[0] == 300


@pytest.mark.usefixtures("narrow")
@pytest.mark.parametrize("seed", range(3))
def test_batches_of_overlapping_prompts_get_the_answers_of_a_whole_cache(checkpoint, keeping, seed):
    rng, model = random.Random(seed), headlong.load(checkpoint("gemma3"), prefix_cache_mb=2)
    scheduler_of(model).prefill_rows = 64, 32
    prompts, whole = [text(400, seed)], keeping("gemma3")
    for _ in range(4):
        batch = [
            rng.choice(prompts)[: rng.randrange(1, 500)] + text(rng.randrange(200), rng.random())
            for _ in range(3)
        ]
        options = OPTIONS | rng.choice([{"draft": "model"}, {"num_beams": 2}, {"draft": "copy"}])
        found, expected = (one.generate_batch(batch, **options) for one in (model, whole))
        assert [*map(answer_of, found)] == [*map(answer_of, expected)]
        prompts += batch


@pytest.mark.usefixtures("narrow")
def test_a_slot_is_forgotten_once_its_last_holder_lets_go():
    forgotten = []
    state = WindowState(SlidingWindows(8, forgotten.extend))
    state.commit(range(100, 150))
    branch = state.branch(10)
    state.slide(None)
    assert forgotten == [*range(110, 122)]
    assert [state.reusable(length) for length in (50, 30, 29, 5)] == [50, 30, 0, 0]
    with pytest.raises(ValueError, match="freed"):
        state.roll_back(29)
    for one in (branch, state, state):
        one.release()
    assert sorted(forgotten) == [*range(100, 150)]


def test_rows_that_are_run_again_still_have_their_windows(checkpoint, keeping):
    model = headlong.load(checkpoint("gpt-oss"), reuse_prefixes=False)
    options = OPTIONS | {"approximation": "specpv:blocks=4,sink=1,recent=2", "max_new_tokens": 150}
    found, expected = (one.generate(text(600), **options) for one in (model, keeping("gpt-oss")))
    assert answer_of(found) == answer_of(expected)


@pytest.mark.usefixtures("narrow")
def test_training_records_every_key(checkpoint):
    runner = headlong.load(checkpoint("mistral"))._runner

    def prepare(row, drafter):
        return runner.prepare(row.prompt, OPTIONS | {"max_new_tokens": 90}, drafter)

    ((_, example),) = record(runner, [PromptRow(1, text(600))], prepare, Recorded([0]))
    assert example.kv[0].flatten(1).any(1).tolist() == [True] * 689
