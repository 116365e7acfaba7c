"""Faults that similar tools have had, on real models. A perfect draft is plain's own text."""

import pytest
from support import CHAT, GPT2, answer_of

import headlong

BREAD = "Describe how bread is made."
COUNTING = "one two three four five six " * 4
CODE = "def area(width, height):\n    total = width * height\n    print(total)\n    return total\n"
REPEAT = f"Repeat this code exactly.\n\n```python\n{CODE}```"


def plain_and_perfect(model, prompt, **options):
    plain = model.generate(prompt, draft="none", **options)
    drafted = model.generate(prompt, prediction=plain.text, draft="copy:length=32", **options)
    assert answer_of(drafted) == answer_of(plain)
    return plain, drafted


def test_a_long_answer_is_the_same_at_short_and_long_drafts(chat):
    options = {"max_new_tokens": 300, "min_new_tokens": 300, "logprobs": 1}
    plain = chat.generate(BREAD, draft="none", **options)
    assert len(plain.token_ids) == 300
    for draft in ["auto", "iad", *(f"copy:length={n}" for n in (2, 6, 14, 100))]:
        drafted = chat.generate(BREAD, draft=draft, prediction=plain.text, **options)
        assert answer_of(drafted) == answer_of(plain), draft
        assert draft == "auto" or drafted.stats.passes < 110, draft  # auto goes by the clock.


def test_a_short_input_among_long_ones(t5):
    short = "translate English to French: $7.45"
    long = [
        f"translate English to French: On day {day}, the travellers walked for many hours along "
        "the river, and they did not reach the next village until long after the sun had set."
        for day in range(7)
    ]
    results = t5.generate_batch([*long[:3], short, *long[3:]], logprobs=1)
    assert answer_of(results[3]) == answer_of(t5.generate(short, draft="none", logprobs=1))
    assert answer_of(results[5]) == answer_of(t5.generate(long[4], draft="none", logprobs=1))


def test_a_seed_gives_one_text(real):
    gpt2 = real(GPT2)
    options = {"temperature": 1, "seed": 7, "max_new_tokens": 30}
    plain, drafted = plain_and_perfect(gpt2, "Once upon a time", **options)
    assert drafted.stats.accepted > 20
    batch = gpt2.generate_batch(["The sea", "Once upon a time", COUNTING], **options)
    assert batch[1].text == plain.text
    assert gpt2.generate("Once upon a time", **options | {"seed": 8}).text != plain.text


@pytest.mark.parametrize("draft", ["auto", "iad", "copy"])
def test_the_token_limit_is_exact(chat, draft):
    for limit in range(1, 13):
        result = chat.generate(COUNTING.strip(), raw=True, max_new_tokens=limit, draft=draft)
        assert (len(result.token_ids), result.finish_reason) == (limit, "length")


@pytest.mark.parametrize("draft", ["auto", "iad"])
def test_an_end_token_inside_a_draft(chat, draft):
    plain = chat.generate(BREAD, draft="none", max_new_tokens=20)
    end = plain.token_ids[3]
    chunks = list(chat.stream(BREAD, prediction=plain.text, eos_token_id=end, draft=draft))
    assert [token for chunk in chunks for token in chunk.token_ids] == plain.token_ids[:4]
    before = chat.generate(BREAD, max_new_tokens=3).text
    assert "".join(chunk.text for chunk in chunks) == chunks[-1].result.text == before
    assert chunks[-1].result.finish_reason == "stop"


def test_a_stop_string_across_tokens(real):
    gpt2 = real(GPT2)
    prompt, options = COUNTING.strip(), {"stop": "ee fo", "logprobs": 2}
    plain = gpt2.generate(prompt, draft="none", **options)
    chunks = list(gpt2.stream(prompt, prediction=" " + COUNTING, draft="copy", **options))
    assert (plain.text, plain.finish_reason) == (" one two thr", "stop")
    assert "".join(chunk.text for chunk in chunks) == plain.text
    assert [entry for chunk in chunks for entry in chunk.logprobs] == plain.logprobs
    assert answer_of(chunks[-1].result) == answer_of(plain)
    assert chunks[-1].result.stats.passes == 1


def test_only_accepted_tokens_count_for_a_penalty(chat):
    unpenalised = chat.generate(BREAD, max_new_tokens=40)
    options = {"max_new_tokens": 40, "repetition_penalty": 1.3}
    plain = chat.generate(BREAD, draft="none", **options)
    assert plain.token_ids != unpenalised.token_ids
    drafted = chat.generate(BREAD, draft="copy", prediction=unpenalised.text, **options)
    assert answer_of(drafted) == answer_of(plain)
    assert 0 < drafted.stats.accepted < drafted.stats.drafted


def test_the_fewest_tokens(flan):
    question = "Answer yes or no: is water wet?"
    assert len(flan.generate(question).token_ids) < 5
    plain, _ = plain_and_perfect(flan, question, min_new_tokens=10, max_new_tokens=40)
    assert len(plain.token_ids) > 10
    assert 1 not in plain.token_ids[:10]


def test_logprobs_under_a_perfect_draft(chat):
    plain, drafted = plain_and_perfect(chat, BREAD, logprobs=3, max_new_tokens=30)
    assert drafted.stats.passes == 1
    assert all(len(entry.top) == 3 for entry in plain.logprobs)
    assert "".join(entry.token for entry in plain.logprobs) == plain.text


def test_line_ends_of_a_prediction_do_not_matter(chat):
    plain = chat.generate("Write a Python function that adds two numbers.", max_new_tokens=60)
    assert plain.text.count("\n") > 2
    unix, windows = (
        chat.generate(
            "Write a Python function that adds two numbers.",
            max_new_tokens=60,
            draft="copy",
            prediction=plain.text.replace("\n", line_end),
        )
        for line_end in ("\n", "\r\n")
    )
    assert unix.text == windows.text == plain.text
    assert windows.stats.passes <= unix.stats.passes + 1 < 9


def test_every_form_of_prediction(chat):
    plain = chat.generate(REPEAT, draft="none", max_new_tokens=30)
    parts = [{"type": "text", "text": plain.text[:11]}, plain.text[11:]]

    def counters(prediction):
        result = chat.generate(REPEAT, prediction=prediction, max_new_tokens=30, draft="iad")
        assert answer_of(result) == answer_of(plain)
        return result.stats.accepted_prediction_tokens, result.stats.rejected_prediction_tokens

    whole = counters(plain.text)
    assert whole[0] >= len(plain.token_ids) - 2
    assert counters(parts) == counters({"type": "content", "content": parts}) == whole
    assert counters("") == counters([]) == (0, 0)
    assert counters("Volcanoes erupt when magma rises")[0] == 0
    assert counters("Volcanoes erupt when magma rises")[1] > 0


def test_the_first_draft_shares_the_prompt_s_pass(chat):
    plain = chat.generate("Name a colour.", draft="none", max_new_tokens=4)
    # A fresh model has timed nothing yet, so its first draft does not depend on the clock.
    first = next(
        headlong.load(CHAT).stream("Name a colour.", prediction=plain.text, max_new_tokens=4)
    )
    assert (first.from_draft, first.token_ids) == (True, plain.token_ids[:3])


def test_characters_that_the_tokenizer_lacks(flan):
    with pytest.warns(headlong.HeadlongWarning, match="cannot represent .*東京"):
        flan.generate("She have {name} in 東京.", max_new_tokens=2)
