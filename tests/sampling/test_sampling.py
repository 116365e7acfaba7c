import numpy as np
import pytest
import torch
from gumbel import gumbel_noise
from seeds import over_seeds
from transformers.generation import logits_process

from headlong.sampling.sampler import Sampler

# The chi-squared distribution's upper 0.1% point, at 7 degrees of freedom.
CRITICAL = 24.3
LOGITS = np.array([1.0, 0.2, -0.5, 2.0, 0.0, 1.5, -1.0, 0.7], np.float32)


def misfit(tokens, temperature):
    expected = np.exp(LOGITS / temperature)
    expected *= len(tokens) / expected.sum()
    return ((np.bincount(tokens, minlength=len(LOGITS)) - expected) ** 2 / expected).sum()


def test_frequencies_fit_across_seeds_and_across_positions():
    by_seed = [Sampler(0.8, 0, 1.0, 0.0, seed).sample(LOGITS, 0) for seed in range(6000)]
    by_position = [Sampler(0.8, 0, 1.0, 0.0, 3).sample(LOGITS, at) for at in range(6000)]
    for tokens in (by_seed, by_position):
        assert misfit(tokens, 0.8) < CRITICAL < misfit(tokens, 1.0)


def test_neighbouring_seeds_do_not_replay_each_other():
    flat = np.zeros(1000, np.float32)
    texts = [
        [Sampler(1, 0, 1.0, 0.0, seed).sample(flat, at) for at in range(20)] for seed in (0, 1)
    ]
    assert len(set(texts[0]) & set(texts[1])) < 4


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [
        (5, 1.0, 0.0),
        (0, 0.6, 0.0),
        (0, 0.999, 0.0),
        (0, 1.0, 0.05),
        (40, 0.8, 0.2),
        (9999, 0.0, 0.0),
    ],
)
def test_filters_keep_what_transformers_keeps(top_k, top_p, min_p):
    logits = np.random.default_rng(0).normal(0, 2, 3000).astype(np.float32)
    scores = torch.tensor(logits)[None].double() / 1.3
    if top_k:
        scores = logits_process.TopKLogitsWarper(top_k)(None, scores)
    scores = logits_process.TopPLogitsWarper(top_p)(None, scores)
    scores = logits_process.MinPLogitsWarper(min_p)(None, scores)
    tokens, _ = Sampler(1.3, top_k, top_p, min_p, 0).candidates(logits)
    assert sorted(tokens) == scores[0].isfinite().nonzero().flatten().tolist()


@over_seeds(5)
def test_the_token_is_the_best_after_the_noise(seed):
    rng = np.random.default_rng(seed)
    for position in range(200):
        logits = rng.normal(rng.choice([0, -300]), rng.choice([0.01, 1, 8]), 700).astype(np.float32)
        logits[rng.integers(700, size=50)] = -np.inf
        filters = rng.choice([0, 0, 9]), rng.choice([1, 1, 0.7]), rng.choice([0, 0, 0.01])
        sampler = Sampler(rng.choice([1e-4, 0.3, 1, 50]), *filters, int(rng.integers(-9, 2**62)))
        tokens, scaled = sampler.candidates(logits)
        noisy = scaled + gumbel_noise(sampler.seed, position, tokens)
        assert sampler.sample(logits, position) == tokens[noisy.argmax()]


def test_ties_go_to_the_lowest_id():
    tokens, _ = Sampler(1, 2, 1.0, 0.0, 0).candidates(np.array([0, 3, 3, 3], np.float32))
    assert tokens.tolist() == [1, 2]


def test_a_vanishing_temperature_is_greedy():
    assert Sampler(5e-324, 0, 0.9, 0.1, -1).sample(LOGITS, 0) == 3


def test_without_a_seed_answers_differ(llama):
    texts = {llama.generate("the", temperature=2, max_new_tokens=12).text for _ in range(3)}
    assert len(texts) == 3


def test_presence_and_frequency_penalties_count_the_answer_alone(llama):
    from support import chain_logits

    prompt = [5, 6, 5, 6]
    answer = llama.generate(prompt, presence_penalty=1, frequency_penalty=-1.5, max_new_tokens=25)
    tokens = answer.token_ids
    for at, logits in enumerate(chain_logits(llama, [], prompt + tokens)[3:-1]):
        counts = np.bincount(tokens[:at], minlength=len(logits))
        assert tokens[at] == np.argmax(logits - (counts > 0) + 1.5 * counts)
    assert len(set(tokens)) < len(tokens)
