"""The searches that are not beam search, each against a naive version or brute force."""

import itertools
import math
import re
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from naive import ENDS, PROMPT, Naive, ids, letters, save_judge
from tiny import END, VOCABULARY

import headlong
from headlong.sampling.distributions import Rng, RngStream
from headlong.search.methods.best_of_n import WorstCase
from headlong.search.methods.phi import _cluster_shares

SAMPLED = {"temperature": 1, "seed": 5, "max_new_tokens": 12}


@pytest.fixture
def naive(checkpoint):
    return Naive(checkpoint())


def only(tokens):
    return {"suppress_tokens": sorted(set(range(VOCABULARY)) - set(tokens))}


def softmax(values):
    return torch.tensor(np.array(values, float)).softmax(-1).numpy()


def test_first_finish(llama, checkpoint):
    naive = Naive(checkpoint(), limit=40, ends=ENDS[:12])
    samples = sorted((naive.write(seed=5, sample=n) for n in range(6)), key=len)
    options = SAMPLED | {"max_new_tokens": 40, "eos_token_id": ENDS[:12], "draft": "none"}
    result = llama.generate(PROMPT, search="first-finish:n=6", **options)
    assert ids(result) == samples[0]
    assert result.stats.passes <= len(samples[0]) + 2 < len(samples[-1])


def test_best_of_n(llama, naive):
    samples = [naive.write(seed=5, sample=n) for n in range(8)]
    samples.sort(key=lambda path: -letters(PROMPT, naive.text(path)))
    result = llama.generate(
        PROMPT, search="best-of-n", reward=letters, num_return_sequences=8, **SAMPLED
    )
    assert [ids(one) for one in result.sequences] == samples
    assert result.sequences[0].score == letters(PROMPT, result.text)


def test_a_classifier_is_a_reward(llama, judge):
    result = llama.generate(
        PROMPT, search="best-of-n:n=3", reward=f"{judge}#label_0", num_return_sequences=3, **SAMPLED
    )
    classify = transformers.pipeline("text-classification", str(judge), top_k=None)
    for one in result.sequences:
        chances = {entry["label"]: entry["score"] for entry in classify([PROMPT + one.text])[0]}
        assert one.score == pytest.approx(chances["LABEL_0"], abs=1e-4)


def test_blockwise(llama, naive):
    path = ()
    while not naive.ended(path):
        end = len(path) + 5
        blocks = [
            naive.write(path, 5, n, enough=lambda p, end=end: len(p) == end) for n in range(4)
        ]
        path = max(blocks, key=lambda block: letters(PROMPT, naive.text(block)))
    result = llama.generate(PROMPT, search="blockwise:n=4,block=5", reward=letters, **SAMPLED)
    assert ids(result) == path


@pytest.mark.parametrize("seed", range(5))
def test_rmod_finds_the_weights_that_a_grid_does(seed):
    values = np.random.default_rng(seed).normal(size=(8, 2)) * 2
    grid = [values @ [share, 1 - share] for share in np.linspace(0, 1, 2001)]
    best = min(grid, key=lambda worth: np.logaddexp.reduce(0.5 * worth))
    assert WorstCase().value_of(values) == pytest.approx(best, abs=0.15)


def test_rmod_does_not_trade_one_reward_for_another(llama):
    options = {"reward": [lambda _, a: 3 * len(a), lambda _, a: 20 - len(a)], **SAMPLED}
    summed, robust = (
        llama.generate(PROMPT, search=f"{name}:n=16", **options) for name in ("blockwise", "rmod")
    )
    assert len(robust.text) < len(summed.text)


@pytest.mark.parametrize("resampling", ["ess=0", "ess=1,moves=2"])
def test_smc_draws_from_its_target(llama, checkpoint, resampling):
    tokens, naive = [END, 40, 90], Naive(checkpoint(), limit=2)
    paths = [(END,), *itertools.product(tokens[1:], tokens)]

    def reward(prompt, answer):
        return 1.5 * len(answer)

    target = softmax([0.5 * sum(naive.steps(p)) + reward("", naive.text(p)) for p in paths])
    options = {"max_new_tokens": 2, "temperature": 3, "reward": reward, **only(tokens)}
    search, runs = f"smc:n=24,block=1,alpha=0.5,{resampling}", 150
    drawn = Counter(
        ids(llama.generate(PROMPT, search=search, seed=seed, draft="none", **options))
        for seed in range(runs)
    )
    assert (
        sum(abs(drawn[path] / runs - share) for path, share in zip(paths, target, strict=True))
        < 0.22
    )


def test_smc_keeps_a_bias(llama):
    options = {"logit_bias": {50: 12}, "temperature": 1, "max_new_tokens": 1, "seed": 0}
    assert ids(llama.generate(PROMPT, search="smc:alpha=1,n=64", **options)) == (50,)


def test_paths_through_merges_keep_the_bans(llama):
    options = {"no_repeat_ngram_size": 1, "num_return_sequences": 200, "max_new_tokens": 12}
    result = llama.generate(PROMPT, search="lattice:suffix=1,budget=200", **options)
    assert all(len(set(ids(one))) == len(ids(one)) for one in result.sequences)


def test_clusters_part_unlike_texts():
    texts = ["the sum is ten", "so the sum is ten", "ten is the sum", "a green door"]
    assert list(_cluster_shares(texts)) == [0.75, 0.75, 0.75, 0.25]
    assert list(_cluster_shares(["", ""])) == [1, 1]


def test_phi(llama, naive):
    newline = naive.tokenizer("\n").input_ids[0]
    naive.limit = 24
    bias = np.eye(VOCABULARY)[newline] * 5
    numbers, rng, beams = itertools.count(), Rng(5, RngStream.SEARCH, 0), [((), 0.0)] * 2

    def write(start, enough=lambda path: False):
        path = naive.write(start, 5, next(numbers), lambda p: naive.logprobs(p) + bias, enough)
        return path, np.mean(naive.steps(path, len(start)))

    for _ in range(2):
        lines = []
        for start, before in (beam for beam in beams for _ in range(3)):
            at = len(start)
            lines.append(
                (*write(start, lambda p, at=at: "\n" in naive.text(p[at:]).lstrip()), before)
            )
        means = [mean for _, mean, _ in lines]
        lines = [line for line in lines if line[1] > np.mean(means) - np.std(means)]
        futures = [write(path) for path, _, _ in lines]
        gains = [future[1] - line[2] for future, line in zip(futures, lines, strict=True)]
        shares = _cluster_shares([naive.text(path) for path, _ in futures])
        chosen = rng.draw_distinct(softmax(np.array(gains) / 0.1) + softmax(shares), 2)
        beams = [(lines[at][0], futures[at][1]) for at in chosen]
    options = SAMPLED | {"max_new_tokens": 24, "logit_bias": {newline: 5}}
    result = llama.generate(PROMPT, search="phi:beams=2,n=3,least=2,most=2", **options)
    assert ids(result) == futures[chosen[0]][0]


def test_desel(llama, naive):
    comma, *words = naive.tokenizer(", cat dog one two").input_ids
    naive.limit, tokens = 60, [END, comma, *words]
    biases = {END: 2.0, comma: 2.5}
    bias = np.array([biases.get(t, 0) if t in tokens else -np.inf for t in range(VOCABULARY)])

    def phrases(seed=None, sample=0):
        path = naive.write((), seed, sample, lambda p: naive.logprobs(p) + bias)
        ends = [at + 1 for at, token in enumerate(path) if token in (comma, END)]
        found = [
            (
                naive.text(path[start : end - 1]).strip(),
                math.exp(sum(naive.steps(path[:end], start))),
            )
            for start, end in itertools.pairwise([0, *ends])
        ]
        return [phrase for phrase in found if phrase[0]]

    options = SAMPLED | {"max_new_tokens": 60, "logit_bias": biases, **only(tokens)}
    own, sampled = dict(phrases()), [one for n in range(8) for one in phrases(5, n)]
    mean = np.mean([chance for _, chance in phrases()])
    sizes = set()
    for ratio in (1e-4, 0.05, 1e6):
        result = llama.generate(PROMPT, search=f"desel:ratio={ratio},most=99", **options)
        expected = {*own, *(text for text, chance in sampled if chance >= ratio * mean)}
        assert {part.strip() for part in result.text.split(",")} - {""} == expected
        sizes.add(len(expected))
    assert len(sizes) > 1


def test_a_lattice_without_merges_has_the_likeliest_answers(llama, checkpoint):
    naive, tokens = Naive(checkpoint(), limit=3), [40, 90, 150]
    paths = sorted(itertools.product(tokens, repeat=3), key=lambda p: -sum(naive.steps(p)))
    options = {"max_new_tokens": 3, "num_return_sequences": 27, **only(tokens)}
    result = llama.generate(PROMPT, search="lattice:suffix=9", **options)
    assert [ids(one) for one in result.sequences] == paths


def test_merges_give_every_answer_from_few_rows(llama):
    tokens = [40, 90, 150]
    options = {"max_new_tokens": 6, "num_return_sequences": 1000, "draft": "none", **only(tokens)}
    result = llama.generate(PROMPT, search="lattice:suffix=1,slack=0", **options)
    assert {ids(one) for one in result.sequences} == set(itertools.product(tokens, repeat=6))
    assert result.stats.passes == 2 + 3 * 5


@pytest.mark.parametrize("with_corpus", [False, True])
def test_superposed(checkpoint, naive, with_corpus):
    table = naive.model.get_input_embeddings().weight.detach()
    # Bigrams of every pair of some likely tokens would be too many, so the corpus is the model's.
    texts = [PROMPT + naive.text(naive.write(seed=n)) for n in range(30)] if with_corpus else []
    corpus = [naive.tokenizer(text).input_ids for text in texts]

    def ngrams(text, token):
        total = 0
        for size, weight in enumerate((0.01, 0.04, 0.15, 0.18, 0.12), 1):
            after = [
                one[at]
                for one in corpus
                for at in range(size, len(one))
                if one[at - size : at] == text[-size:]
            ]
            total += weight * after.count(token) / max(1, len(after))
        return total

    vectors, beams = table[naive.prompt], [(0.0, ())]
    for _ in range(5):
        with torch.no_grad():
            top = naive.model(inputs_embeds=vectors[None]).logits[0, -1].topk(9)
        pairs, candidates = (
            list(zip(top.indices.tolist(), top.values.log_softmax(0).tolist(), strict=True)),
            [],
        )
        for score, path in beams:
            shares = {token: ngrams([*naive.prompt, *path], token) for token, _ in pairs}
            for token, logprob in pairs:
                if not corpus:
                    candidates.append((score + logprob, (*path, token)))
                elif shares[token] or not any(shares.values()):
                    rescoring = 0.54 * math.log(shares[token]) if shares[token] else -200
                    candidates.append((score + 0.46 * logprob + rescoring, (*path, token)))
        beams = sorted(candidates, reverse=True)[:3]
        weights = torch.tensor(softmax([score for score, _ in beams])).float()
        vectors = torch.cat([vectors, (weights @ table[[path[-1] for _, path in beams]])[None]])
    model = headlong.load(checkpoint(), corpus=texts or None)
    result = model.generate(PROMPT, search="superposed", max_new_tokens=5, num_return_sequences=3)
    assert [ids(one) for one in result.sequences] == [path for _, path in beams]
    assert result.stats.passes == 6


def test_rsd(llama, naive, weaker):
    small, path, writers = Naive(weaker), (), []
    while not naive.ended(path):
        end = len(path) + 2
        step = small.write(path, enough=lambda p, end=end: len(p) == end)
        writers.append(small if len(naive.text(step)) % 2 else naive)
        path = writers[-1].write(path, enough=lambda p, end=end: len(p) == end)
    result = llama.generate(
        PROMPT,
        search={"name": "rsd", "model": weaker, "tokens": 2},
        reward=lambda _, answer: len(answer) % 2,
        max_new_tokens=12,
    )
    assert ids(result) == path
    assert 0 < result.sequences[0].score == writers.count(small) / len(writers) < 1


@pytest.mark.parametrize("threshold", [-1, 0.7, 2])
def test_lookahead_reasoning(llama, naive, weaker, tmp_path, threshold):
    judge = transformers.AutoModel.from_pretrained(save_judge(tmp_path, transformers.BertModel))
    small, path, run = Naive(weaker), (), 0

    def meaning(step):
        tokens = torch.tensor([naive.tokenizer(naive.text(step)).input_ids])
        return judge(tokens).last_hidden_state[0].mean(0)

    while not naive.ended(path):
        end = len(path) + 2
        guess, own = (
            one.write(path, enough=lambda p, e=end: len(p) == e) for one in (small, naive)
        )
        cosine = torch.cosine_similarity(meaning(guess[-2:]), meaning(own[-2:]), 0)
        path, run = (guess, run + 1) if run < 3 and cosine >= threshold else (own, 0)
    search = {"name": "lookahead-reasoning", "model": weaker, "judge": tmp_path, "tokens": 2}
    result = llama.generate(PROMPT, search=search | {"threshold": threshold}, max_new_tokens=12)
    assert ids(result) == path


def test_cfic(llama, checkpoint):
    sentences = ["The cat sat.", "The dog lay by the door.", "One two three.", "The cat lay."]
    document = f"{sentences[0]}  {sentences[1]}\n\n{sentences[2]} {sentences[3]}\n"
    naive = Naive(checkpoint(), f"{document}\n\n{PROMPT}")

    def tokens(text):
        return tuple(naive.tokenizer(f" {text}").input_ids)

    def opening(sentence):
        own, others = tokens(sentence), [tokens(one) for one in sentences if one != sentence]
        size = next(n for n in itertools.count(1) if all(o[:n] != own[:n] for o in others))
        return np.mean(naive.steps(own[:size]))

    expected = []
    for sentence in sorted(sentences, key=opening, reverse=True):
        rest = document[document.index(sentence) :]
        passages = [rest[: found.end()] for found in re.finditer(r"\.", rest)][:3]
        expected.append(max(passages, key=lambda text: naive.logprobs(tokens(text))[END]))
    result = llama.generate(PROMPT, search="cfic:k=4", document=document, num_return_sequences=4)
    assert [one.text.strip() for one in result.sequences] == expected
