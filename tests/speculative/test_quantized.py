"""The target's quantized copy: its weights, its scores, its shortlist, and when it is built."""

import pickle
import random
from contextlib import closing

import numpy as np
import pytest
from support import T5, ListScores, answer_of, chain_logits, open_sequence, run_rows, scheduler_of
from tiny import VOCABULARY

import headlong
from headlong.backends.native.executor import NativeExecutor
from headlong.core import _native
from headlong.core.costs import CostCurve
from headlong.core.draft import Draft, Origin
from headlong.speculative.draft_models.shortlist import Shortlist

INT4, NONE = _native.Precision.int4, _native.Activation.none


@pytest.fixture(params=_native.kernel_sets())
def engine(request):
    return _native.Engine(request.param, 2)


@pytest.mark.parametrize("precision", ["full", "bfloat16", "int8", "int4"])
def test_reading_gives_the_weights_that_are_multiplied(engine, precision):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(70, 45)).astype(np.float32)
    factors = rng.uniform(0.5, 2, 45).astype(np.float32) if "int" in precision else None
    matrix = engine.pack([weights], False, _native.Precision[precision], factors)
    head = _native.LMHeadKernel(engine, _native.NativeProjection(matrix, None, None, NONE))
    head.prepare(np.eye(45, dtype=np.float32))
    multiplied = np.array([head.logits(row) for row in range(45)]).T
    np.testing.assert_allclose(matrix.read(range(70)), multiplied, rtol=1e-5)


def test_a_copy_and_its_selections(engine):
    rng = np.random.default_rng(1)
    weights = rng.normal(size=(200, 70)).astype(np.float16)
    factors = rng.uniform(0.5, 2, 70).astype(np.float32)
    exact = engine.pack([weights], False)
    copy = engine.quantize(exact, INT4, factors)
    rows = engine.pack([weights], False, INT4, factors).read(range(200))
    np.testing.assert_array_equal(copy.read(range(200)), rows)

    chosen = rng.permutation(200)[:90].tolist()
    first = copy.select(chosen[:37], None)
    second = copy.select(chosen[37:], first)
    np.testing.assert_array_equal(first.read(range(37)), rows[chosen[:37]])
    np.testing.assert_array_equal(second.read(range(90)), rows[chosen])
    head = _native.LMHeadKernel(engine, _native.NativeProjection(exact, None, None, NONE))
    for misfit in [
        lambda: exact.select([0], None),
        lambda: first.select([0], None),
        lambda: copy.select([], None),
        lambda: copy.select([200], None),
        lambda: copy.select(range(111), second),
        lambda: copy.select([0], copy),
        lambda: engine.quantize(exact, INT4, factors).select([0], first),
        lambda: engine.quantize(exact, _native.Precision.full, factors),
        lambda: first.read([37]),
        lambda: head.logits_of(rows, 0, [200]),
        lambda: head.logits_of(rows, 200, [0]),
        lambda: head.logits_of(rows[:, :9].copy(), 0, [0]),
    ]:
        with pytest.raises(ValueError, match=r"\w"):
            misfit()

    head.prepare(rows[:3])
    assert head.logits_of(rows, 2, [199, 0, 41]) == head.logits(2)[[199, 0, 41]].tolist()


def built_copy(model, bits):
    copy = scheduler_of(model).backend.variants.quantized(bits)
    while copy.runner is None:
        copy.build_some()
    return copy


@pytest.mark.parametrize("kind", ["llama", "gemma3", "t5", "bart"])
def test_the_copy_scores_like_the_target_and_leaves_its_cache_alone(checkpoint, kind):
    rng = random.Random(2)
    source, text = ([rng.randrange(VOCABULARY) for _ in range(30)] for _ in range(2))
    model = headlong.load(checkpoint(kind))
    expected = chain_logits(model, source, text)[20:]
    copy, rest = built_copy(model, 8), Draft.chain(text[21:], Origin.INPUT)
    assert copy.runner.pass_bytes >= copy.bytes
    listed = sorted({*expected.argmax(axis=1).tolist(), *range(0, VOCABULARY, 5)})
    shortlisted = copy.shortlisted(listed[:3])
    shortlisted.restrict(listed)
    assert shortlisted.pass_bytes < copy.runner.pass_bytes

    with closing(open_sequence(model, source)) as sequence:
        run_rows(sequence.rows(text[:20], scored=False))
        sequence.accept()
        for runner in (copy.runner, shortlisted):
            with closing(sequence.branch(runner)) as branch:
                (scores,) = runner.run([branch.rows(text[20:21], rest)])
                for row, logits in enumerate(expected):
                    for token, logit in scores.top(row, 3):
                        assert logit == pytest.approx(logits[token], abs=0.15 * float(logits.std()))
                        assert scores.logits(row)[token] == logit
                    assert logits[scores.best(row)] > logits.max() - 0.15 * logits.std()
                scored = np.flatnonzero(np.isfinite(scores.logits(0))).tolist()
                assert scored == (listed if runner is shortlisted else list(range(VOCABULARY)))
        np.testing.assert_array_equal(run_rows(sequence.rows(text[20:21], rest))[0], expected)
    assert scheduler_of(model).slots.in_use == 0


def listed_after(shortlist, tokens, logits, miss_cost=5):
    for token in tokens:
        shortlist.learn(ListScores([logits]))
        shortlist.note_written([token], set())
        shortlist.refresh(miss_cost)
    return set(shortlist.tokens)


def test_the_shortlist_follows_the_text():
    rng, shortlist = random.Random(3), Shortlist(8000)
    logits = np.zeros(8000, np.float32)
    logits[5000:5900] = 4
    listed = listed_after(shortlist, rng.choices(range(5000, 5900), k=400), logits)
    assert len(listed) == 1000
    assert listed >= set(range(5000, 5900))
    before = shortlist.tokens
    rare = min(set(range(8000)) - listed)
    shortlist.include({5000, rare})
    assert list(shortlist.tokens) == [*before, rare]
    assert not listed_after(shortlist, rng.choices(range(8000), k=400), logits)


def test_the_shortlist_does_not_keep_the_order_of_a_text():
    def state_after(text):
        shortlist = Shortlist(8000)
        listed_after(shortlist, [1] * 24, -np.arange(8000, dtype=np.float32))
        shortlist.note_written(text, set())
        return pickle.dumps(shortlist)

    assert state_after([20, 30, 40]) == state_after([40, 20, 30])


@pytest.fixture
def given_costs(monkeypatch):
    """Passes cost what their bytes say, and nothing depends on the clock."""
    monkeypatch.setattr(CostCurve, "observe", lambda *_: None)


GERMAN = (
    "translate English to German: The ferry leaves the harbour long before the bakery opens, and "
    "most of the passengers sleep until the first towers of the city rise out of the haze."
)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8}, {"repetition_penalty": 1.3}])
def test_auto_builds_the_copy_once_it_would_have_paid(given_costs, options):
    model = headlong.load(T5, remember=False)
    copy = scheduler_of(model).backend.variants.quantized(4)
    options |= {"seed": 5, "logprobs": 1}
    model.generate(GERMAN, max_new_tokens=8, **options)
    assert copy.runner is None
    plain = model.generate(GERMAN, draft="none", **options)
    for _ in range(3):
        drafted = model.generate(GERMAN, **options)
        assert answer_of(drafted) == answer_of(plain)
    assert drafted.stats.passes < plain.stats.passes / 2.5


def test_auto_does_without_the_copy_when_memory_is_short(given_costs, llama, monkeypatch):
    monkeypatch.setattr(NativeExecutor, "available_memory", lambda _: 1000)
    llama.generate([5, 6, 7], min_new_tokens=200, max_new_tokens=200, temperature=5)
    assert scheduler_of(llama).backend.variants.quantized(4).runner is None
    with pytest.raises(headlong.HeadlongError, match="memory is short"):
        llama.generate([5, 6, 7], draft="auto:model=int4")


def test_a_full_batch_builds_no_copy(given_costs, llama):
    prompts = [[token] for token in range(5, 69)]
    llama.generate_batch(prompts, batch_size=64, min_new_tokens=30, max_new_tokens=30, draft="auto")
    assert scheduler_of(llama).backend.variants.quantized(4).runner is None


def test_a_copy_must_have_fewer_bits(checkpoint):
    model = headlong.load(checkpoint(), precision="int8")
    with pytest.raises(headlong.HeadlongError, match="precision above int8"):
        model.generate([5], draft="auto:model=int8")
    built_copy(model, 4)
    drafted = model.generate([5], draft="auto:model=int4", max_new_tokens=30)
    assert answer_of(drafted) == answer_of(model.generate([5], draft="none", max_new_tokens=30))
