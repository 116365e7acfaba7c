"""Whatever is drafted, the answer is that of plain decoding."""

import json
import random
from contextlib import closing
from dataclasses import dataclass, fields, is_dataclass
from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from masked import save_masked
from support import answer_of, finished, open_sequence, request_for, run_rows, scheduler_of
from tiny import VOCABULARY, build_model

import headlong
from headlong.core.costs import CostCurve
from headlong.core.draft import NO_DRAFT, ROOT, Draft, Origin
from headlong.core.method import Guarantee, Role
from headlong.engine import registry
from headlong.speculative.draft_models.amateur import Amateur
from headlong.speculative.drafter import DraftContext, DrafterState, DraftMethod
from headlong.speculative.plain import Plain

ALL_DRAFTERS = [method for method in registry.METHODS if method.role is Role.DRAFTER]
# That one drafts only beside a guide, and its answers are tested with those.
DRAFTERS = [method for method in ALL_DRAFTERS if method is not Amateur]

OPTIONS = st.fixed_dictionaries(
    {
        "max_new_tokens": st.integers(1, 50),
        "seed": st.integers(0, 9),
        "logprobs": st.integers(0, 2),
    },
    optional={
        "temperature": st.sampled_from([0.3, 1.0]),
        "top_k": st.integers(1, 9),
        "top_p": st.sampled_from([0.4, 0.9]),
        "min_p": st.just(0.1),
        "repetition_penalty": st.sampled_from([0.5, 1.3]),
        "presence_penalty": st.just(0.7),
        "frequency_penalty": st.just(-0.4),
        "no_repeat_ngram_size": st.integers(2, 3),
        "eos_token_id": st.lists(st.integers(0, VOCABULARY - 1), max_size=12),
        "min_new_tokens": st.just(1),
        "stop": st.sampled_from(["e ", " t", "on"]),
    },
)
PROMPTS = st.lists(st.integers(2, VOCABULARY - 1), min_size=1, max_size=40)


@pytest.fixture(scope="module", params=["llama", "mistral", "t5-gated", "bart"])
def model_folder(request, checkpoint):
    return checkpoint(request.param)


@pytest.fixture(scope="module")
def model(model_folder):
    return headlong.load(model_folder)


@pytest.fixture(scope="module")
def spec_for(drafter_for, tmp_path_factory):
    diffusing = save_masked(tmp_path_factory.mktemp("block"), "block")

    def spec(folder, drafter):
        """A drafter that must be told a second model is given the target's own checkpoint."""
        if drafter.name == "trained":
            return f"trained:model={drafter_for(folder)},shape=chain"
        if drafter.name == "specdiff":
            if json.loads((folder / "config.json").read_text()).get("is_encoder_decoder"):
                pytest.skip("No diffusion model reads a source.")
            return f"specdiff:model={diffusing}"
        needs_model = any(o.name == "model" and not o.default for o in fields(drafter))
        return drafter.name + f":model={folder}" * needs_model

    return spec


@pytest.fixture(scope="module")
def spec_of(model_folder, spec_for):
    return partial(spec_for, model_folder)


@pytest.fixture(scope="module")
def repeater(tmp_path_factory, tokenizer):
    """A model whose layers add nothing, so that at every depth it repeats its last token."""
    model, folder = (
        build_model("llama", {"tie_word_embeddings": True}),
        tmp_path_factory.mktemp("m"),
    )
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_every_method_declares_itself():
    assert len({method.name for method in registry.METHODS}) == len(registry.METHODS)
    for method in registry.METHODS:
        assert is_dataclass(method)
        assert method.__dataclass_params__.frozen
        assert method.guarantee in Guarantee
        assert method.summary.endswith(".")
        settings = ",".join(
            f"{option.name}={json.dumps(str(option.default))}" for option in fields(method)
        )
        assert registry.parse(f"{method.name}:{settings}", method) == method()


@pytest.mark.parametrize("drafter", ALL_DRAFTERS, ids=lambda method: method.name)
def test_every_drafter_saves_passes_on_an_answer_that_any_could_guess(drafter, repeater, spec_for):
    model = headlong.load(repeater, threads=1)
    (token,) = request_for(model, " door").input
    # The bias is for second models, which have ideas of their own.
    options = {"max_new_tokens": 24, "logit_bias": {token: 50}}
    if drafter is Amateur:
        options["guides"] = f"contrastive:model={repeater}"
    # Some learn from an earlier answer.
    for _ in range(2):
        result = model.generate(" door" * 6, draft=spec_for(repeater, drafter), **options)
        assert result.token_ids == [token] * 24
    if drafter is Plain:
        assert (result.stats.drafted, result.stats.passes) == (0, 24)
    else:
        assert result.stats.accepted > 0
        assert result.stats.passes < 24


@pytest.mark.parametrize(
    "drafter", [one for one in DRAFTERS if one is not Plain], ids=lambda method: method.name
)
def test_a_drafter_with_more_to_say_keeps_to_its_room_and_so_does_its_fork(
    drafter, repeater, spec_for
):
    model, spec = headlong.load(repeater, threads=1), spec_for(repeater, drafter)
    # Some draft only from an earlier answer, or once they have seen a pass.
    model.generate(" door" * 6, draft=spec, max_new_tokens=24)
    request = request_for(model, " door" * 6, prediction=" door one two three")
    target = scheduler_of(model).target
    method, token = registry.parse_drafter(spec), request.prompt[-1]
    method.prepare(request, target)
    with (
        closing(method.start(request, target)) as original,
        closing(open_sequence(model, request.input)) as sequence,
    ):
        rows = sequence.rows(request.prompt)
        original.observe(NO_DRAFT, *rows.runner.run([rows]))
        sequence.accept()
        original.advance([token])
        with closing(original.fork()) as fork:
            for drafting in (fork, original):
                draft = finished(
                    drafting.propose(DraftContext(2, CostCurve(4, 0.1), sequence, [token]))
                )
                assert 1 <= max(draft.depths(), default=0) <= 2


@pytest.mark.parametrize("drafter", DRAFTERS, ids=lambda method: method.name)
def test_every_drafter_keeps_the_answer(model, drafter, spec_of):
    drafted_tokens = []

    @settings(max_examples=8)
    @given(prompt=PROMPTS, options=OPTIONS, cut=st.integers(0, 60))
    @example(prompt=[40, 41, 42, 40, 41], options={"max_new_tokens": 24, "eos_token_id": []}, cut=9)
    def compare(prompt, options, cut):
        plain = model.generate(prompt, draft="none", **options)
        edited = plain.text[:cut] + " the door" + plain.text[cut + 3 :]
        for prediction in (None, plain.text, edited):
            found = model.generate(prompt, draft=spec_of(drafter), prediction=prediction, **options)
            assert answer_of(found) == answer_of(plain)
            assert found.stats.accepted <= found.stats.drafted
            drafted_tokens.append(found.stats.drafted)

    compare()
    # Without a draft, the same answer would prove nothing.
    assert any(drafted_tokens) is (drafter is not Plain)


@pytest.mark.parametrize("drafter", DRAFTERS, ids=lambda method: method.name)
def test_every_drafter_stays_in_its_room_and_forks(model, drafter, spec_of):
    request = request_for(model, "one two three four five six one two seven")
    method = registry.parse_drafter(spec_of(drafter))
    slots, text = scheduler_of(model).slots, list(request.input)
    held, opened = slots.in_use, []

    def after(*runs):
        target = scheduler_of(model).afresh().target
        method.prepare(request, target)
        opened.append(method.start(request, target))
        for run in runs:
            opened[-1].advance(run)
        return opened[-1]

    def proposal(drafting, answer):
        *read, last = [*request.prompt, *answer]
        with closing(open_sequence(model, request.input)) as sequence:
            if read:
                run_rows(sequence.rows(read, scored=False))
                sequence.accept()
            draft = finished(drafting.propose(DraftContext(3, CostCurve(4, 0.1), sequence, [last])))
        assert all(ROOT <= parent < node for node, parent in enumerate(draft.parents))
        assert len(set(zip(draft.parents, draft.tokens, strict=True))) == len(draft)
        assert max(draft.depths(), default=0) <= 3
        return draft

    start = [99, 98, 97, 99]
    proposal(after(), [])
    original = after(start)
    opened.append(fork := original.fork())
    fork.advance(text[:2])
    expected = proposal(after(start, text[:2]), start + text[:2])
    assert list(proposal(fork, start + text[:2]).tokens) == list(expected.tokens)
    original.advance([98])
    expected = proposal(after([*start, 98]), [*start, 98])
    assert set(proposal(original, [*start, 98]).tokens) == set(expected.tokens)
    for drafting in opened:
        drafting.close()
    assert slots.in_use == held


class Scripted(DrafterState):
    def __init__(self, propose):
        self.tokens = []
        self._propose = propose

    def propose(self, context):
        return self._propose(self.tokens)

    def advance(self, tokens):
        self.tokens += tokens


def generate_with(propose, model, prompt, **options):
    @dataclass(frozen=True)
    class Custom(DraftMethod):
        name = "custom"

        def start(self, request, target):
            return Scripted(propose)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "METHODS", [Custom, *registry.METHODS])
        return model.generate(prompt, draft="custom", **options)


@settings(max_examples=25)
@given(prompt=PROMPTS, options=OPTIONS, seed=st.integers(0, 999))
def test_right_wrong_and_random_drafts(model, prompt, options, seed):
    plain = model.generate(prompt, draft="none", **options)
    rng, truth = random.Random(seed), plain.token_ids

    def right(so_far):  # It runs on past the end token and past every limit.
        return Draft.chain([*truth[len(so_far) :], 5, 6, 7], Origin.INPUT)

    def wrong(so_far):
        return Draft.chain(
            [(token + 1) % VOCABULARY for token in truth[len(so_far) :]], Origin.INPUT
        )

    def tangled(so_far):
        tokens, parents, depths = [], [], {ROOT: 0}
        for node in range(rng.randint(0, 30)):
            parents.append(rng.choice([node - 1, rng.randint(ROOT, node - 1)]))
            depths[node] = depths[parents[-1]] + 1
            true = truth[min(len(so_far) + depths[node], len(truth)) - 1]
            tokens.append(rng.choice([true, true, true, rng.randrange(VOCABULARY), -4, VOCABULARY]))
        return Draft(tokens, parents, [Origin.INPUT] * len(tokens))

    results = {f: generate_with(f, model, prompt, **options) for f in (right, wrong, tangled)}
    for result in results.values():
        assert answer_of(result) == answer_of(plain)
    assert results[right].stats.passes == 1
    assert results[wrong].stats.accepted == 0


def test_a_drafter_can_run_a_model_of_its_own(checkpoint):
    target = headlong.load(checkpoint())
    helper = scheduler_of(headlong.load(checkpoint("llama", "bfloat16")))
    prompt = [7, 8, 9]

    def propose(so_far):
        sequence, guesses = helper.new_sequence(), []
        for _ in range(4):
            scores = yield sequence.rows(guesses[-1:] or prompt + so_far)
            sequence.accept()
            guesses.append(scores.best(0))
        return Draft.chain(guesses, Origin.INPUT)

    drafted = generate_with(propose, target, prompt, max_new_tokens=40)
    assert answer_of(drafted) == answer_of(target.generate(prompt, max_new_tokens=40, draft="none"))
    assert drafted.stats.passes < 16
