"""Drafters that read the target's hidden states, as proposers."""

import functools
import json
import shutil
from unittest import mock

import gguf_files
import numpy as np
import published
import pytest
import tiny
from contract.cases import ANY_OPTIONS, ANY_PROMPT
from draft_models import ENDLESS, PROMPT, load, paths
from drafters import invoke
from hypothesis import given, settings
from published import CONFIGS, DEPTH, LLAMA, save_drafter, unquantized, watched_logits
from safetensors.numpy import load_file, save_file
from support import answer_of, scheduler_of

import headlong
from headlong import HeadlongError, HeadlongWarning
from headlong.backends.draft_heads import DraftHead
from headlong.checkpoint.files import locate
from headlong.checkpoint.tensors import widen
from headlong.core.costs import CostCurve
from headlong.core.draft import ROOT, Origin
from headlong.speculative.acceptance import AcceptanceModel
from headlong.speculative.nodes import DraftNode
from headlong.speculative.trained import base, features
from headlong.speculative.trees import pooled

KINDS = ["eagle3", "dflash-sliding", "dspark-rnn", "dflash2"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return tiny.save_checkpoint(folder, "qwen3", settings={"num_hidden_layers": DEPTH})


@pytest.fixture(scope="module")
def drafter(target, tmp_path_factory):
    @functools.cache
    def make(name):
        folder = save_drafter(tmp_path_factory.mktemp(name) / "drafter", CONFIGS[name], target)
        # Sharper logits, so that its drafts are worth their rows.
        weights = load_file(folder / "model.safetensors")
        save_file(
            weights | {"norm.weight": 3 * weights["norm.weight"]}, folder / "model.safetensors"
        )
        return folder

    return make


@pytest.fixture
def fixed_costs(monkeypatch):
    """Trees then depend on the drafter's logits alone."""
    monkeypatch.setattr(CostCurve, "terms", lambda *_: ([1.0], 0.05))
    monkeypatch.setattr(CostCurve, "smooth_seconds", lambda _, rows, more=0: 1 + rows / 100)
    monkeypatch.setattr(CostCurve, "observe", lambda *_: None)
    monkeypatch.setattr(AcceptanceModel, "record", lambda *_: None)
    monkeypatch.setattr(base.NetworkProposer, "_tpot", lambda *_: 20.0)


@pytest.fixture(scope="module")
def model(target):
    return load(target, reuse_prefixes=False)


@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=6)
@given(prompt=ANY_PROMPT, options=ANY_OPTIONS)
def test_the_answer_is_that_of_plain_decoding(model, drafter, name, prompt, options):
    folder, plain = drafter(name), model.generate(prompt, draft="none", **options)
    for draft in (folder, f"trained:model={folder}", f"trained:model={folder},shape=chain"):
        assert answer_of(model.generate(prompt, draft=draft, **options)) == answer_of(plain)
    assert scheduler_of(model).slots.in_use == 0


@pytest.mark.parametrize("family", ["granitemoe", "phi3", "qwen3.5", "gemma4", "bart"])
def test_any_family_gives_the_inputs_of_its_layers(checkpoint, tmp_path, family):
    """The same states in chunks, in trees and beside other requests as one token at a time."""
    model = load(checkpoint(family), reuse_prefixes=False)
    program = scheduler_of(model).backend.variants.decoder.program
    layers = [program.blocks[-1].layer + 1, 1]
    config = CONFIGS["eagle3"] | {"eagle_aux_hidden_state_layer_ids": layers}
    config["transformer_layer_config"] = LLAMA | {"hidden_size": program.hidden.width}
    folder = save_drafter(tmp_path / "drafter", config, checkpoint(family))
    options = ENDLESS | {"logprobs": 1, "num_beams": 1}
    plain = model.generate(PROMPT, draft="none", **options)
    with watched_logits(1) as alone:
        model.generate(PROMPT, draft=f"trained:model={folder}", **options)
    scheduler_of(model).prefill_rows = 5, 5
    runner = model._runner
    with watched_logits(1) as seen, published.retrieval_that_knows(plain.token_ids):
        drafts = {"none": [7, 8, 9] * 7, str(folder): PROMPT}
        tasks = [runner.prepare(one, options | {"draft": draft}) for draft, one in drafts.items()]
        _, result = runner.in_order(tasks, 2)
    assert answer_of(result) == answer_of(plain)
    expected = {len(answer): logits for answer, _, logits in alone}
    assert 3 < len(seen) < len(alone)
    for answer, _, logits in seen:
        np.testing.assert_allclose(logits, expected[len(answer)], atol=1e-4)


def test_the_engines_loop_grows_the_tree_that_python_grows(target, drafter, rounds, fixed_costs):
    def trees(**options):
        seen = rounds(load(target), draft=f"trained:model={drafter('eagle3')}", **options)
        return [paths(draft) for _, draft in seen]

    for options in {}, {"temperature": 0.7, "top_k": 4, "seed": 2}:
        with mock.patch("headlong.backends.draft_heads._add_loop"):
            expected = trees(**options)
        assert trees(**options) == expected
        assert max(len(path) for tree in expected for path in tree) > 2
        assert max(map(len, expected)) > 8


@pytest.fixture
def context_rows(monkeypatch):
    """For each pass that fills a drafter's cache, its rows and the length of its table."""
    seen, run = [], DraftHead.run

    def spy(head, batch):
        seen.extend(
            (len(rows.tokens), len(rows.table)) for rows in batch if rows.vectors is not None
        )
        return run(head, batch)

    monkeypatch.setattr(DraftHead, "run", spy)
    return seen


@pytest.mark.parametrize(("name", "kept"), [("dflash", 12), ("eagle3", 11)])
def test_a_cached_prefix_keeps_the_drafters_keys_too(target, drafter, context_rows, name, kept):
    """EAGLE's keys for the last token were made with the token after it, which differs."""
    model, options = (
        load(target),
        {"draft": f"trained:model={drafter(name)}", "max_new_tokens": 3},
    )
    model.generate(PROMPT, **options)
    assert context_rows[0] == (12, 12)
    context_rows.clear()
    model.generate([*PROMPT, 7, 8, 9], **options)
    assert context_rows[0] == (3, kept + 3)
    # What was cached without it leaves a gap.
    model.generate(other := [9, *PROMPT], draft="none", max_new_tokens=3)
    context_rows.clear()
    model.generate([*other, 7, 8], **options)
    assert context_rows[0] == (2, 2)


def test_of_a_long_prompt_it_reads_the_end_in_chunks(target, drafter, context_rows, monkeypatch):
    monkeypatch.setattr(features, "_MAX_UNREAD", 600)
    for name in "dflash", "eagle3":
        context_rows.clear()
        load(target).generate(
            [7, 8, 9] * 300, draft=f"trained:model={drafter(name)}", max_new_tokens=3
        )
        assert context_rows[:2] == [(512, 512), (88, 600)]


def test_cape_offers_more_tokens_where_the_drafter_is_unsure(target, drafter, rounds):
    widths = set()
    with mock.patch.object(AcceptanceModel, "record"):
        seen = rounds(load(target), draft=f"trained:model={drafter('eagle3')},shape=cape")
    for _, draft in seen[1:-6]:
        assert max(draft.depths()) == len(set(draft.parents)) == 5
        for parent in set(draft.parents):
            top = max(draft.probabilities[child] for child in draft.children(parent))
            widths.add(width := len(draft.children(parent)))
            assert width == (8 if top < 0.3 else 6 if top < 0.6 else 4 if top < 0.8 else 2)
    assert widths == {2, 4, 6, 8}


def test_dspark_stops_before_the_first_token_that_it_doubts(target, drafter, rounds):
    def lengths(threshold):
        draft = f"trained:model={drafter('dspark')},stop=dspark,threshold={threshold}"
        return [len(draft) for _, draft in rounds(load(target), draft=draft)[1:-5]]

    assert set(lengths(1e-9)) == {4}
    assert set(lengths(1)) == {0}
    assert len(set(lengths(0.3))) > 2
    with pytest.raises(HeadlongError, match="needs a drafter of the kind dspark"):
        load(target).generate(PROMPT, draft=f"trained:model={drafter('dflash')},stop=dspark")


def test_pooled_trees_add_their_odds():
    def node(token, parent, probability):
        return DraftNode(token, parent, Origin.MODEL, probability, 0)

    first, second = [node(1, ROOT, 0.5), node(3, 0, 0.5)], [node(2, ROOT, 0.5), node(1, ROOT, 0.25)]
    found = [(one.token, one.parent, one.chance) for one in pooled([first, second], 2)]
    assert found == [(1, ROOT, 0.4), (2, ROOT, 0.4), (3, 0, 0.2)]


def _layers(**changed):
    return {"transformer_layer_config": LLAMA | changed}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (
            _layers(hidden_size=64),
            "another model: it expects 64 numbers in a hidden state.* has 54",
        ),
        (_layers(vocab_size=32000), "another model: it expects 32,000 tokens"),
        ({"num_target_layers": 36}, "another model: it expects 36 layers"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 33]}, "another model: it reads layer 33"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, r"fc.weight .* has the shape \(54, 162\)"),
        (_layers(model_type="gemma4_text"), "must be llama or qwen3"),
        ({"speculators_model_type": "peagle"}, "type 'peagle'. Headlong runs eagle3"),
        ({"draft_vocab_size": "many"}, "'draft_vocab_size' in .*config.json"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_with_the_reason(
    target, drafter, tmp_path, changes, reason
):
    folder = shutil.copytree(drafter("eagle3"), tmp_path / "drafter")
    (folder / "config.json").write_text(json.dumps(CONFIGS["eagle3"] | changes))
    with pytest.raises(HeadlongError, match=reason):
        load(target).generate(PROMPT, draft=folder)


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("embed_tokens.weight", lambda one: one[::-1].copy(), "embeddings is not this model's"),
        ("d2t", lambda one: one + 400, "d2t names tokens that this model lacks"),
    ],
)
def test_so_is_one_whose_weights_do_not(target, drafter, tmp_path, name, change, reason):
    path = shutil.copytree(drafter("eagle3"), tmp_path / "drafter") / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {name: change(weights[name])}, path)
    with pytest.raises(HeadlongError, match=reason):
        load(target).generate(PROMPT, draft=path.parent)


def test_a_drafter_is_no_model_and_needs_our_kernels(target, drafter, drafter_for, checkpoint):
    with pytest.raises(HeadlongError, match=r"a published drafter.*given as the draft"):
        headlong.load(drafter("dspark"))
    with pytest.raises(HeadlongError, match="do not run on the torch back end"):
        load(target, backend="torch").generate(PROMPT, draft=drafter("dspark"))
    with pytest.raises(HeadlongError, match="was trained for"):
        load(checkpoint("qwen3")).generate(PROMPT, draft=drafter_for(checkpoint(), "eagle3"))


@pytest.fixture
def with_head(checkpoint, tmp_path):
    whole = shutil.copytree(checkpoint("qwen3.5-vision"), tmp_path / "whole")
    config = published.speculators(
        "mtp", json.loads((whole / "config.json").read_text())["text_config"]
    )
    return published.add_mtp_head(whole, save_drafter(tmp_path / "head", config, whole))


def drafters_of(folder):
    return json.loads(invoke("info", str(folder), "--json").stdout)["drafters"]


def test_a_multimodal_checkpoints_head_drafts_unless_told_not_to(with_head, context_rows):
    model = load(with_head)
    plain = model.generate(PROMPT, draft="auto:model=none", **ENDLESS)
    assert not context_rows
    for draft in "auto", "trained":
        context_rows.clear()
        # A model that remembers the answer may rightly copy it, if its timings favour that.
        drafted = load(with_head).generate(PROMPT, draft=draft, **ENDLESS)
        assert answer_of(drafted) == answer_of(plain)
        assert context_rows
    assert "MTP head" in drafters_of(with_head)


def test_a_head_that_is_absent_or_broken_does_not_stop_the_model(with_head, recwarn):
    path = with_head / "model.safetensors"
    weights = load_file(path)
    save_file({name: one for name, one in weights.items() if name != "mtp.norm.weight"}, path)
    with pytest.warns(
        HeadlongWarning, match="MTP head of .* is not used.* lacks the weight mtp.norm"
    ):
        load(with_head).generate(PROMPT, max_new_tokens=3)
    save_file({name: one for name, one in weights.items() if not name.startswith("mtp.")}, path)
    load(with_head).generate(PROMPT, max_new_tokens=3)
    assert not [one for one in recwarn if one.category is HeadlongWarning]
    assert "MTP head" not in drafters_of(with_head)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_a_gguf_files_head_is_the_one_that_was_converted(tmp_path, name):
    """Its layer is a copy of the model's attention layer, as the converter stored that."""
    original = gguf_files.stored(name, tmp_path)
    (metadata, tensors), model = gguf_files.contents(original), locate(original, None).gguf
    family, width = metadata["general.architecture"], model.config.size("hidden_size")
    rng, depth = np.random.default_rng(0), model.config.size("num_hidden_layers")
    head = {"mtp.fc.weight": rng.standard_normal((width, 2 * width), np.float32)}
    more = {"nextn.eh_proj.weight": head["mtp.fc.weight"]}
    norms = {
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "shared_head_norm": "norm",
    }
    for theirs, ours in norms.items():
        head[f"mtp.{ours}.weight"] = rng.standard_normal(width, np.float32)
        more[f"nextn.{theirs}.weight"] = head[f"mtp.{ours}.weight"] + 1
    more |= {key[6:]: one for key, one in tensors.items() if key.startswith("blk.1.")}
    counts = {f"{family}.block_count": depth + 1, f"{family}.nextn_predict_layers": 1}
    more = {f"blk.{depth}.{key}": one for key, one in more.items()}
    path = gguf_files.write(tmp_path / "whole.gguf", metadata | counts, tensors | more)
    for key, one in model.tensors.items():
        if key.startswith("model.layers.1."):
            head[key.replace("model.layers.1", "mtp.layers.0")] = np.ascontiguousarray(
                widen(one.stored)
            )
    (folder := tmp_path / "head").mkdir()
    save_file(head, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(published.speculators("mtp", model.config.values))
    )
    with unquantized(), watched_logits() as seen:
        load(path).generate(PROMPT, draft="trained", max_new_tokens=4)
        count = len(seen)
        load(original).generate(PROMPT, draft=f"trained:model={folder}", max_new_tokens=4)
    logits = [one[2] for one in seen]
    assert count
    np.testing.assert_allclose(logits[:count], logits[count:], atol=1e-3)
    assert "MTP head" in drafters_of(path)


def test_an_arm_of_a_bandit_gets_the_hidden_states_unless_another_has_them(model, drafter):
    first, second = (f"trained:model={drafter(name)};shape=chain" for name in ("eagle3", "dflash"))
    result = model.generate(PROMPT, draft={"name": "bandit", "arms": first}, **ENDLESS)
    assert result.stats.drafted > 0
    assert answer_of(result) == answer_of(model.generate(PROMPT, draft="none", **ENDLESS))
    with pytest.raises(HeadlongError, match="only one drafter that reads hidden states"):
        model.generate(PROMPT, draft={"name": "bandit", "arms": f"{first}+{second}"})
    assert scheduler_of(model).slots.in_use == 0
