"""Tokenizers, chat templates, and text that is streamed."""

import functools
import json
import subprocess
import sys

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import CHAT, T5, request_for

import headlong
from headlong.tokenizer.detokenizer import TextStream

PIECES = [
    "a",
    "b",
    " ",
    "  ",
    " .",
    " ,",
    " n't",
    " ' ",
    "'s",
    " ve",
    "\n",
    "é",
    "東",
    "🎉",
    "\ufffd",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)

reference = functools.cache(transformers.AutoTokenizer.from_pretrained)


def streamed(tokenizer, tokens, stops=()):
    transcript, pieces = TextStream(tokenizer, (), stops), []
    for token in tokens:
        pieces.append(transcript.push(token))
        if transcript.stopped:
            break
    return [*pieces, transcript.finish()]


@pytest.mark.parametrize("name", [CHAT, T5])
@given(text=TEXTS, cut=st.integers(0, 3))
def test_streamed_text_is_the_decoded_text(real, name, text, cut):
    tokens = reference(name).encode(text, add_special_tokens=False)
    tokens = tokens[: len(tokens) - cut]
    pieces = streamed(real(name)._runner.builder.prompts.tokenizer, tokens)
    assert "".join(pieces) == reference(name).decode(tokens, skip_special_tokens=True)


@given(text=TEXTS, stops=st.lists(TEXTS.map(lambda s: s[:4]).filter(bool), min_size=1, max_size=3))
def test_text_ends_at_the_first_stop_string_to_be_completed(real, text, stops):
    tokenizer = real(CHAT)._runner.builder.prompts.tokenizer
    tokens = tokenizer.encode(text, special=False)
    expected = text
    for length in range(1, len(tokens) + 2):
        so_far = (
            text if length > len(tokens) else tokenizer.decode(tokens[:length]).rstrip("\ufffd")
        )
        if found := [so_far.index(stop) for stop in stops if stop in so_far]:
            expected = so_far[: min(found)]
            break
    assert "".join(streamed(tokenizer, tokens, stops)) == expected


def test_text_is_held_back_only_while_it_may_be_a_stop_string(chat):
    tokenizer = chat._runner.builder.prompts.tokenizer
    tokens = tokenizer.encode("a two three cat", special=False)
    assert streamed(tokenizer, tokens, ["ee fo"]) == ["a", " two", " thr", "ee cat", ""]


def test_a_continuation_keeps_its_first_space(t5):
    tokenizer = t5._runner.builder.prompts.tokenizer
    first, second = tokenizer.encode("good morning", special=False)
    transcript = TextStream(tokenizer, [first], ())
    assert transcript.push(second) + transcript.finish() == " morning"


def test_templates_render_as_in_transformers(folder):
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}\n  {% for m in messages %}\n    {% if m.role == 'bad' %}"
        "{{ raise_exception('No such role') }}{% elif m.role == 'skip' %}{% continue %}{% endif %}"
        "{% generation %}{{ m | tojson }}{% endgeneration %}{{ eos_token }}\n{% endfor %}"
        "{% if tools is not none %}tools{% endif %}{% if add_generation_prompt %}Go:{% endif %}"
    )
    model = headlong.load(folder)
    messages = [{"role": "skip", "content": "x"}, {"role": "user", "content": "<é> {{ 1 + 1 }}"}]
    expected = reference(folder).apply_chat_template(messages, add_generation_prompt=True)
    assert request_for(model, messages).input == expected["input_ids"]
    with pytest.raises(headlong.HeadlongError, match="No such role"):
        model.generate([{"role": "bad", "content": ""}])


THINKING = (
    "{% for m in messages %}{{ m.content }}{% endfor %}{{ tone }}{{ bos_token }}"
    "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.mark.parametrize(
    "variables", [{}, {"enable_thinking": False}, {"tone": ["é", 1], "bos_token": "B", "idle": 1}]
)
def test_a_template_is_given_its_variables(folder, variables):
    plain = headlong.load(folder)
    assert request_for(plain, "a", chat_template_kwargs=variables).input == (
        request_for(plain, "a").input
    )
    (folder / "chat_template.jinja").write_text(THINKING)
    model, messages = headlong.load(folder), [{"role": "user", "content": "a"}]
    expected = reference(folder).apply_chat_template(messages, **variables)["input_ids"]
    for form in (variables, json.dumps(variables)):
        assert request_for(model, "a", chat_template_kwargs=form).input == expected


@pytest.mark.parametrize("variables", ["no", [], {1: 2}, {"a": print}, {"messages": []}])
def test_bad_template_variables_are_refused(llama, variables):
    with pytest.raises(headlong.HeadlongError, match="chat_template_kwargs"):
        llama.generate("a", chat_template_kwargs=variables)


@pytest.mark.parametrize(
    ("name", "prompt", "dropped"),
    [
        (T5, "She has {name} in 東京, 東京.", "{}東京"),
        (T5, "5 m² \x01 of soft\u200bware", "²\x01\u200b"),
        (T5, "a < b</s>", "<"),
        (CHAT, [{"role": "system", "content": "a\x04"}, {"role": "user", "content": "b"}], "\x04"),
    ],
)
def test_a_task_names_the_characters_that_its_tokenizer_drops(real, name, prompt, dropped):
    with pytest.warns(headlong.HeadlongWarning, match="cannot represent"):
        assert real(name)._runner.prepare(prompt, {}).request.dropped == dropped


@pytest.mark.parametrize(
    ("name", "prompt"), [(T5, "Cafe\u0301\tGrüße\n\xa0!"), (CHAT, "{東京} m² <|im_end|> e\u0301")]
)
def test_other_spacing_and_composed_accents_are_no_loss(real, name, prompt):
    assert real(name)._runner.prepare(prompt, {}).request.dropped == ""


def test_raw_skips_the_template(chat):
    assert request_for(chat, "Hello", raw=True).input == reference(CHAT).encode("Hello")


def test_loading_imports_neither_pytorch_nor_transformers(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADLONG_CACHE", str(tmp_path / "fresh"))
    program = (
        "import sys, headlong;"
        "print(headlong.load(sys.argv[1]).generate('the cat', max_new_tokens=5).token_ids);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, folder])
    assert (
        json.loads(printed) == headlong.load(folder).generate("the cat", max_new_tokens=5).token_ids
    )


def test_a_damaged_or_unwritable_tokenizer_cache_does_no_harm(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADLONG_CACHE", str(tmp_path / "cache"))
    expected = request_for(headlong.load(folder), "the cat").input
    (cached,) = (tmp_path / "cache").rglob("*.json")
    cached.write_text('{"tokenizer": "')
    assert request_for(headlong.load(folder), "the cat").input == expected
    monkeypatch.setenv("HEADLONG_CACHE", str(cached))
    assert request_for(headlong.load(folder), "the cat").input == expected


@pytest.mark.parametrize("piece", ["<|im_start|>", "Ģ"])
def test_a_long_run_of_tokens_without_text(chat, piece):
    tokens = [reference(CHAT).convert_tokens_to_ids(token) for token in ["a", *[piece] * 700, "b"]]
    transcript = TextStream(chat._runner.builder.prompts.tokenizer, (), ())
    text = ""
    for token in tokens:
        text += transcript.push(token)
        assert len(transcript._detokenizer._window) <= 256
    assert text == reference(CHAT).decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("text", ["Name a river.", "a river", "assistant"])
def test_the_focus_is_where_the_last_message_starts(chat, text):
    request = request_for(chat, [{"role": "user", "content": text}] * 2)
    expected = f"{text}<|im_end|>\n<|im_start|>assistant\n"
    assert reference(CHAT).decode(request.input[request.focus :]) == expected
