"""What the drafters guess, replayed on a known answer without running a model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import draft_context, replay, request_for, target_of

from headlong.core.costs import CostCurve
from headlong.core.draft import ROOT, Draft, Origin
from headlong.core.options import Options
from headlong.core.request import Request
from headlong.engine.registry import parse_drafter
from headlong.speculative.target import TenantState

TEXT = (
    "The old man and the boy walked to the harbour in the morning, and the boy carried the nets "
    "to the boat while the old man looked at the sky."
)
INSTRUCTION = "Correct this text.\n\n"


def encode(model, text):
    return model._runner.builder.prompts.tokenizer.encode(text, special=False)


def the_paper_s_draft(source, answer):
    if not answer:
        return source
    for size in range(1, min(3, len(answer)) + 1):
        ends = [
            end
            for end in range(size, len(source) + 1)
            if source[end - size : end] == answer[-size:]
        ]
        if len(ends) == 1:
            return source[ends[0] :]
    return []


@given(st.lists(st.integers(0, 4), max_size=25), st.lists(st.integers(0, 5), max_size=25))
def test_iad_follows_the_paper_s_rule(source, answer):
    request = Request(
        options=Options(), vocabulary=None, input=source, prompt=[0], max_new_tokens=99
    )
    drafting = parse_drafter("iad").start(request, target_of())
    for length in range(len(answer) + 1):
        draft = drafting.propose(draft_context(99))
        assert list(draft.tokens) == the_paper_s_draft(source, answer[:length])
        assert list(draft.parents) == list(range(ROOT, len(draft) - 1))
        drafting.advance(answer[length : length + 1])


EDITS = {
    "substitution": ("walked to", "ran to"),
    "respelling": ("harbour in", "harbor in"),
    "insertion": ("carried the", "carried all the"),
    "inserted mark": ("boat while", "boat, while"),
    "deletion": ("in the morning, and", "and"),
    "deletion before a common word": ("morning, and the", "morning, the"),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", ["chat", "flan"])
def test_an_edit_costs_one_pass(request, name, edit):
    model = request.getfixturevalue(name)
    prompt = request_for(model, INSTRUCTION + TEXT if name == "chat" else f"Correct: {TEXT}")
    answer = encode(model, TEXT.replace(*EDITS[edit]))
    assert len(replay("copy:length=200", prompt, answer)) <= 2


def test_copy_needs_fewer_passes_than_the_paper_s_rule(chat):
    request, edited = request_for(chat, "Correct it.", prediction=TEXT), TEXT
    for edit in ("substitution", "insertion", "inserted mark", "deletion before a common word"):
        edited = edited.replace(*EDITS[edit])
    answer = encode(chat, edited)
    assert len(replay("copy", request, answer)) + 3 <= len(replay("iad:length=11", request, answer))


def test_a_seam_is_tokenised_anew(chat):
    text = "Photosynthesis feeds nearly all life."
    request, answer = request_for(chat, f"Repeat: {text}"), encode(chat, text)
    assert answer[0] not in request.input
    assert replay("copy:length=30", request, answer)[0][1] == len(answer)


def test_the_model_may_split_a_word_in_its_own_way(chat):
    pieces = ["The old man and the boy wal", "ked to the harbour in the morning"]
    answer = [token for piece in pieces for token in encode(chat, piece)]
    assert answer != encode(chat, "".join(pieces))
    assert len(replay("copy:length=40", request_for(chat, "Go.", prediction=TEXT), answer)) == 2


def test_copying_starts_after_an_introduction(chat):
    introduction = encode(chat, "Here is the corrected text:\n\n")
    answer = introduction + encode(chat, TEXT)
    passes = replay("copy:length=200", request_for(chat, INSTRUCTION + TEXT), answer)
    assert passes[-1][1] >= len(answer) - len(introduction)


def test_the_answer_is_a_source_too(chat):
    answer = encode(chat, "red green blue yellow pink, " * 4)
    assert len(replay("copy", request_for(chat, "Go."), answer)) < len(answer) / 2


def test_auto_drafts_far_while_copying_goes_well(chat):
    text = " ".join(f"Line {number} is here." for number in range(60))
    passes = replay("auto", request_for(chat, "Go.", prediction=text), encode(chat, text))
    assert max(size for size, _ in passes) > 24
    assert all(size == right for size, right in passes)


def test_auto_learns_to_draft_nothing(chat):
    request, tenant_state = request_for(chat, INSTRUCTION + TEXT), TenantState()
    sizes = []
    for first in range(20000, 21500, 10):
        passes = replay("auto", request, list(range(first, first + 10)), tenant_state=tenant_state)
        sizes.append(sum(size for size, _ in passes))
    assert sizes[0] > 3
    assert sum(sizes[-5:]) <= 5


def test_auto_backs_off_from_an_unrelated_prediction(chat):
    request = request_for(chat, "Go.", prediction="Volcanoes erupt when magma rises. " * 30)
    sizes = [size for size, _ in replay("auto", request, list(range(20000, 20030)))]
    assert sizes[0] > 3
    assert sum(sizes[5:]) == 0


def timed_curve(seconds_for):
    costs = CostCurve(2, 0.1)
    for rows in [1, 4, 6, 7, 8, 12, 30] * 40:
        costs.observe(rows, 0, seconds_for(rows))
    return costs


def test_auto_follows_the_measured_cost(chat):
    request, answer = request_for(chat, INSTRUCTION + TEXT), encode(chat, TEXT)

    def first_draft(seconds_for, **room):
        return replay("auto", request, answer, timed_curve(seconds_for), **room)[0][0]

    def usual(rows):
        return 0.01 * max(1, rows / 8)

    assert first_draft(lambda rows: 0.01 * rows) == 0
    assert 4 <= first_draft(usual) < first_draft(lambda rows: 0.01)
    assert first_draft(usual, requests=16) < first_draft(usual)
    assert first_draft(usual, prefill_rows=100) < first_draft(usual)


def test_the_cost_curve_learns_steps_and_shrugs_off_a_stall():
    def stepped(rows):
        return 0.04 if rows <= 6 else 0.006 * rows + 0.015

    costs = timed_curve(stepped)
    costs.observe(6, 0, 5.0)
    for rows in (1, 6, 7, 12, 30):
        assert costs.seconds(rows) == pytest.approx(stepped(rows), rel=0.2)
    assert costs.seconds(7) / costs.seconds(6) > 1.25


def test_pruning_and_ordering_keep_the_tree():
    draft = Draft([5, 6, 99, 7, 8, 9], [ROOT, ROOT, 0, 1, 2, 0], [Origin.INPUT] * 6, [0.5] * 6)
    pruned = draft.within(depth=9, vocabulary_size=50)
    assert (pruned.tokens, pruned.parents) == ([5, 6, 7, 9], [ROOT, ROOT, 1, 0])
    assert draft.within(depth=1, vocabulary_size=100).tokens == [5, 6]
    ordered = draft.depth_first()
    assert (ordered.tokens, ordered.parents) == ([5, 99, 8, 9, 6, 7], [ROOT, 0, 1, 0, ROOT, 4])
