"""Each guide against its rule, written out plainly."""

import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
from naive import PROMPT, Naive, ids, letters
from tiny import END, VOCABULARY, save_checkpoint

import headlong
from headlong.search.guides.repetition import STOP_WORDS


@pytest.fixture
def naive(checkpoint):
    return Naive(checkpoint(), limit=24)


@pytest.fixture
def small(weaker):
    return Naive(weaker)


@pytest.fixture
def check(llama, naive):
    """The guide gives the answer of these logits, which is not the answer without it."""

    def compare(guide, logits, seed=None, **options):
        options |= {"temperature": int(seed is not None), "seed": seed, "max_new_tokens": 24}
        expected = naive.write(seed=seed, logits=logits)
        assert ids(llama.generate(PROMPT, guides=guide, **options)) == expected
        assert expected != naive.write(seed=seed)

    return compare


def among(tokens, values):
    logits = np.full(VOCABULARY, -np.inf)
    logits[list(tokens)] = values
    return logits


def best(logits, count):
    return np.argsort(-logits)[:count].tolist()


def contrasted(naive, small):
    def logits(path):
        big = naive.logprobs(path)
        plausible = np.exp(big) >= 0.1 * np.exp(big).max()
        return np.where(plausible, 1.5 * big - 0.5 * small.logprobs(path), -np.inf)

    return logits


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("draft", ["none", "scd"])
def test_contrastive(check, naive, small, weaker, seed, draft):
    check(f"contrastive:model={weaker}", contrasted(naive, small), seed, draft=draft)


def test_the_amateurs_drafts_pass_the_ratio_test_against_the_contrast(llama, naive, checkpoint):
    twin = checkpoint("llama", "bfloat16")
    prompt, runs = naive.prompt[-1:], 400
    naive.prompt = prompt
    shares = torch.tensor(contrasted(naive, Naive(twin, prompt))(())).softmax(0).numpy()
    options = {"draft": "scd", "verifier": "rejection", "temperature": 1, "max_new_tokens": 2}
    results = [
        llama.generate(prompt, guides=f"contrastive:model={twin}", seed=seed, **options)
        for seed in range(runs)
    ]
    drawn = Counter(result.token_ids[0] for result in results)
    assert all(shares[token] for token in drawn)
    expected = runs * shares[shares > 0]
    observed = np.array([drawn[token] for token in np.flatnonzero(shares)])
    assert ((observed - expected) ** 2 / expected).sum() < len(expected) + 4 * math.sqrt(
        2 * len(expected)
    )
    assert 0 < sum(result.stats.accepted for result in results) < runs


@pytest.mark.parametrize(
    ("options", "misled"),
    [({}, f"No, never.\n\n{PROMPT}"), ({"instruction": "cat sat"}, "the No, never. on the mat")],
)
def test_instructive(check, naive, checkpoint, options, misled):
    noisy = Naive(checkpoint(), misled)
    guide = {"name": "instructive", "noise": "No, never.", **options}
    check(guide, lambda path: naive.logprobs(path) - 0.3 * noisy.logprobs(path))


@pytest.mark.parametrize("k", [0.3, 0.6])
def test_anchored_spends_its_budget_and_no_more(check, naive, small, weaker, checkpoint, k):
    first, *rest = naive.prompt
    steps = [Naive(folder, [first]).steps(tuple(rest)) for folder in (checkpoint(), weaker)]
    debt, spent = np.sort(np.maximum(np.subtract(*steps), 0))[-5:].mean(), []

    def logits(path):
        safe, risky = torch.tensor(small.logprobs(path)), torch.tensor(naive.logprobs(path))
        weights = torch.linspace(0, 1, 4001, dtype=torch.float64)[:, None]
        mixtures = ((1 - weights) * safe + weights * risky).log_softmax(-1)
        divergences = (mixtures.exp() * (mixtures - safe)).sum(-1)
        allowed = max(0, (len(path) + 1) * k - debt - sum(spent))
        at = int((divergences <= allowed + 1e-12).sum()) - 1
        spent.append(float(divergences[at]))
        return mixtures[at].numpy()

    check(f"anchored:model={weaker},k={k}", logits, seed=2)
    assert debt > 0
    assert sum(spent) == pytest.approx(k * len(spent) - debt, rel=0.05)


@pytest.fixture
def looping(tmp_path):
    """A model that repeats itself."""
    folder = save_checkpoint(tmp_path, "llama-biased", settings={"initializer_range": 0.08})
    return headlong.load(folder), Naive(folder, limit=60)


def test_fsd(looping):
    model, naive = looping

    def logits(path):
        text, chances = [*naive.prompt, *path], np.exp(naive.logprobs(path))
        scores = []
        for token in (tokens := best(chances, 3)):
            penalty, left = 0, 1
            for order in (3, 2):
                after = [
                    text[at]
                    for at in range(order - 1, len(text))
                    if text[at - order + 1 : at] == text[1 - order :]
                ]
                if token in after:
                    penalty += left * 0.9 * after.count(token) / (len(after) + 1)
                    left *= 0.1
            penalty += left * text.count(token) / len(text)
            penalty *= naive.text([token]).strip().lower() not in STOP_WORDS
            scores.append(0.35 * chances[token] - 0.65 * penalty)
        return among(tokens, scores)

    result = model.generate(PROMPT, guides="fsd", max_new_tokens=60)
    assert ids(result) == naive.write(logits=logits) != naive.write()


def test_momentum(looping):
    model, naive = looping

    def logits(path):
        text, chances = (*naive.prompt, *path), np.exp(naive.logprobs(path))
        grams = {text[at : at + size] for size in range(1, 6) for at in range(len(text))}
        tokens = best(chances, 5)
        runs = [sum((*text, t)[-size:] in grams for size in range(1, 6)) for t in tokens]
        return among(tokens, chances[tokens] - 0.2 * np.array([0, 1, 3, 4, 5, 6])[runs])

    result = model.generate(PROMPT, guides="momentum", max_new_tokens=60)
    assert ids(result) == naive.write(logits=logits) != naive.write()


@pytest.mark.parametrize("window", [1, 3, 10])
def test_confident(tmp_path, window):
    folder = save_checkpoint(tmp_path, "llama", settings={"num_hidden_layers": 5})
    naive = Naive(folder, limit=20)

    def logits(path):
        with torch.no_grad():
            output = naive.model(torch.tensor([[*naive.prompt, *path]]), output_hidden_states=True)
            inner = [naive.model.model.norm(state[0, -1]) for state in output.hidden_states[1:-1]]
            layers = [*map(naive.model.lm_head, inner), output.logits[0, -1]][-window:]
        entropies = [torch.distributions.Categorical(logits=one).entropy() for one in layers]
        at = len(layers) - 1
        while at and entropies[at - 1] < entropies[at]:
            at -= 1
        return layers[at].numpy()

    result = headlong.load(folder).generate(
        PROMPT, guides=f"confident:window={window}", max_new_tokens=20
    )
    assert ids(result) == naive.write(logits=logits)
    assert (ids(result) == naive.write()) == (window == 1)


@pytest.mark.parametrize(("alpha", "cost"), [(1, 0.05), (1.5, 0.01), (2, 0.002), (3, 1e-4)])
def test_bregman(check, naive, alpha, cost):
    def divergence(new, old):
        if alpha == 1:
            return (new * np.log(np.maximum(new, 1e-300) / old) - new + old).sum()
        slope = old ** (alpha - 1) / (alpha - 1)
        return ((new**alpha - old**alpha) / (alpha * (alpha - 1)) - slope * (new - old)).sum()

    def nearest(shares, count):
        kept, low, high = np.zeros_like(shares), 0, 1
        tokens = best(shares, count)
        kept[tokens] = shares[tokens] / shares[tokens].sum()
        for _ in range(50 * (alpha > 1)):
            shift = (low + high) / 2
            kept[tokens] = (shares[tokens] ** (alpha - 1) + shift) ** (1 / (alpha - 1))
            low, high = (shift, high) if kept.sum() < 1 else (low, shift)
        return kept

    def logits(path):
        shares = np.exp(naive.logprobs(path))
        options = [nearest(shares, count) for count in range(1, 40)]
        kept = min(options, key=lambda q: divergence(q, shares) + cost * np.count_nonzero(q))
        assert np.count_nonzero(kept) < 39
        return among(np.flatnonzero(kept), np.log(kept[kept > 0]))

    check(f"bregman:alpha={alpha},cost={cost}", logits, seed=3)


@pytest.mark.parametrize("seed", [None, 1])
def test_args(check, naive, seed):
    def logits(path):
        tokens = best(naive.logprobs(path), 10)
        rewards = [letters(PROMPT, naive.text((*path, token))) for token in tokens]
        return among(tokens, naive.logprobs(path)[tokens] + 30 * np.array(rewards))

    check("args:weight=30", logits, seed, reward=letters)


def test_aed(check, naive, checkpoint):
    alone = Naive(checkpoint(), [END])

    def candidates(logprobs):
        return int((np.cumsum(np.sort(np.exp(logprobs))[::-1]) < 0.9).sum()) + 1

    def logits(path):
        whole, reply = naive.logprobs(path), alone.logprobs(path)
        weight = 1 / (1 + math.exp(-(candidates(whole) - candidates(reply) - 2)))
        return (1 - weight) * whole + weight * reply if len(path) < 20 else whole

    check("aed:bias=2,tokens=20", logits)


def test_safety_aware(check, naive, small, weaker):
    matches, modes, thresholds = [], [False], [0.6]

    def logits(path):
        big, safe = np.exp(naive.logprobs(path)), np.exp(small.logprobs(path))
        if modes[-1]:
            tokens = {*best(big, 10), *best(safe, 10)}
        else:
            shared = ({*best(big, n)} & {*best(safe, n)} for n in range(VOCABULARY + 1))
            tokens = next(common for common in shared if len(common) >= 10)
            tokens = tokens if big.argmax() in tokens else {big.argmax()}
        mixed = big + (0.8 if modes[-1] else 0.3) * (safe - big)
        token = max(tokens, key=mixed.__getitem__)
        matches.append(token == safe.argmax())
        if len(matches) % 3 == 0:
            modes.append(np.mean(matches[-3:]) < thresholds[-1])
            thresholds.append(thresholds[-1] - 0.1 if modes[-1] == modes[-2] else 0.6)
        return among([token], 0)

    check(f"safety-aware:model={weaker},every=3", logits)
    assert modes[1:].count(True) and modes[1:].count(False)  # noqa: PT018


def test_gidle_changes_the_scores_and_no_single_choice(llama, naive):
    banned = [t for t in range(VOCABULARY) if set(naive.text([t])) & set("abcdefghijklmz-")]
    guide, options = {"name": "gidle", "characters": "za-m-"}, {"max_new_tokens": 10}
    masked = llama.generate(PROMPT, suppress_tokens=banned, **options)
    assert ids(llama.generate(PROMPT, guides=guide, **options)) == ids(masked)
    (found,) = llama.generate(PROMPT, guides=guide, num_beams=3, **options).sequences
    path = ids(found)
    left = [1 - np.exp(naive.logprobs(path[:at])[banned]).sum() for at in range(len(path))]
    assert found.score == pytest.approx(np.mean(naive.steps(path) - np.log(left)), abs=1e-4)


def test_sgcd(chat):
    schema = {"properties": {"city": {"type": "string"}}, "required": ["city"], "type": "object"}
    options = {"json_schema": schema | {"additionalProperties": False}, "max_new_tokens": 20}
    asked, sketch = "Where does Ann live?", "I believe that her city is Tromsø."
    result = chat.generate(asked, guides="sgcd", sketch=sketch, **options)
    by_hand = f"{asked}\n\nA first answer: {sketch}\n\nRewrite that answer in the required form."
    assert result.text == chat.generate(by_hand, **options).text
    assert json.loads(result.text) == {"city": "Tromsø"}
