"""Ranking and sampling on the device, against the host's."""

import gumbel
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from headlong.backends.triton.kernels.sampling import gumbel_noise
from headlong.backends.triton.plans import launch
from headlong.core import _native
from headlong.core.batch import RowSampling
from headlong.models import operations as op

SIZE = 700
PLAIN = {
    **dict.fromkeys(["prompt", "input", "logit_bias", "bad_words_ids", "eos_token_id"], ()),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "suppress_tokens"], ()),
    **dict.fromkeys(["encoder_repetition_penalty", "repetition_penalty"], 1),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "min_new_tokens"], 0),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    "max_new_tokens": 100,
}


def processors(**settings):
    return _native.LogitsProcessors(**PLAIN | settings)


def head_of(executor, logits, wanted=None):
    """A head that has prepared these rows of logits, and which of them are finite."""
    matrix = executor.pack([np.ascontiguousarray(logits.T)], False, "full", None)
    head = executor.lm_head(matrix, op.Projection(()))
    with executor.device.running():
        hidden = executor.device.tensor(np.eye(len(logits), dtype=np.float32))
    return head, hidden, head.prepare_sampled(hidden, wanted or {})


def random_logits(rows, size=SIZE):
    return np.random.default_rng(0).standard_normal((rows, size), np.float32) * 2


def test_ranking_gives_ties_to_the_lowest_id(executor):
    logits = random_logits(3, 2200).round()
    logits[1], logits[2] = -abs(logits[1]), logits[2] - 1000
    head, hidden, finite = head_of(executor, logits)
    assert finite == [True] * 3
    for row, values in enumerate(logits):
        order = np.argsort(-values, kind="stable")
        assert (head.logits(row) == values).all()
        assert head.best(row) == order[0]
        for count in (0, 1, 20, 300, 5000):
            assert head.top(row, count) == [(token, values[token]) for token in order[:count]]
        total = np.logaddexp.reduce(values.astype(np.float64))
        assert head.log_sum_exp(row) == pytest.approx(total, abs=1e-5)
    assert head.logits_of(hidden, 2, [2199, 0, 7]) == logits[2, [2199, 0, 7]].tolist()
    assert head.best(0) == logits[0].argmax()


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_it_tells_of_a_logit_that_is_not_finite(executor, fault):
    matrix = executor.pack([random_logits(200, 4)], False, "bfloat16", None)
    bias = np.zeros(200, np.float32)
    with executor.device.running():
        hidden = executor.device.tensor(np.float32([[1, 2, 3, 4], [1, fault, 3, 4]]))
    assert executor.lm_head(matrix, op.Projection(())).prepare(hidden) == [True, False]
    bias[170] = fault
    assert executor.lm_head(matrix, op.Projection((), None, bias)).prepare(hidden) == [False] * 2


def test_soft_capped_logits(executor):
    weights, hidden = random_logits(200, 4), np.float32([[1, 2, 3, 4]])
    capped = op.Projection((), activation="tanh", scale=30.0)
    head = executor.lm_head(executor.pack([weights / 8], False, "full", None), capped)
    with executor.device.running():
        on_device = executor.device.tensor(hidden)
    head.prepare(on_device)
    np.testing.assert_allclose(head.logits(0), 30 * np.tanh(weights @ hidden[0] / 8), atol=2e-5)
    assert head.logits_of(on_device, 0, [7]) == [head.logits(0)[7]]


@triton.jit
def _noise(key, out, size: tl.constexpr):
    token = tl.arange(0, size)
    tl.store(out + token, gumbel_noise(tl.load(key).to(tl.uint64), token))


def test_the_noise_is_the_hosts_even_in_its_tail(executor):
    key = gumbel.scramble(np.uint64([(5 + gumbel.GOLDEN) % 2**64]))
    key = gumbel.scramble(key + np.uint64(gumbel.GOLDEN))
    with (device := executor.device).running():
        out = torch.empty(2**12, device=device.where)
        launch(_noise, 1, key=device.tensor(key.view(np.int64)), out=out, size=len(out)).run()
    expected = gumbel.gumbel_noise(5, 0, np.arange(len(out)))
    assert expected.max() > 7
    np.testing.assert_allclose(executor.to_host(out), expected, rtol=0, atol=4e-6)


SAMPLERS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (3, 0, 1, 0.3),
    (2, 0, 0.1, 0),
    (1.5, 0, 0.9, 0.01),
    (5, 0, 0, 0),
    (4, 6, 1, 0),
    (4, 12, 0.5, 0),
    (2, 5000, 0.7, 0),
    (1e-300, 0, 0.9, 0),
    (1e300, 3, 1, 0),
]


def test_each_row_is_sampled_as_on_the_host(executor):
    settings, plain = SAMPLERS * 3, processors()
    logits = random_logits(len(settings))
    wanted = {
        row: RowSampling(
            _native.NativeSampler(*one, 2**64 - 1 - row * 3**31), plain, (1,) * row, (2,)
        )
        for row, one in enumerate(settings)
    }
    head, _, _ = head_of(executor, logits, wanted)
    found = [head.sample(row, *one[:2], one.tokens) for row, one in wanted.items()]
    assert found == [one.sampler.sample(logits[row], row + 1) for row, one in wanted.items()]
    assert sum(found != logits.argmax(1)) > len(found) / 2


def test_the_processors_edit_the_logits_as_on_the_host(executor):
    logits = random_logits(1)
    best = np.argsort(-logits[0]).tolist()
    cases = [
        processors(suppress_tokens=[*best[:3], SIZE + 5]),
        processors(
            logit_bias=[(best[-1], 9.0)], prompt=best[:400] + best[-1:], repetition_penalty=1.3
        ),
        processors(input=best[9:30], encoder_repetition_penalty=2.0, frequency_penalty=0.7),
        processors(presence_penalty=-1.0, no_repeat_ngram_size=1, prompt=best[2:4] * 5),
        processors(max_new_tokens=4, forced_eos_token_id=[17]),
        processors(max_new_tokens=4, forced_eos_token_id=[17], suppress_tokens=[17]),
    ]
    head, _, _ = head_of(executor, logits)
    answer, sampler = [best[0], best[10], best[10]], _native.NativeSampler(0.5, 0, 1, 0, 3)
    for case in cases:
        edited = logits[0].copy()
        case.apply(edited, answer)
        assert head.sample(0, sampler, case, answer) == sampler.sample(edited, len(answer))
        with executor.device.running():
            on_device = head._logits("edited", 1)[0, :SIZE]
        np.testing.assert_allclose(executor.to_host(on_device), edited, rtol=1e-6)
    assert (head.logits(0) == logits[0]).all()


def test_a_sample_serves_only_the_answer_that_it_was_drawn_for(executor):
    logits, plain = random_logits(1), processors()
    sampler = _native.NativeSampler(9, 0, 1, 0, 1)
    head, _, _ = head_of(executor, logits, {0: RowSampling(sampler, plain, (), (4,))})
    expected = [sampler.sample(logits[0], position) for position in (2, 1)]
    assert [head.sample(0, sampler, plain, answer) for answer in ([4, 4], [4])] == expected
    assert len(set(expected)) == 2


def test_a_huge_top_k_is_left_to_the_host(executor):
    head, _, _ = head_of(executor, random_logits(1, 1100))
    assert head.sample(0, _native.NativeSampler(1, 1050, 1, 0, 1), processors(), ()) == -1
