"""Drafting with what `headlong train` made."""

import itertools
import json
import math
import shutil
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pytest
import torch
from contract.cases import ANY_OPTIONS as OPTIONS
from contract.cases import ANY_PROMPT as PROMPTS
from draft_models import PROMPT, load, paths
from drafters import KINDS, invoke, sentences
from hypothesis import given, settings
from safetensors.numpy import save_file
from support import T5, answer_of, scheduler_of
from tiny import VOCABULARY, build_model

import headlong
from headlong import HeadlongError
from headlong.backends.draft_heads import DraftHead
from headlong.backends.quantized import QuantizedRunner
from headlong.core.costs import CostCurve
from headlong.models import design_files
from headlong.speculative import auto
from headlong.speculative.draft_models.proposer import DraftModelProposer
from headlong.speculative.nodes import as_draft
from headlong.speculative.proposer import Estimate
from headlong.speculative.proposer_stats import ProposerStats
from headlong.speculative.retrieval import proposer as retrieval
from headlong.speculative.trained.lattice import (
    DraftLattice,
    LatticePosition,
    LatticeScoring,
    probability_acceptance,
)
from headlong.speculative.trained.rescoring import NgramRescorer, count_ngrams
from headlong.speculative.trained.round import DraftRound

STEPS = 30


@pytest.fixture(scope="module", params=["mistral", "bart"])
def target(request, checkpoint):
    return checkpoint(request.param)


@pytest.fixture(scope="module")
def model(target):
    return load(target, reuse_prefixes=False)


@pytest.fixture
def free_rows(monkeypatch):
    """Whatever the clock says, a pass costs the same, so that trees are wide."""
    for name in ("seconds", "smooth_seconds"):
        monkeypatch.setattr(CostCurve, name, lambda _, rows, more=0: 1 + rows / 1000)


@pytest.fixture
def judged(checkpoint, drafter_for):
    return drafter_for(checkpoint(), f"lengths:drafter={drafter_for(checkpoint(), 'small', STEPS)}")


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6)
@given(prompt=PROMPTS, options=OPTIONS)
def test_every_kind_keeps_the_answer(model, target, drafter_for, kind, prompt, options):
    folder, slots = drafter_for(target, kind, STEPS), scheduler_of(model).slots
    plain = model.generate(prompt, draft="none", **options)
    for draft in (folder, f"trained:model={folder}", f"trained:model={folder},shape=chain"):
        assert answer_of(model.generate(prompt, draft=draft, **options)) == answer_of(plain)
    assert slots.in_use == 0


@pytest.mark.parametrize("kind", KINDS)
def test_batches_of_wide_trees_up_to_the_last_position(checkpoint, drafter_for, kind, free_rows):
    model, folder = load(checkpoint("gpt2")), drafter_for(checkpoint("gpt2"), kind, STEPS)
    prompts, options = [*sentences(5), [7, 8] * 122], {"eos_token_id": [], "max_new_tokens": 20}
    plain = model.generate_batch(prompts, draft="none", **options)
    drafted = model.generate_batch(prompts, draft=f"trained:model={folder}", **options)
    assert list(map(answer_of, drafted)) == list(map(answer_of, plain))
    assert len(plain[-1].token_ids) == 12
    assert sum(result.stats.drafted for result in drafted) > 20


def lattice_of(columns, informed, texts=(), weight=0.0):
    judgement = LatticeScoring(
        NgramRescorer(count_ngrams(texts)), weight, probability_acceptance(), [9]
    )
    return DraftLattice(columns, informed, LatticePosition(0, (-1, 0)), judgement)


def test_the_tree_is_the_likeliest_paths_of_the_lattice():
    columns = [[(1, 0.6), (2, 0.3)], [(3, 0.55), (4, 0.35), (9, 0.1)], [(5, 0.9), (6, 0.07)]]
    chances = {
        tuple(token for token, _ in path): math.prod(probability for _, probability in path)
        for depth in (1, 2, 3)
        for path in itertools.product(*columns[:depth])
        if (9, 0.1) not in path
    }
    for count in (1, 4, 9):
        draft = as_draft(list(itertools.islice(lattice_of(columns, 1).tree(3), count)))
        assert paths(draft) == set(sorted(chances, key=chances.get, reverse=True)[:count])
    # Where each column took the best of the last for granted, the runners-up are leaves.
    serial = as_draft(list(lattice_of(columns, 3).tree(3)))
    assert paths(serial) == {(1,), (2,), (1, 3), (1, 4), (1, 3, 5), (1, 3, 6)}


def test_ngrams_choose_a_path_whose_tokens_belong_together():
    columns = [[(1, 0.5), (2, 0.45)], [(4, 0.5), (3, 0.45)]]
    texts = [[0, 1, 3], [0, 2, 4]] * 20
    assert lattice_of(columns, 0, texts).chain(2) == [1, 4]
    assert lattice_of(columns, 0, texts, 0.4).chain(2) == [1, 3]
    rescored = dict(NgramRescorer(count_ngrams(texts)).rescored((0, 1), columns[1], 1.0))
    # Each token's 20 sightings in 120, then two contexts seen 20 times that back off by 4.
    after = {3: (20 + 4 * (20 + 4 / 6) / 24) / 24, 4: 4 * (4 / 6) / 24 / 24}
    assert rescored[3] / rescored[4] == pytest.approx(0.45 * after[3] / (0.5 * after[4]))
    assert sum(rescored.values()) == pytest.approx(0.95)


def test_a_drafter_that_is_sure_and_wrong_loses_its_credit():
    lattice = lattice_of([[(1, 0.9)]], 1)
    chance = lattice.scoring.chance
    assert chance(0.9, informed=True) == pytest.approx(0.9)
    for _ in range(100):
        lattice.check(lattice.root, 2)
    assert chance(0.9, informed=True) < 0.03
    assert chance(0.9, informed=False) == pytest.approx(0.9)
    assert chance(0.4, informed=True) == pytest.approx(0.4)


def test_ppd_drafts_in_the_checking_pass_what_pass_drafts_before_it(
    checkpoint, drafter_for, rounds, free_rows, monkeypatch
):
    model, folder = load(checkpoint()), drafter_for(checkpoint(), "prompt", STEPS)
    columns, read = {}, DraftRound.read

    def spy(current, scores, rows):
        ends = read(current, scores, rows)
        columns[len(current._trunk) - len(current.columns)] = current.columns
        return ends

    monkeypatch.setattr(DraftRound, "read", spy)
    rounds(model, draft=f"trained:model={folder},schedule=pass,length=4,shape=chain")
    before, columns = columns, {}
    monkeypatch.setattr(DraftHead, "run", None)
    seen = rounds(model, draft=f"trained:model={folder}")
    assert any(len(draft) and draft.probes for _, draft in seen)
    # The shortlist that PaSS scores is a part of the vocabulary that PPD does.
    compared = 0
    for length, guessed in columns.items():
        for ours, theirs in zip(guessed, before.get(length - 1, [])[1:], strict=False):
            common = [token for token, _ in ours if token in dict(theirs)]
            ratios = [dict(ours)[token] / dict(theirs)[token] for token in common]
            assert ratios == pytest.approx(ratios[:1] * len(ratios), rel=0.2)
            compared += len(common) > 1
    assert compared


@pytest.mark.parametrize(
    ("rule", "verdict", "length"),
    [
        ("fixed", None, 7),
        ("kangaroo,threshold=1", None, 1),
        # Each guess is kept with a chance of 0.8, and 1 - 0.8 ** 4 is the first above a half.
        ("specdec++,threshold=0.5", math.log(4), 4),
        ("adaeagle", 2.4, 2),
        ("adaeagle", 0.3, 0),
        ("pacer,threshold=0.52", math.log(4), 3),
        ("pacer,threshold=0.5", math.log(4), 7),
    ],
)
def test_each_rule_stops_where_it_should(llama, judged, rounds, monkeypatch, rule, verdict, length):
    judge = DraftRound.judge

    def scripted(current, network, tokens, vectors):
        return [verdict] * len((yield from judge(current, network, tokens, vectors)))

    monkeypatch.setattr(DraftRound, "judge", scripted)
    for answer, draft in rounds(llama, draft=f"trained:model={judged},length=7,stop={rule}")[1:]:
        assert len(draft) == min(length, 23 - len(answer))


def test_gad_plus_plus_keeps_more_of_a_block(checkpoint, drafter_for):
    model, folder = load(checkpoint("t5")), drafter_for(checkpoint("t5"), "block", STEPS)
    options = {"draft": f"trained:model={folder},shape=chain", "eos_token_id": []}
    passes = {
        verifier: model.generate(
            PROMPT, max_new_tokens=27, verifier=verifier, **options
        ).stats.passes
        for verifier in ("exact", "gad++:beta=1", f"gad++:beta={VOCABULARY},tau=1000")
    }
    exact, strict, loose = passes.values()
    assert exact == strict > loose == 3


def test_a_stepwise_drafter_serves_the_recipes_and_the_fair_verifiers(llama, judged, rounds):
    assert any(draft for _, draft in rounds(llama, draft=f"svip:model={judged}"))
    options = {"verifier": "rejection", "temperature": 1.0, "max_new_tokens": 9}
    assert llama.generate(PROMPT, draft=f"model:model={judged}", **options).stats.drafted


@pytest.mark.parametrize("kind", ["block", "mlp", "prompt"])
@pytest.mark.parametrize(
    ("trained_pace", "copy_pace", "used"),
    [(1e-9, 1e9, {DraftHead}), (1e9, 1e9, set()), (1e-9, 1e-12, {DraftHead, QuantizedRunner})],
)
def test_auto_runs_a_trained_drafter_where_it_pays(
    checkpoint, drafter_for, rounds, monkeypatch, free_rows, kind, trained_pace, copy_pace, used
):
    model, ran = load(checkpoint()), set()
    model.generate(PROMPT, draft="model", max_new_tokens=3)  # Builds the copy.
    of_copy = scheduler_of(model).target.tenant_state.of(ProposerStats, "int4")
    monkeypatch.setattr(
        ProposerStats, "tpot", lambda stats, *_: copy_pace if stats is of_copy else trained_pace
    )
    monkeypatch.setattr(ProposerStats, "measured", True)
    estimate = DraftModelProposer.estimate
    monkeypatch.setattr(
        DraftModelProposer, "estimate", lambda *given: estimate(*given) and Estimate(copy_pace)
    )
    for runner in (DraftHead, QuantizedRunner):
        run = runner.run
        monkeypatch.setattr(runner, "run", lambda s, b, run=run: ran.add(type(s)) or run(s, b))
    rounds(model, draft=drafter_for(checkpoint(), kind, STEPS))
    assert ran == (used - {DraftHead} if kind == "prompt" else used)


@pytest.mark.rests
@pytest.mark.parametrize(("passes", "woken"), [(1, 0), (0.001, 16)])
def test_retrieval_rests_behind_a_drafter_that_always_wins(
    checkpoint, drafter_for, free_rows, monkeypatch, passes, woken
):
    """Beside a slow model, retrieval costs too little to do without it."""
    model = load(checkpoint("t5"))
    options = {"draft": drafter_for(checkpoint("t5")), "max_new_tokens": 6, "eos_token_id": []}
    asked = []

    def estimate(*_):
        asked.append(1)
        return Estimate(1.001)

    monkeypatch.setattr(retrieval.RetrievalProposer, "estimate", estimate)
    monkeypatch.setattr(auto, "perf_counter", lambda: len(asked) * passes)
    monkeypatch.setattr(ProposerStats, "tpot", lambda *_: 1e-9)

    prompts = list(dict.fromkeys(sentences(99)))

    def challenges(requests, prompt=None, **more):
        count = 0
        for _ in range(requests):
            before = len(asked)
            model.generate(prompt or prompts.pop(), **options, **more)
            count += len(asked) > before
        return count

    challenges(32)
    assert challenges(16) == woken
    assert challenges(3, prediction="the") == 3
    # An answer is kept although retrieval rests, and the same input wakes it.
    assert challenges(4, prompts.pop()) >= 3


def test_a_rounds_work_is_priced_at_the_latest_timings():
    target, drafter, form = CostCurve(2, 0.1), CostCurve(2, 0.1), ProposerStats()
    form.record([(drafter, 8)], [1.0])
    target.observe(2, 0, 0.004)
    drafter.observe(8, 0, 0.001)
    assert form.tpot(target, 1) == pytest.approx(0.0025)
    assert not form.measured


def test_a_whole_chain_has_the_span_of_its_training(llama, judged, rounds):
    _, (_, first), *_ = rounds(llama, draft=f"trained:model={judged},shape=chain")
    assert len(first) == 8


def test_heads_keep_their_state_through_the_rounds_of_another_arm(
    checkpoint, drafter_for, llama, rounds
):
    arm = f"trained:model={drafter_for(checkpoint(), 'heads')};shape=chain"
    seen = rounds(llama, draft=f"bandit:arms=none+{arm}")
    after_a_pause = [now for (_, last), (_, now) in itertools.pairwise(seen) if not last]
    assert sum(map(bool, after_a_pause)) > 2


def test_bench_and_the_drop_in_take_a_trained_drafter(checkpoint, drafter_for, tmp_path):
    folder = drafter_for(checkpoint("t5"), "hybrid", STEPS)
    draft, source, report = f"trained:model={folder}", tmp_path / "in.txt", tmp_path / "out.json"
    source.write_text("\n".join(sentences(3)))
    flags = ["--draft", draft, "--draft", folder, "--max-new-tokens", 9, "--json", report]
    assert invoke("bench", *map(str, [checkpoint("t5"), source, *flags])).exit_code == 0
    assert {
        method["speed"]["identical"] for method in json.loads(report.read_text())["methods"]
    } == {3}
    model, ids = build_model("t5"), torch.tensor([PROMPT])
    options = {"max_new_tokens": 9, "output_scores": True, "return_dict_in_generate": True}
    ours = model.generate(ids, custom_generate=headlong.custom_generate, draft=draft, **options)
    assert torch.equal(ours.sequences, model.generate(ids, **options).sequences)


def test_a_drafter_loads_by_hub_name_without_pytorch(checkpoint, drafter_for, tmp_path):
    repository, commit = tmp_path / "models--someone--drafter", "0" * 40
    shutil.copytree(drafter_for(checkpoint()), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    load(checkpoint())  # Its tokenizer is converted once, by transformers.
    script = f"""
import os, sys
os.environ.update(HF_HUB_CACHE={str(tmp_path)!r}, HF_HUB_OFFLINE="1")
sys.modules["torch"] = sys.modules["accelerate"] = None
import headlong
model = headlong.load({str(checkpoint())!r})
print(model.generate("the", draft="trained:model=someone/drafter,shape=chain").stats.drafted)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) > 0


@pytest.mark.parametrize("precision", ["full", "bfloat16", "int4"])
def test_a_model_is_known_in_any_precision(checkpoint, drafter_for, rounds, precision):
    for stored in ("float32", "bfloat16"):
        model = load(checkpoint("llama", stored), precision=precision)
        rounds(model, draft=f"trained:model={drafter_for(checkpoint(), 'adapter')},shape=chain")


def test_mistakes_say_what_to_change(checkpoint, drafter_for, llama, folder, tmp_path):
    block, copy = drafter_for(checkpoint()), tmp_path / "copy"
    tuned = load(checkpoint("llama-biased"))
    cases = [
        (tuned, block, "was trained for .* not this model's"),
        (load(checkpoint(), backend="torch"), block, "do not run on the torch back end"),
        (llama, "trained", "no drafter that headlong train made"),
        (llama, f"trained:model={folder}", "no drafter that headlong train made"),
        (llama, f"svip:model={block}", "kind block, which this method cannot run"),
        (llama, f"trained:model={block},stop=fixed", "kind adapter, small or lengths"),
        (llama, f"trained:model={drafter_for(checkpoint(), 'small')},stop=pacer", "kind lengths"),
    ]
    for model, draft, cause in cases:
        with pytest.raises(HeadlongError, match=cause):
            model.generate("the", draft=draft)
    with pytest.raises(HeadlongError, match="is a trained drafter"):
        headlong.load(block)

    def rewrite(name, change):
        shutil.copytree(block, copy, dirs_exist_ok=True)
        (copy / name).write_bytes(change((copy / name).read_bytes()))

    damages = [
        ("config.json", lambda b: b.replace(b'version": 1', b'version": 3'), "Upgrade Headlong"),
        ("drafter.safetensors", lambda b: b[:-9], "damaged or incomplete"),
        ("drafter.safetensors", lambda b: b.replace(b"Embed", b"Embex"), "damaged or incomplete"),
        ("drafter.safetensors", lambda b: b.replace(b"t.tokens", b"t.tokenx"), "damaged"),
        ("drafter.safetensors", lambda b: b.replace(b'block\\": {', b'blocx\\": {'), "damaged"),
        ("drafter.safetensors", lambda b: b.replace(b'span\\": 8', b'span\\": 7'), "masks do not"),
        ("drafter.safetensors", lambda b: b.replace(b'spread\\": 1', b'spread\\": 2'), "not fit"),
    ]
    for name, change, cause in damages:
        rewrite(name, change)
        with pytest.raises(HeadlongError, match=cause):
            llama.generate("the", draft=copy)


# What follows is version 1 of the stored format. It must open in every later release.


def test_version_1_knows_a_model_by_this_fingerprint(t5):
    variants = scheduler_of(t5).backend.variants
    assert variants.fingerprint() == "828e25f8895ad244d7903e066595457c", T5


def test_version_1_names_these_parts():
    # A part that sets one of these cannot be stored.
    later = {
        "Network": "feedback",
        "Projection": "quantizable scale",
        "Embed": "takes_vectors",
        "Linear": "routing",
        "Angles": "long_frequencies long_from scale",
        "Rotate": "head_size",
        "Attend": "sinks softcap",
    }
    for name, (kind, names) in design_files._STORED.items():
        assert {*names.values(), *later.get(name, "").split()} == {
            field.name for field in fields(kind)
        }
    assert {kind: " ".join(names) for kind, (_, names) in design_files._STORED.items()} == {
        "Design": "kind span networks masks head shortlist ngrams",
        "Network": "operations result spread head",
        "Projection": "weights norm bias activation gated",
        "Norm": "weight epsilon bias",
        "Embed": "table scale out",
        "Load": "out",
        "AddPositions": "table offset out",
        "Normalise": "norm source out add_to_out offset groups",
        "Linear": "projection source out add_to_out",
        "Angles": "frequencies out",
        "Rotate": "buffer heads angles",
        "Store": "buffer offset plane",
        "Attend": "queries out heads scale cross distance_bias window radius plane",
        "KeepOutputs": "buffers",
    }


def test_a_drafter_of_version_1_opens(t5, tmp_path, rounds):
    """Its head has three tokens, and a bias that always favours the second."""

    def part(kind, /, **members):
        return {"type": kind, "fields": members}

    def named(kind, name):
        return {"type": kind, "name": name}

    hidden, tokens = {"type": "Buffer", "number": 0, "width": 512}, [5, 644, 1000]
    embed = part("Embed", table=named("Matrix", "target.tokens"), scale=1.0, out=hidden)
    design = part(
        "Design",
        kind="small",
        span=8,
        networks={"step": part("Network", operations=[embed], result=hidden, spread=1, head=None)},
        masks=None,
        head=part("Projection", weights=[named("Matrix", "head")], bias=named("Array", "bias")),
        shortlist=named("Array", "shortlist"),
        ngrams=named("Array", "ngrams"),
    )
    arrays = {
        "head": np.zeros((3, 512), np.float32),
        "bias": np.array([0, 2, 1], np.float32),
        "shortlist": np.array(tokens, np.int32),
        "ngrams": np.array([[-1, -1, 5, 1]], np.int32),
    }
    save_file(arrays, tmp_path / "drafter.safetensors", {"design": json.dumps(design)})
    target = {"name": T5, "fingerprint": "828e25f8895ad244d7903e066595457c"}
    config = {"format": "headlong-drafter", "format_version": 1, "kind": "small", "target": target}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (_, first), *_ = rounds(t5, draft=f"trained:model={tmp_path},stop=fixed,length=2")
    assert list(first.tokens) == [644, 644]
