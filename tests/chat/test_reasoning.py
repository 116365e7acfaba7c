"""Reasoning is kept apart from the answer, and ends at its budget."""

import pytest
import transformers
from families import Dictation, tokenizer_of
from support import CHAT, answer_of
from test_calls import PARIS, WRITTEN, said, shown

from headlong import HeadlongError

# What comes before the reasoning, and between it and the answer.
TAGS = {
    "hermes": ("<think>\n", "\n</think>\n\n"),
    "hermes-in-plain-text": ("<think>\n", "\n</think>\n\n"),
    "mistral": ("[THINK]", "[/THINK]"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
    "gpt-oss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}
OPENED = {"chat_template_kwargs": {"opening": "<think>\n"}}


@pytest.mark.parametrize("name", TAGS)
def test_reasoning_is_kept_apart(family, name):
    text = "{}One.\n\nTwo.{}  Three.".format(*TAGS[name])
    for options in ({}, {"tools": None}, {"tools": None, "num_beams": 2}):
        result = said(family(name), text, **options)
        assert (result.reasoning, result.text) == ("One.\n\nTwo.", "  Three.")
    cut = said(family(name), text, stop="wo")
    assert (cut.reasoning, cut.text) == ("One.\n\nT", "")


def test_the_prompt_may_open_or_close_the_reasoning(family):
    model = family("hermes")
    result = said(model, "Hm.</think>\n" + WRITTEN["hermes"][0], **OPENED)
    assert (result.reasoning, result.text, result.tool_calls) == ("Hm.", "", [PARIS])
    off = said(model, "\n<think>a</think>", chat_template_kwargs={"enable_thinking": False})
    assert (off.reasoning, off.text) == (None, "\n<think>a</think>")


def test_other_answers_keep_every_character(family):
    model, text = family("hermes"), "\n Write <think> and </think>. "
    assert said(model, text, tools=None).text == text
    assert said(model, "<think>a</think>b", tools=None, raw=True).text == "<think>a</think>b"
    assert said(model, "<think>a</think>b", tools=None, stop="</think>").text == ""


@pytest.mark.parametrize("name", ["hermes", "mistral", "gemma4", "gpt-oss"])
@pytest.mark.parametrize("budget", [0, 5])
def test_the_budget_ends_the_reasoning(family, name, budget):
    model, opening = family(name), TAGS[name][0].removesuffix("\n" * (name == "hermes"))
    options = {"guides": Dictation(model, opening + "x" * 9), "reasoning_budget": budget}
    result = model.generate("hi", draft="none", **options)
    # Gemma's opening ends with the line end that its closing needs.
    line_end = "\n" * (name == "hermes" or (name == "gemma4" and budget > 0))
    rest = "x" * (8 - budget - len(line_end))
    assert (result.reasoning or "", result.text) == ("x" * budget, rest)
    written = tokenizer_of(model).decode(result.token_ids, special=True)
    assert written.startswith(opening + "x" * budget + line_end + TAGS[name][1].strip()[:5])
    drafted = model.generate("hi", prediction=opening + "x" * 9, **options)
    assert answer_of(drafted) == answer_of(result)


def test_a_budget_that_is_not_reached_changes_nothing(family):
    model, text = family("hermes"), "<think>xx</think>" + "x" * 20
    assert said(model, text, reasoning_budget=5).token_ids == said(model, text).token_ids
    assert said(model, "x" * 20, reasoning_budget=5).text == "x" * 20
    assert said(model, f"A{text}", reasoning_budget=1).text == f"A{text}"
    assert said(family("hermes-in-plain-text"), text, reasoning_budget=999).reasoning == "xx"
    with pytest.raises(HeadlongError, match="no token of its own"):
        said(family("hermes-in-plain-text"), text, reasoning_budget=5)


def test_a_constraint_holds_the_answer_and_not_the_reasoning(family):
    model, options = family("hermes"), {"tools": None, "regex": "[0-9]{2}"}
    result = said(model, "Hm.</think>\n\n42", **options, **OPENED)
    assert (result.reasoning, result.text) == ("Hm.", "42")
    assert said(model, "<think>Hm.</think>42", reasoning_budget=9, **options).reasoning == "Hm."
    at_once = said(model, "<think>Hm.</think>42", **options)
    assert (at_once.reasoning, at_once.text.isdigit()) == (None, True)
    # The budget ends inside a character here.
    late = said(model, "😀😀", reasoning_budget=2, **options, **OPENED)
    assert (late.reasoning, late.text.isdigit()) == ("😀", True)
    assert family("gpt-oss").generate("hi", reasoning_budget=2, **options).text.isdigit()


def begun(text):
    return [{"role": "user", "content": "Name a river."}, {"role": "assistant", "content": text}]


@pytest.mark.parametrize("text", ["It is the", "It is the ", ""])
def test_a_final_message_is_continued_as_in_transformers(chat, text):
    theirs = transformers.AutoTokenizer.from_pretrained(CHAT)
    ids = theirs.apply_chat_template(begun(text), continue_final_message=True)["input_ids"]
    result = chat.generate(begun(text), continue_final_message=True, max_new_tokens=6)
    assert answer_of(result) == answer_of(chat.generate(ids, max_new_tokens=6))
    assert result.stats.prompt_tokens == len(ids)


def test_a_continued_message_may_be_inside_its_reasoning(family):
    options = {"continue_final_message": True}
    result = said(family("hermes"), "ll.</think>Nile", begun("<think>We"), **options)
    assert (result.reasoning, result.text) == ("ll.", "Nile")
    assert said(family("gpt-oss"), " Nile", begun("The"), **options).text == " Nile"
    assert shown(family("gpt-oss"), begun("The"), **options).endswith("<|message|>The")


@pytest.mark.parametrize("budget", [None, 12])
def test_in_some_families_a_call_ends_the_reasoning(family, budget):
    result = said(
        family("qwen3.5"), f"Hm.\n{WRITTEN['qwen3.5'][0]}", reasoning_budget=budget, **OPENED
    )
    assert (result.reasoning, result.tool_calls) == ("Hm.", [PARIS])
    assert said(family("hermes"), f"Hm.\n{WRITTEN['hermes'][0]}", **OPENED).tool_calls == []
