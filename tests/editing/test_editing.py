"""How a document is cut into pieces, which requests are refused, and real models' edits."""

import re

import pytest
from editing.sentences import FAULTY, mend
from scripted import replacing, scripted
from support import GPT2

from headlong import HeadlongError


@pytest.fixture(params=["chat", "flan"])
def either(request):
    return request.getfixturevalue(request.param)


def test_accents_that_are_saved_apart_stay_so_and_are_read_together(either):
    model = scripted(either, mend)
    done = model.edit("Zoe\u0308 have a cafe\u0301 and a `e\u0301`.")
    assert done.text == "Zoe\u0308 has a cafe\u0301 and a `e\u0301`."
    assert "café" in model.asked[0]


def test_pieces_are_sentences_or_paragraphs(chat, flan):
    text = "Dr. Lee came at 3.30 today. She\nleft `a. B` there.\n\nWe stayed."
    models = [scripted(model, str) for model in (chat, flan)]
    assert [model.edit(text).changed for model in models] == [False, False]
    assert models[0].asked == ["Dr. Lee came at 3.30 today. She left `a. B` there.", "We stayed."]
    assert models[1].asked == ["Dr. Lee came at 3.30 today.", "She left a. B there.", "We stayed."]


@pytest.mark.parametrize("joint", [". ", ", ", " ", "-"])
def test_a_paragraph_of_any_length_is_cut_to_fit(either, joint):
    text = joint.join(["Zoë and teh dog"] * 600)
    model = scripted(either, replacing("teh", "the"))
    assert model.edit(text).text == text.replace("teh", "the")
    tokenizer = either._runner.builder.prompts.tokenizer
    assert max(len(tokenizer.encode(piece, special=False)) for piece in model.asked) <= 200


def test_lines_limit_prose_too(chat):
    done = scripted(chat, mend).edit("It bark.\n\nIt bark.\n\nIt bark.", lines=(2, 3))
    assert done.text == "It bark.\n\nIt barks.\n\nIt bark."


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ([5], {}, "a text or a pathlib.Path"),
        (["a\0"], {}, "NUL"),
        (["a"], {"write": True}, "for a file"),
        (["a", "Do"], {"preset": "simplify"}, "not both"),
        (["a"], {"preset": "simplfy"}, "Did you mean 'simplify'"),
        (["a"], {"kind": "source"}, "presets are for prose"),
        (["a"], {"kind": "pdf"}, "Unknown kind"),
        (["a"], {"lines": (2, 3)}, "at most 1"),
        (["a"], {"lines": 3}, "a first and a last line"),
        (["a"], {"prediction": "b"}, "no use for prediction"),
        (["a", "Do " * 9000], {}, "Shorten it"),
        (["x = 1\n" * 3000, "Do"], {"kind": "source"}, "a range of its lines"),
    ],
)
def test_bad_requests_are_refused(chat, arguments, keywords, message):
    with pytest.raises(HeadlongError, match=message):
        chat.edit(*arguments, **keywords)


def test_unfit_models_are_refused(real, flan):
    with pytest.raises(HeadlongError, match="only continues text"):
        real(GPT2).edit("a")
    with pytest.raises(HeadlongError, match="drops line ends"):
        flan.edit("a = 1", "Do", kind="source")


def test_t5_keeps_what_its_tokenizer_drops(flan):
    text = "\tShe have {name} in 東京.\n\n\nThe dog\tis big.\n"
    done = flan.edit(text, kind="text")
    assert re.fullmatch(r"\tShe ha\w+ \{name\} in 東京\.\n\n\nThe dog\tis big\.\n", done.text)


def test_a_real_model_mends_a_text_alike_under_any_draft(chat):
    text = f"# Dogs\n\n{FAULTY}\n\n- The childs plays in `the_yard`\n"
    plain, drafted = chat.edit(text, draft="none"), chat.edit(text, batch_size=1)
    assert plain.text == drafted.text
    assert "She has a dog" in plain.text
    assert drafted.stats.accepted_prediction_tokens > 0
