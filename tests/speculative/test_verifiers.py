"""The distribution of whole answers, enumerated exactly, and the rules that change it."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import chain_logits, scheduler_of
from tabular import PROMPT, TableDrafter, answering, every_outcome, law_of, table_logits

import headlong
from headlong.core.draft import ROOT, Draft, DraftShape, Origin
from headlong.core.method import Guarantee
from headlong.engine import registry
from headlong.sampling.distributions import Rng, RngStream
from headlong.speculative.baselines import jacobi
from headlong.speculative.draft_models import paths as draft_paths
from headlong.speculative.drafter import DrafterState, DraftMethod
from headlong.speculative.verifiers import METHODS, block, rejection

FAIR = [method.name for method in METHODS if method.guarantee is Guarantee.SAME_DISTRIBUTION]
LOOSEST = [
    "gad++:beta=1000,tau=1000",
    "fuzzy:threshold=1000",
    "easd:entropy=0,overlap=0",
    "grouped:neighbours=1000,gap=1",
]
STEP, CHAIN, TREE = TableDrafter(length=1), TableDrafter(), TableDrafter(width=2)


def true_law(logits_after, max_new_tokens=3, answer=(), **options):
    """Of whole answers, by the chain rule."""
    if len(answer) == max_new_tokens or options.get("eos_token_id") in answer[-1:]:
        return {answer: 1.0}
    logits = logits_after(answer).astype(float)
    logits -= options.get("frequency_penalty", 0) * np.bincount(answer, minlength=len(logits))
    kept = np.argsort(-logits)[: options.get("top_k")]
    weights = np.exp(logits[kept] / options.get("temperature", 1))
    return {
        whole: weight * rest
        for token, weight in zip(kept.tolist(), weights / weights.sum(), strict=True)
        for whole, rest in true_law(
            logits_after, max_new_tokens, (*answer, token), **options
        ).items()
    }


def target_table(answer):
    return table_logits(0, PROMPT + answer)


def distance(one, other):
    return sum(abs(one.get(answer, 0) - other.get(answer, 0)) for answer in {*one, *other}) / 2


def bias(drafter, verifier, drafts=DraftShape.TREE, **options):
    outcomes = every_outcome(answering(drafter, verifier, drafts, **options))
    return distance(law_of(outcomes), true_law(target_table, **options))


def assert_fits(answers, law):
    """Pearson's test at a level of about 1 in 30,000, with the rare answers in one cell."""
    counts, total = Counter(map(tuple, answers)), len(answers)
    assert counts.keys() <= law.keys()
    cells = [(counts[answer], p * total) for answer, p in law.items() if p * total >= 5]
    if rare := [answer for answer, p in law.items() if p * total < 5]:
        cells.append((sum(counts[a] for a in rare), sum(law[a] for a in rare) * total))
    misfit, freedom = sum((seen - due) ** 2 / due for seen, due in cells), len(cells) - 1
    spread = 2 / (9 * freedom)
    assert misfit < freedom * (1 - spread + 4 * math.sqrt(spread)) ** 3


@dataclass(frozen=True)
class Fixed(DraftMethod, DrafterState):
    """Always the same tree, without distributions."""

    draft: Draft

    def start(self, request, target):
        return self

    def propose(self, room):
        return self.draft

    def advance(self, tokens):
        pass


POINT_MASSES = Fixed(Draft([1, 2, 0, 1], [ROOT, ROOT, 0, 1], [Origin.INPUT] * 4))


@functools.cache
def outcomes_of(verifier):
    return every_outcome(answering(TREE, verifier))


@pytest.mark.parametrize("verifier", FAIR)
def test_fair_verifiers_keep_the_distribution(verifier):
    assert distance(law_of(outcomes_of(verifier)), true_law(target_table)) < 1e-9


@pytest.mark.parametrize("verifier", FAIR)
@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": 1},
        # The drafter's tokens and the target's only overlap.
        {"top_k": 2, "temperature": 0.7, "frequency_penalty": 0.5},
    ],
    ids=["end token", "filtered"],
)
def test_end_tokens_penalties_and_filters_keep_it(verifier, options):
    assert bias(TREE, verifier, **options) < 1e-6


@pytest.mark.parametrize("verifier", FAIR)
def test_point_masses_and_trees_that_are_cut_to_chains_keep_it_too(verifier):
    assert bias(POINT_MASSES, verifier) < 1e-9
    assert bias(TREE, verifier, DraftShape.CHAIN, top_k=2) < 1e-9


@pytest.mark.parametrize("verifier", ["recursive", "gbv"])
def test_more_paths_than_tokens_keep_it(verifier):
    assert bias(TableDrafter(width=4), verifier, max_new_tokens=2) < 1e-9
    assert bias(TableDrafter(width=3), verifier, top_k=2) < 1e-9


@pytest.mark.parametrize("verifier", ["rejection", "block"])
def test_long_chains_and_speculative_jacobi_keep_it(verifier):
    assert bias(TableDrafter(length=3), verifier, max_new_tokens=4, top_k=2) < 1e-9
    assert bias("sjd:window=3", verifier, max_new_tokens=5, top_k=2) < 1e-9
    assert bias("sjd:window=2", verifier, max_new_tokens=4, eos_token_id=2) < 1e-9


def _forget_the_contest(contest, guesses, target, drafter):
    return max(guesses, key=lambda token: target[token] / drafter[token]), drafter


def _forget_the_weight(length, chance, surplus, make=block._Exit):
    return make(length, 1.0, surplus)


def _drop_end_tokens(paths, *rest, merge=draft_paths.merged):
    return merge([[token for token in path if token != 1] for path in paths], *rest)


@pytest.mark.parametrize(
    ("verifier", "owner", "name", "wrong"),
    [
        ("rejection", rejection, "residual", lambda target, drafter: target),
        ("rejection", draft_paths, "merged", _drop_end_tokens),
        ("recursive", rejection, "without", lambda token, drafter: drafter),
        ("block", block, "_Exit", _forget_the_weight),
        ("gbv", block._Contest, "winner", _forget_the_contest),
    ],
)
def test_a_wrong_rule_is_caught(monkeypatch, verifier, owner, name, wrong):
    monkeypatch.setattr(owner, name, wrong)
    assert bias(TREE, verifier, eos_token_id=1) > 1e-3


def test_speculative_jacobi_without_fresh_draws_is_caught(monkeypatch):
    monkeypatch.setattr(jacobi, "Rng", lambda *_: SimpleNamespace(draw=np.argmax))
    assert bias("sjd:window=2", "rejection", max_new_tokens=4, eos_token_id=2) > 1e-3


def test_each_rule_saves_passes_over_the_simpler_one():
    def passes(verifier):
        return sum(result.stats.passes * chance for result, chance in outcomes_of(verifier))

    by_token, by_block = passes("rejection"), passes("block")
    assert passes("recursive") < by_token
    assert passes("gbv") < by_block < by_token


@pytest.mark.parametrize(
    ("drafter", "verifier"),
    [(STEP, "rejection"), (TREE, "recursive"), (TREE, "gbv"), ("sjd:window=3", "block")],
)
def test_the_real_dice_are_independent(drafter, verifier):
    run = answering(drafter, verifier, max_new_tokens=4)
    assert_fits([run(seed).token_ids for seed in range(600)], true_law(target_table, 4))


@pytest.mark.parametrize(
    "shared",
    [lambda seed, stream, length: (seed, 0, length), lambda seed, stream, _: (seed, stream, 0)],
    ids=["between the sides", "between passes"],
)
def test_shared_dice_are_caught(monkeypatch, shared):
    make = Rng.__init__
    monkeypatch.setattr(Rng, "__init__", lambda rng, *key: make(rng, *shared(*key)))
    run = answering(STEP, "rejection", max_new_tokens=4)
    answers = [run(seed).token_ids for seed in range(600)]
    with pytest.raises(AssertionError):
        assert_fits(answers, true_law(target_table, 4))


def test_dice_take_every_seed_and_never_draw_what_has_no_weight():
    weights = np.array([0, 1e-300, 0, 2e-300, 0])
    for seed in (-(2**63), -1, 0, 2**64 - 1):
        assert sorted(Rng(seed, RngStream.DRAFTER, 0).draw_distinct(weights, 5)) == [1, 3]


def test_a_draft_keeps_its_distributions_when_it_is_cut():
    marks = [np.array([node]) for node in range(4)]
    draft = replace(POINT_MASSES.draft, distributions=marks, paths=2)
    cuts = draft.depth_first(), draft.within(1, 3), draft.cut_to(DraftShape.CHAIN)
    assert [(np.concatenate(cut.distributions).tolist(), cut.paths) for cut in cuts] == [
        ([0, 2, 1, 3], 2),
        ([0, 1], 2),
        ([0, 2], 1),
    ]


def check_frequencies(model, draft, verifier, prompt, seeds, source=()):
    """Sampled answers fit the target's distribution, and never leave its top five."""
    options = {"temperature": 1.0, "top_k": 5, "max_new_tokens": 3}

    @functools.cache
    def logits_after(answer):
        return chain_logits(model, source, [*prompt, *answer])[-1]

    results = [
        model.generate(
            prompt, draft=draft, verifier=verifier, seed=seed, eos_token_id=[], **options
        )
        for seed in range(seeds)
    ]
    accepted = sum(result.stats.accepted for result in results)
    assert 0 < accepted < sum(result.stats.drafted for result in results)
    assert_fits([result.token_ids for result in results], true_law(logits_after, **options))


@pytest.fixture(scope="module")
def model(checkpoint):
    return headlong.load(checkpoint(), threads=1)


@pytest.mark.parametrize("verifier", FAIR)
def test_frequencies_fit_the_target_of_a_drafting_model(model, verifier):
    check_frequencies(model, "model:model=int4,width=2", verifier, [7], seeds=300)


@pytest.mark.parametrize("verifier", ["exact", "rejection"])
def test_frequencies_fit_the_target_of_a_second_model(model, checkpoint, verifier):
    draft = f"model:model={checkpoint('llama', 'bfloat16')}"
    check_frequencies(model, draft, verifier, [7], seeds=300)


@pytest.mark.parametrize("verifier", [*FAIR, *LOOSEST[1:]])
def test_greedy_answers_stay_those_of_plain_decoding(model, verifier):
    options = {"max_new_tokens": 12, "repetition_penalty": 1.3}
    plain = model.generate([7, 8], draft="none", **options)
    drafted = model.generate([7, 8], draft="model:width=2", verifier=verifier, **options)
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.accepted


@pytest.mark.parametrize("verifier", FAIR)
def test_guesses_without_distributions_keep_the_seeded_text(model, verifier):
    options = {"max_new_tokens": 12, "temperature": 1, "seed": 3}
    plain = model.generate([7, 8], draft="none", **options)
    drafted = model.generate([7, 8], verifier=verifier, prediction=plain.text, **options)
    assert drafted.token_ids == plain.token_ids


@pytest.mark.parametrize("verifier", [*FAIR, *LOOSEST])
@pytest.mark.parametrize("draft", ["model:width=2", "sjd"])
def test_bans_filters_and_logprobs_hold(model, draft, verifier):
    options = {"temperature": 1.5, "top_k": 4, "no_repeat_ngram_size": 1, "eos_token_id": []}
    result = model.generate(
        [7], draft=draft, verifier=verifier, max_new_tokens=20, seed=1, logprobs=0, **options
    )
    text = [7, *result.token_ids]
    assert len(text) == 21
    for at, logits in enumerate(chain_logits(model, [], text[:-1]), 1):
        logprob = logits[text[at]] - np.logaddexp.reduce(logits)
        assert result.logprobs[at - 1].logprob == pytest.approx(logprob, abs=1e-4)
        logits[text[:at]] = -np.inf
        assert text[at] in np.argsort(-logits)[:4]


@pytest.mark.parametrize("verifier", [*FAIR, *LOOSEST])
def test_banning_every_token_is_an_error(verifier):
    with pytest.raises(headlong.HeadlongError, match="ban every token after 2"):
        answering(TableDrafter(3, 2), verifier, no_repeat_ngram_size=1, max_new_tokens=5)()


@pytest.mark.parametrize(("kind", "backend"), [("t5-gated", "native"), ("llama", "torch")])
@pytest.mark.parametrize("verifier", ["recursive", "gbv"])
def test_a_seed_gives_one_answer_alone_and_in_a_batch(checkpoint, kind, backend, verifier):
    model = headlong.load(checkpoint(kind), backend=backend, threads=1)
    draft = "model:width=3" if backend == "native" else "sjd"
    options = {"draft": draft, "verifier": verifier, "temperature": 1, "max_new_tokens": 8}
    prompts = [[7, 8], [9], [10, 11, 12]]
    alone = [model.generate(prompt, seed=5, **options) for prompt in prompts]
    together = model.generate_batch(prompts, seed=5, **options)
    assert [result.token_ids for result in together] == [result.token_ids for result in alone]
    assert any(result.stats.accepted for result in alone)


def test_a_cached_prompt_does_not_change_the_answer_for_a_seed(checkpoint):
    model = headlong.load(checkpoint(), threads=1)
    options = {"draft": "model", "verifier": "rejection", "temperature": 2, "max_new_tokens": 8}
    first, second = (model.generate(list(range(10, 40)), seed=0, **options) for _ in range(2))
    assert (first.stats.reused_tokens, second.stats.reused_tokens) == (0, 29)
    assert first.token_ids == second.token_ids


@pytest.mark.parametrize("verifier", ["fuzzy", "easd", "grouped"])
@pytest.mark.parametrize("draft", ["auto", "copy", "pgj", "none"])
def test_a_drafter_without_distributions_is_refused(model, draft, verifier):
    with pytest.raises(headlong.HeadlongError, match=f"{draft} gives none"):
        model.generate([7], draft=draft, verifier=verifier)


@pytest.mark.parametrize(("beta", "tau"), [(1, 9), (2, 9), (3, 9), (3, 0), (3, 0.8), (2, 0.5)])
def test_gad_keeps_what_is_near_the_best(beta, tau):
    for guess in range(3):
        drafter = Fixed(Draft.chain([guess] * 9, Origin.INPUT))
        run = answering(drafter, f"gad++:beta={beta},tau={tau}", temperature=0, max_new_tokens=9)
        expected = ()
        for at in range(9):
            logits = target_table(expected)
            near = (logits > logits[guess]).sum() < beta and logits.max() - logits[guess] <= tau
            # Neither the last token nor the one after a whole draft is ever a guess.
            expected += (guess if near and at < 8 else int(logits.argmax()),)
        assert tuple(run().token_ids) == expected


@pytest.mark.parametrize(
    "strictest", ["fuzzy:threshold=0", "easd:entropy=9", "grouped:neighbours=0", "grouped:gap=0"]
)
def test_lossy_rules_are_fair_at_their_strictest(strictest):
    assert bias(CHAIN, strictest, eos_token_id=1) < 1e-9


@pytest.mark.parametrize("loosest", LOOSEST[1:])
def test_lossy_rules_change_the_distribution(loosest):
    assert bias(CHAIN, loosest, eos_token_id=1) > 0.05


TARGET = np.array([0.4, 0.3, 0.2, 0.1, 0.0])
DRAFTER = np.array([0.1, 0.3, 0.3, 0.2, 0.1])


def picks(verifier, guess):
    method, law = registry.parse_verifier(verifier), Counter()
    rng = Rng(0, RngStream.VERIFIER, 0)
    for token, probability in every_outcome(lambda: method.pick([guess], TARGET, DRAFTER, rng)):
        law[token] += probability
    return law


@pytest.mark.parametrize(("divergence", "value"), [("js", 0.096366), ("kl", 0.40411), ("tv", 0.3)])
def test_fuzzy_keeps_a_guess_below_its_threshold(divergence, value):
    above, below = (f"fuzzy:divergence={divergence},threshold={value + d}" for d in (1e-4, -1e-4))
    assert picks(above, 3) == {3: 1}
    assert picks(below, 3) == picks(above, 4) == {None: 1}


def test_easd_replaces_a_guess_where_both_are_unsure_and_agree():
    # The entropies are 1.28 and 1.50, and two of each model's best three are common.
    assert picks("easd:entropy=1.2,k=3,overlap=0.6", 2) == pytest.approx(
        {0: 0.5, 1: 0.375, 3: 0.125}
    )
    for unmet in ("entropy=1.3,k=3,overlap=0.6", "entropy=1.2,k=3,overlap=0.7"):
        assert picks(f"easd:{unmet}", 2) == pytest.approx({2: 2 / 3, 0: 1 / 3})


def test_grouped_tests_the_mass_of_the_neighbours():
    assert picks("grouped:neighbours=1", 2) == pytest.approx({2: 0.75, 0: 0.25})
    assert picks("grouped:neighbours=2,gap=0.15", 3) == pytest.approx({3: 0.6, 0: 0.4})
    assert picks("grouped:neighbours=2,gap=0.25", 3) == pytest.approx({3: 0.75, 0: 0.25})
    assert picks("grouped:neighbours=9,gap=1", 4) == {0: 1}


def test_a_dropped_stream_releases_the_drafting_rows(checkpoint):
    model = headlong.load(checkpoint(), threads=1, reuse_prefixes=False)
    options = {"draft": "model:width=3", "verifier": "gbv", "temperature": 1, "eos_token_id": []}
    streams = [model.stream([start], max_new_tokens=40, seed=0, **options) for start in (7, 8)]
    for stream in streams:
        next(stream)
    for stream in streams:
        stream.close()
    model.generate([9], max_new_tokens=4, **options)
    assert scheduler_of(model).slots.in_use == 0
