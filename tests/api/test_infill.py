"""The prompt that shows a model a gap."""

import pytest
from families import Dictation, Family, save_family, tokenizer_of
from support import request_for

import headlong
from headlong import HeadlongError
from headlong.api.infill import Gap

QWEN = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp("coder"), Family("", added=QWEN))
    return headlong.load(folder, context_length=64)


def shown(model, prompt, **options):
    return tokenizer_of(model).decode(request_for(model, prompt, **options).input, special=True)


def test_each_family_gets_its_order(coder, tmp_path):
    assert shown(coder, "a", suffix="b") == "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    assert shown(coder, "", suffix="") == "<|fim_prefix|><|fim_suffix|><|fim_middle|>"
    other = shown(coder, Gap("a", "b", [("x.py", "x\n")]))
    assert other.startswith("<|file_sep|>x.py\nx\n<|file_sep|>filename\n<|fim_prefix|>a")
    codestral = headlong.load(save_family(tmp_path, Family("", ("[PREFIX]", "[SUFFIX]"))))
    assert shown(codestral, "a", suffix="b") == "[SUFFIX]b[PREFIX]a"


def test_the_next_file_ends_the_answer(coder):
    result = coder.generate("a", suffix="b", guides=Dictation(coder, " c<|file_sep|>d"))
    assert (result.text, result.finish_reason) == (" c", "stop")


def test_truncating_keeps_what_is_next_to_the_gap(coder):
    with pytest.raises(HeadlongError, match="set truncate"):
        coder.generate("x" * 40, suffix="y" * 40)
    cut = {"truncate": True, "max_new_tokens": 21}
    layout = "<|fim_prefix|>{}A<|fim_suffix|>B{}<|fim_middle|>"
    long = Gap("x" * 10**6 + "A", "B" + "y" * 10**6, [("other", "z")])
    assert shown(coder, long, **cut) == layout.format("x" * 29, "y" * 9)
    assert shown(coder, "A", suffix=long.after, **cut) == layout.format("", "y" * 38)
    assert shown(coder, long.before, suffix="B", **cut) == layout.format("x" * 38, "")


def test_what_cannot_have_a_suffix_is_refused(coder, llama):
    with pytest.raises(HeadlongError, match="no tokens to fill in the middle"):
        llama.generate("a", suffix="b")
    with pytest.raises(HeadlongError, match="the prompt must be a string"):
        coder.generate([{"role": "user", "content": "a"}], suffix="b")


@pytest.mark.parametrize("text", ["ing", " word", "Zyx"])
def test_a_text_inside_another_gets_no_space(t5, text):
    tokenizer = tokenizer_of(t5)
    assert "".join(map(tokenizer.spell, tokenizer.encode_inside(text))) == text
