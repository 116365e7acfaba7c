"""Rounded weights: their error, their products against numpy, and their cost on real models."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support import CHAT, FLAN, T5, answer_of, chain_logits, request_for, scheduler_of

import headlong
from headlong.backends.smoothing import smoothing_factors
from headlong.core import _native

GROUP = 32
ROUND_ACTIVATIONS = {"avx512_bf16", "amx", "amx_model", "neon_i8mm"}


@pytest.fixture(params=_native.kernel_sets())
def kernels(request):
    return request.param


def multiplier(kernels, weights, precision, factors=None):
    engine = _native.Engine(kernels, 2)
    matrix = engine.pack([weights], False, _native.Precision[precision], factors)
    head = _native.LMHeadKernel(
        engine, _native.NativeProjection(matrix, None, None, _native.Activation.none)
    )

    def multiply(rows):
        head.prepare(np.ascontiguousarray(rows, np.float32))
        return np.array([head.logits(row) for row in range(len(rows))])

    return multiply


def largest_in_group(values):
    starts = np.arange(0, values.shape[1], GROUP)
    largest = np.maximum.reduceat(np.abs(values), starts, axis=1)
    return np.repeat(largest, GROUP, axis=1)[:, : values.shape[1]]


def uneven(rng, rows, columns):
    sizes = np.exp(rng.normal(0, 2, (rows, 1)) + rng.normal(0, 1, (1, columns)))
    return (rng.normal(size=(rows, columns)) * sizes).astype(np.float32)


@pytest.mark.parametrize("inputs", [7, 48, 75, 256])
@pytest.mark.parametrize(
    ("precision", "worst", "top"), [("int8", 0.51 / 127, 127 * 256), ("int4", 0.25, 127)]
)
def test_integer_products(kernels, precision, worst, top, inputs):
    rng = np.random.default_rng(inputs)
    weights, rows = uneven(rng, 71, inputs), uneven(rng, 19, inputs)
    weights[3], weights[5, :GROUP], rows[2] = 0, 0, 0
    multiply = multiplier(kernels, weights, precision)
    held = multiply(np.eye(inputs)).T
    assert (np.abs(held - weights) <= worst * largest_in_group(weights)).all()

    step = np.maximum(largest_in_group(rows), 1e-30).astype(np.float64) / top
    expected = (np.round(rows / step) * step) @ held.T
    slack = 1e-4 * (largest_in_group(rows) @ np.abs(held.T))
    assert (np.abs(multiply(rows) - expected) <= slack).all()


def test_four_bits_beat_rounding_to_the_largest_weight(kernels):
    weights = np.random.default_rng(0).normal(size=(64, 128)).astype(np.float32)
    held = multiplier(kernels, weights, "int4")(np.eye(128)).T
    step = largest_in_group(weights) / 7
    plain = np.round(weights / step) * step
    assert np.square(held - weights).sum() < 0.8 * np.square(plain - weights).sum()


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_largest_sums_do_not_overflow(kernels, precision):
    signs = np.array([[1], [-1]], np.float32)
    weights = np.concatenate([signs * np.ones(64, np.float32)] * 2)
    weights[2:, ::GROUP] *= -8 / 7
    rows = signs * np.ones(64, np.float32)
    ours = multiplier(kernels, weights, precision)(rows)
    np.testing.assert_allclose(ours, rows @ weights.T, rtol=0.01)


def test_bfloat16_products(kernels):
    def rounded(values):
        return torch.tensor(values).bfloat16().double().numpy()

    rng = np.random.default_rng(1)
    weights, rows = uneven(rng, 71, 75), uneven(rng, 19, 75)
    read = rounded(rows) if kernels in ROUND_ACTIVATIONS else rows
    error = multiplier(kernels, weights, "bfloat16")(rows) - read @ rounded(weights).T
    assert (np.abs(error) <= 1e-5 * (np.abs(rows) @ np.abs(weights.T))).all()


def test_balancing_protects_the_neighbours_of_a_large_input(kernels):
    rng = np.random.default_rng(2)
    weights, rows = (rng.normal(size=(64, 96)).astype(np.float32) for _ in range(2))
    weights[:, ::GROUP] *= 30
    rows[:, ::GROUP] /= 30

    def error(factors):
        return np.std(multiplier(kernels, weights, "int8", factors)(rows) - rows @ weights.T)

    assert error(smoothing_factors([weights], None)) < error(None) / 3


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_rounding_does_not_hide_damage(folder, precision, poison, kernels, monkeypatch):
    monkeypatch.setenv("HEADLONG_KERNELS", kernels)
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.self_attn.o_proj.weight"][2, 5] = poison
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(headlong.HeadlongError, match="not finite"):
        headlong.load(folder, precision=precision).generate([5, 6, 7])


def log_softmax(logits):
    return torch.tensor(logits).double().log_softmax(1).numpy()


STORY = (
    "The ferry leaves the harbour at six, long before the bakery opens. Most of the passengers "
    "work in the city, and they sleep or read until the first towers rise out of the haze. In "
    "winter the crossing can take two hours, and the captain sometimes turns back."
)


@pytest.mark.parametrize(
    ("name", "prompt", "most_divergence"),
    [
        (T5, f"translate English to German: {STORY}", {"int8": 0.001, "int4": 0.06}),
        (FLAN, f"translate English to French: {STORY}", {"int8": 0.001, "int4": 0.1}),
        (CHAT, "Describe how bread is made.", {"int8": 0.003, "int4": 0.35}),
    ],
)
def test_real_models(real, name, prompt, most_divergence):
    full = real(name)
    request = request_for(full, prompt)
    answer = full.generate(prompt, max_new_tokens=64).token_ids
    text, first = [*request.prompt, *answer[:-1]], len(request.prompt) - 1
    expected = log_softmax(chain_logits(full, request.input, text)[first:])
    for precision, bound in most_divergence.items():
        model = headlong.load(name, precision=precision)
        assert scheduler_of(model).backend.pass_bytes < 0.55 * scheduler_of(full).backend.pass_bytes
        found = log_softmax(chain_logits(model, request.input, text)[first:])
        assert 0 < (np.exp(expected) * (expected - found)).sum(axis=1).mean() < bound

        options = {"max_new_tokens": 48, "logprobs": 2}
        plain = model.generate(prompt, draft="none", **options)
        drafted = model.generate(prompt, draft="copy", prediction=plain.text, **options)
        assert answer_of(drafted) == answer_of(plain)
        assert drafted.stats.passes < plain.stats.passes / 2
