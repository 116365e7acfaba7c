"""PyTorch trains a design and the native engine runs it: both must compute the same."""

import functools
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from drafters import KINDS
from support import finished, open_sequence, request_for, run_rows, scheduler_of
from tiny import VOCABULARY

from headlong.backends.draft_heads import build_draft_heads
from headlong.sampling.selector import TokenSelector
from headlong.speculative.draft_models.layer_skip import VariantModel
from headlong.speculative.drafter import DraftContext
from headlong.speculative.trained import sorted_exits
from headlong.speculative.trained.kinds import WRITERS
from headlong.speculative.trained.round import DraftRound
from headlong.speculative.trained.stopping import RULES
from headlong.training.attention import AttentionMask
from headlong.training.batches import BEYOND, Anchors, Group
from headlong.training.builder import NetworkBuilder
from headlong.training.kinds import parse_kind
from headlong.training.kinds.block import glanced
from headlong.training.kinds.lengths import _attention, _predictions, _predictor
from headlong.training.losses import reach
from headlong.training.recording import PromptRow, Recorded, record
from headlong.training.student import Student
from headlong.training.teacher import load_teacher

CPU = torch.device("cpu")
PROMPTS = [[5, 9, 40, 41, 77, 200, 13, 14, 15, 16, 17], [8, 100, 3]]
OPTIONS = {"max_new_tokens": 14, "min_new_tokens": 14, "temperature": 1.0, "top_k": 7, "seed": 1}
FAMILIES = [
    "llama-biased",
    "mistral",
    "qwen3",
    "gemma3",
    "gpt2",
    "t5",
    "t5-gated",
    "bart",
    "marian",
]


@pytest.fixture(scope="module")
def taught(checkpoint):
    @functools.cache
    def make(family):
        teacher = load_teacher(str(checkpoint(family)), {})
        runner, rows = teacher.model._runner, [PromptRow(1, prompt) for prompt in PROMPTS]
        kv_layers = range(teacher.architecture.kv_layers)
        recorded = record(
            runner, rows, lambda row, d: runner.prepare(row.prompt, OPTIONS, d), Recorded(kv_layers)
        )
        return teacher, [example for _, example in recorded]

    return make


def whole_design(kind, teacher):
    tokens = np.arange(VOCABULARY, dtype=np.int32)
    return kind.design(NetworkBuilder(teacher), tokens, np.zeros((0, 4), np.int32))


def batch_at(examples, anchors, span):
    groups = [Group(example, anchors) for example in examples]
    return Anchors(examples, span, 1, 64).batch(groups, CPU)


def native_round(teacher, design, prompt, example, anchor):
    """A round on the engine, and its sequence. The target has read all before the anchor."""
    model, scheduler = teacher.model, scheduler_of(teacher.model)
    variants, request = scheduler.backend.variants, request_for(model, prompt, eos_token_id=[])
    *read, uncached = example.tokens[: len(request.prompt) + anchor].tolist()
    sequence = open_sequence(model, prompt)
    run_rows(sequence.rows(read, scored=False))
    sequence.accept()
    runners = build_draft_heads(variants.decoder, design, "full")
    networks = {name: VariantModel(runner, scheduler.target) for name, runner in runners.items()}
    context = DraftContext(design.span, scheduler.costs, sequence, [uncached])
    state = example.states[anchor - 1].float().numpy()
    return DraftRound(context, networks, variants, TokenSelector(request), [], state), sequence


@pytest.mark.parametrize("family", FAMILIES)
def test_the_frozen_layers_in_pytorch_give_the_targets_own_states(taught, family):
    teacher, examples = taught(family)
    design = whole_design(parse_kind("prompt:span=5"), teacher)
    student, anchors = Student(design, teacher.architecture.heads, CPU), [2, 9]
    batch = batch_at(examples, anchors, 5)
    states = student.run("block", AttentionMask(batch), batch.inputs)
    probabilities = student.logits(states).softmax(-1).gather(-1, batch.ahead[..., None])[..., 0]
    for row, example in enumerate(examples):
        for column, anchor in enumerate(anchors):
            expected = example.states[anchor : anchor + 5].float()
            assert (states[row, column] - expected).norm() < 0.02 * expected.norm()
    torch.testing.assert_close(probabilities, batch.probabilities, rtol=0.05, atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", [name for name in KINDS if name != "sorted"])
def test_a_round_on_the_engine_equals_training(taught, family, name):
    teacher, examples = taught(family)
    kind, anchors = parse_kind(f"{name}:span=4"), [3, 11]
    design = whole_design(kind, teacher)
    student = Student(design, teacher.architecture.heads, CPU)
    batch = batch_at(examples, anchors, 4)
    rounds = {}
    for row, column in np.ndindex(2, 2):
        current, sequence = native_round(
            teacher, design, PROMPTS[row], examples[row], anchors[column]
        )
        with closing(sequence), closing(current):
            writer = WRITERS.get(name)
            finished(writer(design, current) if writer else RULES["fixed"].write(current, 0))
        # Training reads the right tokens, and a round its own guesses.
        batch.ahead[row, column] = torch.tensor(current.tokens[1:])
        rounds[row, column] = current.columns
    probabilities = student.logits(kind.states(student, batch)).softmax(-1).detach()
    for place, columns in rounds.items():
        for options, expected in zip(columns, probabilities[place], strict=True):
            tokens, found = zip(*options, strict=True)
            np.testing.assert_allclose(found, expected[list(tokens)], rtol=0.05)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_token_leaves_at_the_first_sure_exit_as_it_was_trained(taught, family, monkeypatch):
    teacher, examples = taught(family)
    design = whole_design(parse_kind("sorted:span=8,layers=1+2"), teacher)
    student, batch = Student(design, teacher.architecture.heads, CPU), batch_at(examples, [3], 8)

    def drafted(sure, unsure=0):
        monkeypatch.setattr(sorted_exits, "_SURE", sure)
        monkeypatch.setattr(sorted_exits, "_UNSURE", unsure)
        current, sequence = native_round(teacher, design, PROMPTS[0], examples[0], 3)
        with closing(sequence), closing(current):
            finished(WRITERS["sorted"](SimpleNamespace(runners=design.networks), current))
        return current

    assert len(drafted(0, unsure=1).columns) == 1
    tops = [options[0][1] for options in drafted(0).columns]
    left = set()
    for sure in 0, *tops[1:3], np.median(tops), 2:
        current = drafted(sure)
        batch.ahead[0, 0] = torch.tensor(current.tokens[1:])
        exits = student.run_nested(AttentionMask(batch), batch.inputs)
        first, last = (student.logits(one)[0, 0].softmax(-1).detach().numpy() for one in exits)
        for options, early, late in zip(current.columns, first, last, strict=True):
            tokens, found = map(list, zip(*options, strict=True))
            if is_early := np.allclose(found, early[tokens], rtol=0.05, atol=0):
                assert 1.05 * early.max() >= sure
            else:
                assert 0.95 * early.max() < sure
                np.testing.assert_allclose(found, late[tokens], rtol=0.05)
            left.add(is_early)
    assert left == {True, False}


@pytest.mark.parametrize("family", ["llama-biased", "t5"])
def test_a_judge_on_the_engine_equals_training(taught, family):
    teacher, examples = taught(family)
    builder, design = NetworkBuilder(teacher), whole_design(parse_kind("small:span=4"), teacher)
    design = replace(design, networks={"block": _predictor(builder, _attention(builder, 4))})
    batch, states = batch_at(examples, [3, 11], 4), torch.randn(2, 2, 4, builder.width)
    student = Student(design, teacher.architecture.heads, CPU)
    expected = _predictions(student, "block", batch, batch.inputs, states)[1, 1].detach()
    current, sequence = native_round(teacher, design, PROMPTS[1], examples[1], 11)
    with closing(sequence), closing(current):
        found = finished(current.judge("block", batch.inputs[1, 1].tolist(), states[1, 1].numpy()))
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(("name", "looks_ahead"), [("block", True), ("prompt", False)])
def test_only_the_blocks_masks_see_each_other_both_ways(taught, name, looks_ahead):
    teacher, examples = taught("t5")
    kind = parse_kind(f"{name}:span=4")
    student = Student(whole_design(kind, teacher), teacher.architecture.heads, CPU)
    kind.states(student, batch_at(examples, [3], 4))[:, :, 1].sum().backward()
    assert student.trained["masks"].grad[0].any()
    assert bool(student.trained["masks"].grad[1:].any()) == looks_ahead


def test_the_frozen_kinds_train_only_their_own_parts(taught):
    teacher, _ = taught("llama-biased")

    def trained(name):
        design = whole_design(parse_kind(name), teacher)
        return Student(design, teacher.architecture.heads, CPU).trained

    assert list(trained("prompt")) == ["masks"]
    # Queries, keys, values and output, with no feed-forward and nothing of the shared layer.
    assert sum(weight.ndim == 2 for weight in trained("adapter").values()) == 4


def test_a_batch_holds_what_follows_each_anchor(taught):
    _, examples = taught("llama-biased")
    batch, answer = batch_at(examples, [1, 12], 4), examples[1].answer.tolist()
    assert batch.cached.tolist() == [[11, 22], [3, 14]]
    assert batch.uncached[1].tolist() == [answer[0], answer[11]]
    assert batch.ahead[1].tolist() == [answer[1:5], [*answer[12:], BEYOND, BEYOND]]
    assert torch.equal(batch.states[1, 1], examples[1].states[11].float())


def test_an_epoch_has_every_anchor(taught):
    _, examples = taught("t5")
    anchors = Anchors(examples, 4, 1, 12)
    batches = anchors.shuffled(anchors.batches_an_epoch, 1)
    groups = [group for _ in range(anchors.batches_an_epoch) for group in next(batches)]
    for example in examples:
        seen = {a for group in groups if group.example is example for a in group.anchors}
        assert seen == set(range(1, 14))


def test_glancing_reveals_a_share_of_the_wrong_guesses():
    ahead = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 8], [1, 2, 3, 4, *[BEYOND] * 4]]).repeat(200, 1, 1)
    guesses = torch.tensor([1, 2, 0, 0, 0, 0, 0, 0])
    shown = glanced(guesses, ahead, 0.5)
    assert shown.sum(-1).unique(dim=0).tolist() == [[3, 1]]
    assert shown.any(0).tolist() == [[True] * 7 + [False], [True] * 4 + [False] * 4]
    assert not glanced(ahead, ahead, 0.5).any()


def test_a_guess_weighs_as_much_as_the_chance_of_those_before_it():
    weights = reach(torch.tensor([0.5, 0.4, 0.9, 0.1]))
    torch.testing.assert_close(weights, torch.tensor([1.0, 0.5, 0.2, 0.18]))
