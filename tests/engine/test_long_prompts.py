"""The cache's precisions, the sparse drafting copy, and long inputs beside other requests."""

import os
import pty
import random
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from support import CHAT, answer_of, scheduler_of

import headlong
from headlong import HeadlongError
from headlong.api.info import inspect_model
from headlong.core.costs import CostCurve, KeyCosts
from headlong.speculative.draft_models import quantized

OPTIONS = {"max_new_tokens": 24, "eos_token_id": [], "logprobs": 1}


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 300), k=length)


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("cache", ["bfloat16", "int8"])
@pytest.mark.parametrize("kind", ["llama", "t5-gated", "gemma3", "lfm2", "phi3"])
def test_a_smaller_cache_is_a_close_model_in_which_drafts_change_no_bit(
    checkpoint, kind, cache, precision
):
    settings = {"precision": precision, "context_length": 400}
    whole = headlong.load(checkpoint(kind), **settings)
    small = headlong.load(checkpoint(kind), cache_precision=cache, **settings)
    prompt = text(250)
    plain = small.generate(prompt, draft="none", **OPTIONS)
    for draft in ("model:width=2", "auto"):
        found = small.generate(prompt, draft=draft, prediction=plain.text, **OPTIONS)
        assert answer_of(found) == answer_of(plain)
        assert found.stats.drafted or draft == "auto"
    ours, theirs = (
        [one.logprob for one in model.score(prompt, plain.token_ids)] for model in (small, whole)
    )
    assert ours != theirs
    assert np.abs(np.subtract(ours, theirs)).mean() < 0.05


def test_info_counts_the_caches_precision():
    def per_token(**options):
        return inspect_model(CHAT, device="cpu", **options).memory.kv_cache_per_token

    rows = 30 * 3 * 2
    assert per_token() == rows * 64 * 4
    assert per_token(cache_precision="bfloat16") == rows * 64 * 2
    assert per_token(cache_precision="int8") == rows * (64 + 4)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {"cache_precision": "int4"}, "cache_precision"),
        ("llama", {"cache_precision": "int8", "backend": "torch"}, "only on the native and Triton"),
        ("mamba", {"cache_precision": "bfloat16"}, "leave cache_precision out"),
    ],
)
def test_a_cache_precision_is_never_passed_over(checkpoint, kind, options, message):
    with pytest.raises(HeadlongError, match=message):
        headlong.load(checkpoint(kind), **options)


def test_over_a_long_cache_the_copy_reads_few_keys_and_still_finds_a_fact(chat):
    filler = "".join(f"Line {n}: the weather was mild, and the boats came in. " for n in range(70))
    fact = "The harbour master's password is violet-otter-4821-marble. "
    prompt, read = f"{filler}{fact}{filler}\nWhat is the harbour master's password?", []
    prompt = [
        {"role": "user", "content": prompt},
        {"role": "assistant", "content": "The harbour master's password is violet"},
    ]
    options = {"max_new_tokens": 10, "logprobs": 1, "continue_final_message": True}
    plain, run = chat.generate(prompt, draft="none", **options), quantized.QuantizedRunner.run

    def spy(runner, batch):
        read.extend((rows.table.attended, len(rows.table)) for rows in batch)
        return run(runner, batch)

    with mock.patch.object(quantized.QuantizedRunner, "run", spy):
        found = chat.generate(prompt, draft="model", **options)
    assert answer_of(found) == answer_of(plain)
    assert "otter-4821" in found.text
    assert found.stats.accepted >= 6
    assert read
    assert all(keys < 800 and length > 2000 for keys, length in read)


def test_costs_follow_the_length_at_once():
    target = CostCurve(1, 0.1, keys=KeyCosts(1 / 4000, 1 / 5000))
    copy, other = target.scaled(0.5, 0.5, max_keys=1000), target.scaled(0.5, 0.5)
    before = [curve.seconds(1) for curve in (target, copy, other)]
    target.attend(1, 8000)
    after = [curve.seconds(1) for curve in (target, copy, other)]
    assert np.divide(after, before) == pytest.approx([3, 1.5, 3], rel=0.02)


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("kind", ["t5-gated", "bart", "marian", "t5gemma"])
def test_an_encoder_in_pieces_gives_the_bits_of_one_pass(checkpoint, kind, precision):
    model, prompts = (
        headlong.load(checkpoint(kind), precision=precision),
        [text(90), text(70, 1), [5]],
    )
    whole = model.generate_batch(prompts, num_beams=1, **OPTIONS)
    scheduler, seen = scheduler_of(model), []
    scheduler.prefill_rows, scheduler.on_prefill = (16, 16), lambda *both: seen.append(both)
    pieces = model.generate_batch(prompts, num_beams=1, **OPTIONS)
    assert [*map(answer_of, pieces)] == [*map(answer_of, whole)]
    done = [done for done, total in seen if total == 90]
    assert (len(done) > 4, sorted(done), done[-1]) == (True, done, 90)


def test_other_requests_get_a_token_between_the_pieces_of_a_long_input(checkpoint):
    model = headlong.load(checkpoint("t5-gated"), context_length=3000)
    runner, scheduler, lengths = model._runner, scheduler_of(model), []
    short = runner.prepare([5, 6], OPTIONS | {"draft": "none"})
    scheduler.on_prefill = lambda *_: lengths.append(len(short.answer.tokens))
    scheduler.run_all([runner.prepare(text(2500), OPTIONS).job, short.job])
    assert len(lengths) > 4
    assert set(np.diff(lengths)) == {1}


@pytest.mark.parametrize(
    ("command", "is_terminal"), [("generate", True), ("chat", True), ("generate", False)]
)
def test_a_long_prefill_shows_its_progress_on_a_terminal_alone(command, is_terminal):
    reader, writer = pty.openpty() if is_terminal else os.pipe()
    arguments = [sys.executable, "-m", "headlong", command, CHAT, "--max-new-tokens", "1"]
    subprocess.run(
        arguments, input=b"one two " * 550, stdout=subprocess.PIPE, stderr=writer, check=True
    )
    shown = os.read(reader, 2**16).decode()
    os.close(reader), os.close(writer)
    assert ("Prefill: 1,024 of 1,1" in shown) == is_terminal
    assert ("Prefill" in shown) == is_terminal
    assert ("   \r" in shown.rpartition("Prefill")[2]) == is_terminal
