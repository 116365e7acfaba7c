"""Each rule for filling masks, against a naive version on tiny random models."""

import functools
import math
from itertools import islice

import numpy as np
import pytest
import torch
from masked import BLOCK, MASK, Plainly, above, put, save_masked
from naive import Naive
from support import answer_of
from tiny import build_tokenizer
from transformers import DynamicCache

import headlong
from headlong import HeadlongError
from headlong.core.costs import CostCurve
from headlong.diffusion import self_speculation
from headlong.diffusion.state import DenoisingState
from headlong.files.filters import filter_files

PROMPT = [40, 90, 150, 7, 210]
KINDS = ["llada", "dream", "block"]
OPTIONS = {"max_new_tokens": 12, "block_length": BLOCK, "eos_token_id": []}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda kind: save_masked(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def model_of(folder_of):
    return functools.cache(lambda kind: headlong.load(folder_of(kind)))


@pytest.fixture
def ids(model_of):
    def generate(kind, unmask, **options):
        return model_of(kind).generate(PROMPT, unmask=unmask, **OPTIONS | options).token_ids

    return generate


def stepwise(plainly):
    return plainly.by(lambda proposals: [])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [None, 3])
def test_stepwise_and_self_speculation(model_of, kind, seed):
    options = OPTIONS | {"temperature": int(seed is not None), "seed": seed, "logprobs": 2}
    model = model_of(kind)
    plain = model.generate(PROMPT, draft="none", **options)
    assert plain.token_ids == stepwise(Plainly(kind, PROMPT, seed=seed))
    assert plain.stats.passes == 12
    for unmask in (None, "ssd:guesses=1", "ssd:guesses=30"):
        drafted = model.generate(PROMPT, unmask=unmask, **options)
        assert answer_of(drafted) == answer_of(plain)
    assert drafted.stats.passes == 12 - drafted.stats.accepted < 12


@pytest.mark.rests
@pytest.mark.parametrize(("draft_cost", "most_time"), [(0, 0.9), (1.5, 1.03)])
def test_the_default_rests_where_it_loses_time(folder_of, monkeypatch, draft_cost, most_time):
    """The cost curve says that drafts are free, and the clock knows better."""
    clock, look = [0.0], DenoisingState.look_lazily

    def timed_look(canvas, states=(), span=None):
        clock[0] += 1 + draft_cost * max(0, len(states) - 1)
        return look(canvas, states, span)

    monkeypatch.setattr(DenoisingState, "look_lazily", timed_look)
    monkeypatch.setattr(self_speculation, "perf_counter", lambda: clock[0] / 1000)
    monkeypatch.setattr(self_speculation, "_worth_their_cost", lambda sets, *_: islice(sets, 1))
    monkeypatch.setattr(CostCurve, "smooth_seconds", lambda *_: 1e-3)
    monkeypatch.setattr(CostCurve, "observe", lambda *_: None)
    model = headlong.load(folder_of("llada"))
    plain = model.generate(PROMPT, draft="none", **OPTIONS).token_ids
    for _ in range(2):
        clock[0] = 0
        assert all(model.generate(PROMPT, **OPTIONS).token_ids == plain for _ in range(30))
    assert clock[0] < most_time * 30 * len(plain)


@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_ends_where_the_whole_would(model_of, kind):
    whole, model = stepwise(Plainly(kind, PROMPT)), model_of(kind)
    ended = model.generate(PROMPT, **OPTIONS | {"eos_token_id": whole[5]})
    assert (ended.token_ids, ended.finish_reason) == (whole[: whole.index(whole[5]) + 1], "stop")
    later = model.generate(PROMPT, **OPTIONS | {"eos_token_id": whole[5], "min_new_tokens": 9})
    assert len(later.token_ids) > 9
    if kind == "block":
        assert model.generate(PROMPT, max_new_tokens=6, eos_token_id=[]).token_ids[:4] == whole[:4]


def by_factor(proposals):
    return proposals[
        : max((n for n, p in enumerate(proposals, 1) if (n + 1) * (1 - p[0]) < 1.5), default=0)
    ]


def by_profile(proposals):
    def passes(n):
        confidences = [p[0] for p in proposals[:n]]
        return max(0, sum(confidences) - (n - 1)) - (1 - confidences[-1]) > -0.3

    return proposals[: max(filter(passes, range(1, len(proposals) + 1)), default=0)]


def by_leaps(proposals):
    anchors = [p for p in proposals if p[0] >= 0.7]
    return [p for p in proposals if p[0] >= 0.3 and any(abs(p[1] - a[1]) <= 1 for a in anchors)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rule", "choose"),
    [
        ("top-k:k=3", lambda proposals: proposals[:3]),
        ("threshold:confidence=0.5", functools.partial(above, 0.5)),
        ("factor:f=1.5", by_factor),
        ("frechet:delta=-0.3", by_profile),
        ("local-leap:anchor=0.7,near=0.3,radius=1", by_leaps),
    ],
)
def test_rules_by_confidence(ids, kind, rule, choose):
    plainly = Plainly(kind, PROMPT)
    assert ids(kind, rule) == plainly.by(choose) != stepwise(plainly)


def test_the_learned_filter(ids, tmp_path):
    rng = np.random.default_rng(0)
    tensors = [rng.normal(size=size).astype(np.float32) for size in ((9, 4), 9, (4, 9), 4)]
    weights, config = filter_files(tensors)
    (tmp_path / "model.safetensors").write_bytes(weights)
    (tmp_path / "config.json").write_text(config)

    def choose(proposals):
        given = np.ones(4)
        given[[p[1] % 4 for p in proposals]] = [p[0] for p in proposals]
        logits = tensors[2] @ np.maximum(tensors[0] @ given + tensors[1], 0) + tensors[3]
        return [p for p in proposals if 1 / (1 + math.exp(-logits[p[1] % 4])) > 0.5]

    plainly = Plainly("llada", PROMPT)
    rule = f"learn2pd:filter={tmp_path},threshold=0.5"
    assert ids("llada", rule) == plainly.by(choose) != stepwise(plainly)
    with pytest.raises(HeadlongError, match="block_length of 4"):
        ids("llada", rule, block_length=6)


class Stale:
    """Keeps every position's keys, and computes only some positions anew."""

    def __init__(self, plainly):
        self.plainly, self.kept = plainly, {}

    def logits(self, answer, computed, visible):
        plainly, cache = self.plainly, DynamicCache()
        text, old = [*plainly.prompt, *answer], [at for at in visible if at not in computed]
        for layer in range(plainly.model.config.num_hidden_layers if old else 0):
            cache.update(
                *(torch.stack([self.kept[layer, at][n] for at in old], 2) for n in (0, 1)), layer
            )
        sees = torch.ones(len(computed), len(visible), dtype=torch.bool)
        output = plainly.run([text[at] for at in computed], sees, computed, cache=cache)
        for layer, stored in enumerate(cache.layers):
            for entry, at in enumerate(computed, len(old)):
                self.kept[layer, at] = stored.keys[:, :, entry], stored.values[:, :, entry]
        first = len(plainly.prompt) - (plainly.kind == "dream")
        return {at - first: row for at, row in zip(computed, output.logits[0], strict=True)}


@pytest.mark.parametrize("kind", ["llada", "dream"])
@pytest.mark.parametrize("cache", ["prefix-cache", "dual-cache"])
def test_block_caches(ids, kind, cache):
    plainly, everything = Plainly(kind, PROMPT), list(range(17))
    stale = Stale(plainly)

    def logits(answer):
        span = plainly.span(answer)
        first, last = (
            5 + span.start - (kind == "dream"),
            17 if cache == "prefix-cache" else 5 + span.stop,
        )
        fresh = all(answer[at] == MASK for at in span)
        return stale.logits(answer, everything if fresh else everything[first:last], everything)

    expected = plainly.by(lambda proposals: [], logits)
    assert ids(kind, cache, draft="none") == ids(kind, [cache, "ssd:guesses=4"]) == expected
    assert expected != stepwise(plainly)


def test_the_moving_window(ids):
    plainly = Plainly("llada", PROMPT, block=12)
    stale, steps, visible, new = Stale(plainly), [], [], []

    def step(answer):
        masks = [at for at, token in enumerate(answer) if token == MASK]
        active = [5 + at for at in masks[:2]]
        computed = sorted({*active, *new})
        if len(steps) % 3 == 0 or active[-1] not in visible:
            computed = visible[:] = [at for at in range(17) if at - 5 not in masks[5:]]
            del steps[:], new[:]
        best = plainly.ranked(answer, masks[:2], stale.logits(answer, computed, visible))[0]
        steps.append(put(answer, [best]))
        new.append(5 + best[1])

    assert ids("llada", "window:size=5,active=2,every=3", block_length=12) == plainly.decode(step)


@pytest.mark.parametrize("schedule", ["cosine", "linear", "exponential"])
def test_early_exit(model_of, schedule):
    plainly, history = Plainly("llada", PROMPT), [{}]

    def step(answer):
        everything = plainly.ranked(answer, range(12))
        put(answer, plainly.ranked(answer)[:1])
        rest, progress = [p for p in everything if answer[p[1]] == MASK], len(history) / 12
        share = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}
        bar = 3 * share.get(schedule, math.exp(-4 * progress))
        steady = all(history[-1].get(p[1]) == p[2] for p in rest)
        history.append({p[1]: p[2] for p in rest})
        if rest and steady and np.mean([p[3] for p in rest]) >= bar:
            put(answer, rest)

    rule = f"stepwise + sched:high=3,low=0,schedule={schedule}"
    result = model_of("llada").generate(PROMPT, unmask=rule, **OPTIONS)
    assert result.token_ids == plainly.decode(step)
    assert result.stats.passes == len(history) - 1 < 12


def test_end_of_text_prediction(ids):
    plainly = Plainly("llada", PROMPT, block=12)
    _, at, end, _ = plainly.ranked([MASK] * 12)[0]

    def step(answer):
        put(answer, plainly.ranked(answer)[:1])
        del answer[answer.index(end) + 1 :]

    assert at > 1
    assert ids("llada", "eotp", block_length=12, eos_token_id=end) == plainly.decode(step)


def test_the_suffix_anchor(ids):
    plainly, phrase = Plainly("llada", PROMPT, block=12), build_tokenizer()(" the cat").input_ids

    def step(answer):
        def weighed(proposal):
            distance = min(abs(proposal[1] - at) for at in (8, 9)) - 1
            return proposal[0] * (1 - 0.9 * math.exp(-distance / 4) * answer.count(MASK) / 10)

        put(answer, [max(plainly.ranked(answer), key=weighed)])

    expected = plainly.decode(step, [*[MASK] * 8, *phrase, MASK, MASK])
    assert ids("llada", 'suffix-anchor:text=" the cat",after=2', block_length=12) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_lopa(ids, kind):
    plainly = Plainly(kind, PROMPT)

    def step(answer):
        proposals, span = plainly.ranked(answer), plainly.span(answer)
        put(answer, sure := above(0.9, proposals))
        if len(rest := proposals[len(sure) :]) > 1:
            branches = [answer, *(put(answer.copy(), [one]) for one in rest[:3])]
            answer[:] = max(
                branches, key=lambda b: np.mean([p[0] for p in plainly.ranked(b, span)])
            )

    assert ids(kind, "lopa") == plainly.decode(step)


@pytest.mark.parametrize("kind", ["llada", "block"])
def test_explore_then_exploit(ids, kind):
    plainly, opened, steps, explored = Plainly(kind, PROMPT), [0], [], []

    def step(answer):
        if answer.index(MASK) >= opened[-1] or (len(steps) >= 2 and opened[-1] < 12):
            opened.append(max(opened[-1], plainly.span(answer).start) + 4)
            steps.clear()
        spans = [range(at, at + 4) for at in range(plainly.span(answer).start, opened[-1], 4)]
        blocks = [plainly.ranked(answer, span) for span in spans]
        steps.append(put(answer, [one for block in blocks for one in above(0.9, block)]))
        rest = [one for one in blocks[-1] if answer[one[1]] == MASK]
        if len(rest) > 1 and np.mean([one[0] for one in rest]) < 0.6:

            def worth(one):
                after = plainly.ranked(put(answer.copy(), [one]), range(opened[-1]))
                return math.log(one[0]) + math.log1p(sum(p[0] for p in after if p[0] >= 0.9))

            tried = sorted(rest, key=lambda one: abs(one[0] - 0.2) - 0.001 * one[1])[:2]
            explored.append(put(answer, [max(tried, key=worth)]))

    assert ids(kind, "ete:steps=2,masks=1,unsure=0.6,trials=2") == plainly.decode(step)
    assert explored


def test_cover(ids):
    plainly = Plainly("llada", PROMPT, length=24, block=24)
    stale, everything, sure = Stale(plainly), list(range(29)), {}
    seeds, checked, revised = [], [], []

    def step(answer):
        # The seeds' keys are those of the last pass. Each seed's mask is one more row.
        text, cache, old = [*PROMPT, *answer], DynamicCache(), [5 + at for at in seeds]
        computed = [at for at in everything if at not in old]
        for layer in range(2 * bool(old)):
            cache.update(
                *(torch.stack([stale.kept[layer, at][n] for at in old], 2) for n in (0, 1)), layer
            )
        sees = torch.ones(29, 29 + len(old), dtype=torch.bool)
        sees[:, 29:] = False
        for number in range(len(old)):
            sees[len(computed) + number, [number, 29 + number]] = torch.tensor([False, True])
        tokens = [*(text[at] for at in computed), *[MASK] * len(old)]
        output = plainly.run(tokens, sees, computed + old, cache=cache, output_attentions=True)
        for layer, stored in enumerate(cache.layers):
            for entry, at in enumerate(computed, len(old)):
                stale.kept[layer, at] = stored.keys[:, :, entry], stored.values[:, :, entry]
        rows = {at - 5: row for row, at in enumerate(computed + old)}
        columns = {at - 5: column for column, at in enumerate(old + computed)}
        logits = {at: output.logits[0, row] for at, row in rows.items()}
        attention = output.attentions[-1][0].mean(0)

        masks = [at for at in range(24) if answer[at] == MASK]
        fit = [at for at in range(24) if at not in masks + seeds and checked.count(at) < 3]
        new = above(0.5, plainly.ranked(answer, range(24), logits))[:3]
        again = [p for at in seeds if (p := plainly.proposal(logits[at], at))[2] != answer[at]]
        doubted = sorted((p for p in again if p[0] <= 0.5), key=lambda p: sure[p[1]])
        changes = [p for p in again if p[0] > 0.5] + [
            (*p[:2], MASK, 0) for p in doubted[: len(new) - 1]
        ]
        put(answer, new + changes)
        sure.update({p[1]: p[0] for p in new + changes})
        revised.extend(changes)
        checked.extend(seeds)

        def risk(at):
            received = sum(attention[rows[m], columns[at]] for m in masks if answer[m] == MASK)
            paid = sum(attention[rows[at], columns[p[1]]] for p in new)
            return float(-math.log(sure[at]) * (1 + received) / (1 + paid))

        count = sum(risk(at) > np.mean([risk(one) for one in fit]) for at in fit)
        seeds[:] = sorted(fit, key=risk, reverse=True)[: math.ceil(math.sqrt(count))]

    expected = plainly.decode(step)
    assert (
        ids("llada", "cover:confidence=0.5,most=3", max_new_tokens=24, block_length=24) == expected
    )
    assert {change[2] == MASK for change in revised} == {False, True}


def test_s2d2_that_always_checks_reads_each_block_from_the_left(ids):
    plainly = Plainly("block", PROMPT)

    def step(answer):
        at = answer.index(MASK)
        sees = plainly.sees(at + 1)
        own = 5 + plainly.span(answer).start
        sees[own:, own:] = sees[own:, own:].tril()
        put(
            answer,
            [plainly.proposal(plainly.run([*PROMPT, *answer[: at + 1]], sees).logits[0, -1], at)],
        )

    assert ids("block", "s2d2:cost=0") == plainly.decode(step)
    assert ids("block", "s2d2:cost=99,confidence=0.5") == ids("block", "threshold:confidence=0.5")


@pytest.mark.parametrize("seed", [None, 2])
def test_apd(ids, weaker, seed):
    plainly, judge, runs = Plainly("llada", PROMPT, block=12, seed=seed), Naive(weaker, PROMPT), []

    def step(answer):
        logits, first = plainly.logits(answer), answer.index(MASK)
        for at in range(first, 12):
            mixed = 0.3 * logits[at] + 0.7 * torch.tensor(judge.logprobs(tuple(answer[:at])))
            proposal = plainly.proposal(logits[at], at)
            if at > first and plainly.proposal(mixed, at)[2] != proposal[2]:
                break
            put(answer, [proposal])
        runs.append(first)

    options = {"block_length": 12, "temperature": int(seed is not None), "seed": seed}
    assert ids("llada", f"apd:model={weaker},weight=0.3", **options) == plainly.decode(step)
    assert 1 < len(runs) < 12


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [1, 3])
def test_a_diffusion_model_drafts_for_a_causal_one(llama, folder_of, kind, steps):
    options = {"max_new_tokens": 20, "temperature": 3, "seed": 0}
    draft = f"specdiff:model={folder_of(kind)},length=6,steps={steps}"
    drafted = llama.generate(PROMPT, draft=draft, **options)
    assert answer_of(drafted) == answer_of(llama.generate(PROMPT, draft="none", **options))
    assert drafted.stats.accepted > 0
    assert llama.generate(PROMPT, draft=draft, verifier="rejection", **options).stats.drafted
    with pytest.raises(HeadlongError, match="model of specdiff"):
        llama.generate(PROMPT, draft=folder_of(kind))


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("llada", {"repetition_penalty": 2}, "cannot take repetition_penalty"),
        ("llada", {"num_beams": 2}, "cannot take num_beams"),
        ("llada", {"draft": "copy"}, "drafts for itself"),
        ("llada", {"unmask": "thresold"}, "Did you mean 'threshold'"),
        ("llada", {"unmask": ["lopa", "factor"]}, "do the same job"),
        ("llada", {"unmask": ["cover", "dual-cache"]}, "cannot go with"),
        ("llada", {"unmask": "ssd + window"}, "cannot go with"),
        ("llada", {"unmask": "s2d2"}, "block attention"),
        ("llada", {"unmask": "apd"}, "needs a second model"),
        ("llada", {"unmask": "learn2pd"}, "folder of a filter"),
        ("dream", {"unmask": "cover"}, "own positions"),
        ("block", {"unmask": "prefix-cache"}, "exact already"),
        ("block", {"unmask": "suffix-anchor"}, "a whole answer"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(model_of, kind, options, reason):
    with pytest.raises(HeadlongError, match=reason):
        model_of(kind).generate(PROMPT, **options)


def test_only_the_native_engine_and_only_such_models_fill_masks(folder_of, llama):
    with pytest.raises(HeadlongError, match="only on the native and Triton back ends"):
        headlong.load(folder_of("llada"), backend="torch")
    with pytest.raises(HeadlongError, match="are for diffusion models"):
        llama.generate(PROMPT, unmask="threshold")
