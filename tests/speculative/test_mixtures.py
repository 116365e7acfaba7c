"""What a draft costs on a mixture of experts, and drafts from a few of them."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from support import draft_context, open_sequence, request_for, run_rows, scheduler_of
from tiny import VOCABULARY

import headlong
from headlong.backends import mixtures
from headlong.backends.quantized import QuantizedDecoder
from headlong.core.costs import CostCurve, ExpertCosts
from headlong.core.draft import Draft, Origin
from headlong.speculative.draft_models import quantized
from headlong.speculative.draft_models.selection import open_model
from headlong.speculative.sizing import paying_count

TOKENS = random.Random(0).choices(range(2, VOCABULARY - 5), k=8)


def routes(model, program):
    """[layers, rows, active] of TOKENS."""
    decoder = scheduler_of(model).backend.variants.decoder
    numbers = list(mixtures.routes_of(program))
    runner = decoder.runner(mixtures.with_routes(program, numbers))
    rows = open_sequence(model, []).rows(TOKENS[:1], Draft.chain(TOKENS[1:], Origin.INPUT))
    (scores,) = runner.run([rows])
    return mixtures.chosen_experts(scores.outputs[mixtures.ROUTES], len(numbers))


def test_independent_rows_touch_as_many_experts_as_chance_has_it():
    costs, rng = ExpertCosts(128, 8, 0.75), random.Random(0)
    for _ in range(200):
        costs.observe(8, len({e for _ in range(8) for e in rng.sample(range(128), 8)}) / 128)
    assert [128 * costs.touched(rows) for rows in (1, 4, 16)] == pytest.approx([8, 29, 82], 0.04)
    assert costs.reading(1) == pytest.approx(1)
    assert costs.reading(np.inf) == pytest.approx(0.25 + 0.75 * 16)


def test_a_mixture_gets_a_smaller_draft_unless_its_rows_share_their_experts():
    def paying(experts):
        return paying_count(
            [0.6**n for n in range(1, 9)], draft_context(8, CostCurve(4, 0.1, None, experts))
        )

    alike = ExpertCosts(128, 8, 0.75)
    for _ in range(99):
        alike.observe(8, 8 / 128)
    assert paying(ExpertCosts(128, 8, 0.75)) < paying(None) - 1
    assert paying(alike) == paying(None)


def test_the_price_of_a_pass_follows_the_experts_that_passes_touch(checkpoint):
    model = headlong.load(checkpoint("qwen3-moe"))
    backend = scheduler_of(model).backend
    decoder = backend.variants.decoder
    chosen = routes(model, decoder.program)[:, :2]
    for _ in range(200):
        run_rows(open_sequence(model, []).rows(TOKENS[:1], Draft.chain(TOKENS[1:2], Origin.INPUT)))
    touched = np.mean([len(set(layer.flat)) for layer in chosen]) / 7
    assert backend.experts.touched(2) == pytest.approx(min(touched, 1 - (4 / 7) ** 2), 0.01)
    everything = sum(one.matrix.bytes for one in (*decoder.program.linear_layers(), decoder.head))
    assert backend.pass_bytes * backend.experts.reading(np.inf) == pytest.approx(everything, 1e-3)
    assert backend.pass_bytes < 0.9 * everything


@pytest.mark.parametrize("kind", ["granitemoe", "gpt-oss"])
def test_restricted_routers_choose_the_best_of_the_allowed_experts(checkpoint, kind):
    model = headlong.load(checkpoint(kind))
    program = scheduler_of(model).backend.variants.decoder.program
    allowed = np.array([[1, 0, 1, 0, 1], [0, 1, 1, 1, 0]], bool)
    free, held = routes(model, program), routes(model, mixtures.restricted(program, allowed))
    assert all(row[layer].all() for row, layer in zip(allowed, held, strict=True))
    unaffected = allowed[0][free[0][:, 0]]
    assert 0 < unaffected.sum() < len(TOKENS)
    assert (held[0][unaffected, 0] == free[0][unaffected, 0]).all()


def test_hot_experts_draft_better_the_more_there_are(checkpoint, llama):
    model, options = (
        headlong.load(checkpoint("qwen3-moe")),
        {"max_new_tokens": 99, "min_new_tokens": 99},
    )
    few, every = (model.generate(TOKENS, draft=f"hot-experts:share={n}", **options) for n in (0, 1))
    assert few.token_ids == every.token_ids
    assert every.stats.passes < few.stats.passes
    with pytest.raises(headlong.HeadlongError, match="needs a mixture"):
        llama.generate(TOKENS, draft="hot-experts")


@pytest.mark.parametrize(("kind", "share"), [("llama", 4), ("qwen3-moe", 0.02)])
def test_building_a_mixtures_copy_gets_a_small_share_of_the_time(
    checkpoint, monkeypatch, kind, share
):
    model = headlong.load(checkpoint(kind))
    drafter = open_model("int4", request_for(model, TOKENS), scheduler_of(model).target)
    one_pass, clock = drafter._target_costs.seconds(1), [0.0]

    def build_some(_):
        clock[0] += 4.01 * one_pass

    monkeypatch.setattr(QuantizedDecoder, "build_some", build_some)
    monkeypatch.setattr(quantized, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    for _ in range(2000):
        drafter.note_missed(1000 * one_pass)
    assert clock[0] / one_pass / 2000 == pytest.approx(share, 0.11)
