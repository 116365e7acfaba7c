"""Shortened targets and the methods that draft with them, against transformers."""

import json
from contextlib import closing

import numpy as np
import pytest
import tiny
from draft_models import PROMPT, forward, load
from support import open_sequence, run_rows, scheduler_of

from headlong.core.draft import Draft, Origin
from headlong.speculative.baselines import block_search
from headlong.speculative.baselines.early_exit import ExitStats

# The last matrix of each block of a layer. With it at zero, the block adds nothing.
BLOCK_ENDS = {
    "llama": ["model.layers.{}.self_attn.o_proj", "model.layers.{}.mlp.down_proj"],
    "gpt2": ["transformer.h.{}.attn.c_proj", "transformer.h.{}.mlp.c_proj"],
    "bart": [
        f"model.decoder.layers.{{}}.{name}"
        for name in ("self_attn.out_proj", "encoder_attn.out_proj", "fc2")
    ],
}


def silenced(kind, blocks, **settings):
    model = tiny.build_model(kind, settings)
    for block in blocks:
        layer, place = divmod(block, len(BLOCK_ENDS[kind]))
        for weight in model.get_submodule(BLOCK_ENDS[kind][place].format(layer)).parameters():
            weight.data.zero_()
    return model


def variant_logits(model, runner, tokens):
    with closing(open_sequence(model, PROMPT)) as sequence, closing(sequence.branch(runner)) as own:
        rows = own.rows(tokens[:1], Draft.chain(tokens[1:], Origin.INPUT))
        if runner is not scheduler_of(model).backend.variants.layerwise:
            return run_rows(rows)[0]
        (scores,) = runner.run([rows])
        return np.array([scores.logits(row) for row in scores.rows])


@pytest.mark.parametrize("kind", BLOCK_ENDS)
def test_skipped_blocks_and_early_exits(checkpoint, kind):
    model, tokens = load(checkpoint(kind)), [2, 70, 80, 90]
    variants = scheduler_of(model).backend.variants
    given = (PROMPT, tokens[1:]) if kind == "bart" else (tokens, [])
    for blocks in ({0}, {1, 2}, {3}):
        ours = variant_logits(model, variants.skipping(frozenset(blocks)), tokens)
        theirs = forward(silenced(kind, blocks), *given).logits[0]
        np.testing.assert_allclose(ours, theirs, atol=2e-4)

    short = tiny.build_model(kind, {"decoder_layers" if kind == "bart" else "num_hidden_layers": 1})
    short.load_state_dict(tiny.build_model(kind).state_dict(), strict=False)
    exits = [variant_logits(model, variants.first_layers(count), tokens) for count in (1, 2)]
    np.testing.assert_allclose(exits[0], forward(short, *given).logits[0], atol=2e-4)
    assert np.array_equal(variant_logits(model, variants.layerwise, tokens), np.concatenate(exits))


def test_layers_are_named_from_one(saved, rounds):
    model = load(saved(silenced("llama", [2, 3])), reuse_prefixes=False)
    for name in ("exit-1", "skip-2"):
        assert len(rounds(model, draft=f"svip:model={name},entropy=100,length=5")) == 5
    assert len(rounds(model, draft="svip:model=skip-1,entropy=100,length=5")) > 12


def test_del_exits_where_the_later_layers_add_nothing(saved, rounds, monkeypatch):
    model = load(saved(silenced("llama", range(4, 12), num_hidden_layers=6)))
    variants, exits = scheduler_of(model).backend.variants, []
    first_layers = variants.first_layers
    monkeypatch.setattr(variants, "first_layers", lambda n: exits.append(n) or first_layers(n))
    seen = rounds(model, draft="del")
    assert set(exits) == {2}
    assert sum(len(draft) + 1 for _, draft in seen) == 24


def test_del_weighs_agreement_against_depth():
    rng = np.random.default_rng(0)
    for _ in range(40):
        rates = np.sort(rng.random(7)) * rng.random()
        _, length, layer = max(
            (sum(rate**n for n in range(length + 1)) / (length * layer + 8), length, layer)
            for layer, rate in enumerate(rates, 1)
            for length in range(19)
        )
        tally = ExitStats(10.0, 10 * rates, 9 * rates, 3 * (1 - rates))
        assert tally.best_exit(18) == (layer if length else None)
        assert tally.least_confidence(layer) == pytest.approx(0.6)


@pytest.fixture
def examples(tmp_path):
    lines = [{"domain": "a", "prompt": PROMPT}, {"domain": "b", "prompt": "one two three"}]
    (path := tmp_path / "examples.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


def test_knn_ssd_finds_idle_blocks_and_keeps_them(saved, rounds, examples, monkeypatch, tmp_path):
    monkeypatch.setenv("HEADLONG_CACHE", str(tmp_path))
    folder = saved(silenced("llama", [1, 4], num_hidden_layers=3))
    draft = f"knn-ssd:examples={examples},skip=0.34,confidence=0"
    assert len(rounds(load(folder), draft=draft)) == 4
    files = list((tmp_path / "skipped-blocks").iterdir())
    assert [json.loads(file.read_text()) for file in files] == [
        {"version": 1, "blocks": [1, 4]}
    ] * 2
    with monkeypatch.context() as patch:
        patch.setattr(block_search._Trials, "search", lambda *_: pytest.fail("It searched again."))
        assert len(rounds(load(folder), draft=draft)) == 4
    for file, text in zip(files, ['{"version": 2, "blocks": [0]}', "{"], strict=True):
        file.write_text(text)
    assert len(rounds(load(folder), draft=draft)) == 4


def test_knn_ssd_takes_the_blocks_of_the_nearest_example(checkpoint, examples, monkeypatch):
    model, found = load(checkpoint()), iter([[0], [3]])
    variants, used = scheduler_of(model).backend.variants, []
    skipping = variants.skipping
    monkeypatch.setenv("HEADLONG_CACHE", str(examples.parent))
    monkeypatch.setattr(block_search._Trials, "search", lambda *arguments: next(found))
    monkeypatch.setattr(
        variants, "skipping", lambda blocks: used.append(blocks) or skipping(blocks)
    )
    for prompt, block in [("one one two three", 3), (PROMPT[1:], 0)]:
        model.generate(prompt, draft=f"knn-ssd:examples={examples}", max_new_tokens=4)
        assert used[-1] == {block}
