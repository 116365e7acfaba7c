"""A row's logits do not depend on the other rows, the threads, or where its keys are stored."""

import functools
import os
import random

import numpy as np
import pytest
import torch
from support import (
    CHAT,
    FLAN,
    chain_logits,
    open_sequence,
    path_to,
    random_tree,
    run_rows,
    scheduler_of,
    stepwise_logits,
)
from tiny import VOCABULARY

import headlong
from headlong.backends import packing
from headlong.core import _native
from headlong.core.draft import ROOT

# The architecture, its weights' type, and the precision.
MODELS = [
    ("llama", "bfloat16", "full"),
    ("llama-biased", "float16", "full"),
    ("llama-wide-heads", "float32", "full"),
    ("t5", "float32", "full"),
    ("mistral", "float32", "full"),
    ("gemma3", "bfloat16", "full"),
    ("bart", "float16", "full"),
    ("llama-biased", "float32", "bfloat16"),
    ("t5", "float32", "int8"),
    ("llama-biased", "float16", "int4"),
    ("gemma4", "bfloat16", "full"),
    ("gpt-oss", "float32", "int8"),
    ("qwen3.5-moe", "float32", "full"),
    ("granite-mamba", "float16", "full"),
]


@pytest.fixture(params=_native.kernel_sets(), autouse=True)
def _kernels(request, monkeypatch):
    monkeypatch.setenv("HEADLONG_KERNELS", request.param)


@pytest.fixture(params=MODELS, ids="-".join)
def load(request, checkpoint):
    kind, dtype, precision = request.param
    return functools.partial(headlong.load, checkpoint(kind, dtype), precision=precision)


def tokens(rng, count):
    return [rng.randrange(VOCABULARY) for _ in range(count)]


def assert_same_bits(ours, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(ours.view(np.uint32), expected.view(np.uint32))


def test_chains_of_every_length_on_any_thread_count(load):
    rng = random.Random(1)
    source, text = tokens(rng, 37), tokens(rng, 200)
    expected = stepwise_logits(load(threads=1), source, text)
    assert len(np.unique(expected.argmax(axis=1))) > 5
    for threads in (1, 2, 3, 7):
        model = load(threads=threads)
        for length in [*range(1, 34), 85, 200]:
            assert_same_bits(chain_logits(model, source, text[:length]), expected[:length])


@pytest.mark.parametrize("seed", range(3))
def test_batches_of_trees_with_rollback(load, seed):
    rng = random.Random(seed)
    model, alone = load(threads=seed + 1), load(threads=1)
    sources = [tokens(rng, rng.randint(1, 50)) for _ in range(3)]
    sequences = [open_sequence(model, source) for source in sources]
    # Rolled-back slots are used again, so each round scatters the keys further.
    for _ in range(3):
        certain = [tokens(rng, rng.choice([1, 1, 9, 30])) for _ in sequences]
        trees = [random_tree(rng, rng.randint(0, 24), VOCABULARY) for _ in sequences]
        batch = [s.rows(new, tree) for s, new, tree in zip(sequences, certain, trees, strict=True)]
        for index, logits in enumerate(run_rows(*batch)):
            sequence, tree = sequences[index], trees[index]
            for leaf in set(range(ROOT, len(tree))) - set(tree.parents):
                nodes = path_to(tree, leaf)
                text = [*sequence.tokens, *certain[index], *(tree.tokens[n] for n in nodes)]
                expected = stepwise_logits(alone, sources[index], text)[-len(nodes) - 1 :]
                assert_same_bits(logits[[0, *(node + 1 for node in nodes)]], expected)
            sequence.accept(path_to(tree, rng.randint(ROOT, len(tree) - 1)))


def test_encoders_in_one_batch(checkpoint):
    rng = random.Random(2)
    model = headlong.load(checkpoint("t5"))
    scheduler = scheduler_of(model)
    sources = [tokens(rng, length) for length in (1, 100, 17)]
    sequences = [scheduler.new_sequence() for _ in sources]
    encoder = scheduler.backend.encoder
    run_rows(*(s.encoder_rows(encoder, ids) for s, ids in zip(sequences, sources, strict=True)))
    for source, logits in zip(sources, run_rows(*(s.rows([0]) for s in sequences)), strict=True):
        assert_same_bits(logits, stepwise_logits(model, source, [0]))


@pytest.mark.parametrize("name", [CHAT, FLAN])
def test_real_models(name):
    """Only wide matrices are cut into several chunks for each thread, and into blocks of rows."""
    rng = random.Random(3)
    source, text = tokens(rng, 20), tokens(rng, 100)
    one, three = headlong.load(name, threads=1), headlong.load(name, threads=3)
    whole = chain_logits(three, source, text)
    assert_same_bits(whole[:6], stepwise_logits(one, source, text[:6]))
    assert_same_bits(whole[:29], chain_logits(one, source, text[:29]))


def test_storing_float32_as_bfloat16_changes_no_bit(checkpoint, tmp_path, monkeypatch):
    import transformers

    source = checkpoint("llama", "bfloat16")
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path)
    transformers.AutoModelForCausalLM.from_pretrained(source).float().save_pretrained(tmp_path)
    narrow = headlong.load(tmp_path)
    monkeypatch.setattr(packing, "narrowest", lambda stored: stored)
    wide = headlong.load(tmp_path)
    ratio = scheduler_of(wide).backend.pass_bytes / scheduler_of(narrow).backend.pass_bytes
    text = tokens(random.Random(4), 20)
    ours, expected = chain_logits(narrow, [], text), chain_logits(wide, [], text)
    if os.environ["HEADLONG_KERNELS"].startswith("amx"):
        # Only bfloat16 weights go to the tiles, which pad them further and sum in another order.
        assert 1.9 < ratio <= 2
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    else:
        assert ratio == 2
        assert_same_bits(ours, expected)


def test_another_library_s_floating_point_mode_does_not_show():
    weights = np.full((64, 16), 1e-30, np.float32)
    engine = _native.Engine(_native.kernel_sets()[0], 2)
    projection = _native.NativeProjection(
        engine.pack([weights], False), None, None, _native.Activation.none
    )
    head, subnormal_products = (
        _native.LMHeadKernel(engine, projection),
        np.full((1, 16), 1e-10, np.float32),
    )
    head.prepare(subnormal_products)
    expected = head.logits(0)
    torch.set_flush_denormal(True)
    try:
        head.prepare(subnormal_products)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(head.logits(0), expected)
    assert np.float32(1e-30) * np.float32(1e-10) > 0
