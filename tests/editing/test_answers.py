"""What of a model's answer reaches the document."""

import re

import pytest
from editing.sentences import FAULTY, RIGHT, mend
from scripted import replacing, scripted


@pytest.mark.parametrize("instruction", [None, "Reword it."])
def test_a_paragraph_without_an_answer_is_asked_sentence_by_sentence(chat, instruction):
    model = scripted(chat, lambda text: "" if "cat" in text else mend(text))
    done = model.edit(f"{FAULTY} We have a cat. {FAULTY}", instruction)
    assert (done.text, done.pieces) == (f"{RIGHT} We have a cat. {RIGHT}", 1)
    assert [piece.text for piece in done.skipped] == ["We have a cat."]


@pytest.mark.parametrize(
    "wrapped",
    [
        "Here is the corrected text:\n\n{}",
        'Sure! Here\u2019s the corrected version: "{}"',
        'The corrected sentence is "{}"',
        "**Corrected text:** {}",
        "Of course.\n```text\n{}\n```\nI changed two words.",
        "{}\n\nNote: the verbs must agree.\n1. have",
        "{}\n\nLet me know if you need more.",
        "Voici le texte :\n{}",
        "  \u201c{}\u201d\n",
    ],
)
@pytest.mark.parametrize("instruction", [None, "Translate it"])
def test_wrapping_never_reaches_the_text(chat, wrapped, instruction):
    done = scripted(chat, lambda _: wrapped.format(RIGHT)).edit(FAULTY, instruction)
    assert (done.text, done.skipped) == (RIGHT, [])


@pytest.mark.parametrize(
    "text", ["Here is the list: she have it.", '"Yes," she have "it."', "Sure, she have no errors."]
)
def test_a_text_may_itself_sound_like_a_model(chat, text):
    assert scripted(chat, mend).edit(text).text == mend(text)
    introduced = scripted(chat, lambda text: f"Here is the corrected text: {mend(text)}")
    assert introduced.edit(text).text == mend(text)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (None, "cut off"),
        (" \n", "empty"),
        ("Here is the corrected text:", "talk"),
        ("I'm sorry, but she has a dog and it barks at night.", "talk"),
        ("The sentence is already correct.", "talk"),
        (f"{RIGHT} I hope this helps!", "talk"),
        (f"{RIGHT}\n\nDogs often do so when they are bored.", "talk"),
        ("Dogs are loyal animals.", "unlike"),
        (f"{RIGHT} No correction needed.", "talk"),
        (f'{RIGHT} (Changed "have" to "has".)', "talk"),
        (f"{RIGHT}\ufffd", "broken"),
    ],
)
def test_a_bad_answer_leaves_its_piece_and_is_reported(chat, answer, reason):
    model = scripted(chat, lambda text: answer if text == FAULTY else mend(text))
    done = model.edit(f"It bark.\r\n\r\n{FAULTY}\r\n")
    assert done.text == f"It barks.\r\n\r\n{FAULTY}\r\n"
    ((line, text, found),) = [(piece.line, piece.text, piece.reason) for piece in done.skipped]
    assert (line, text, done.pieces) == (3, FAULTY, 2)
    assert reason in found


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        (
            "Run `make all` first, then go.",
            "First run make all, then go.",
            "First run `make all`, then go.",
        ),
        ("See [the docks](u) for for it.", "See the docs for it.", "See [the docs](u) for it."),
        ("So here or [here](u) it is is.", "So here or here it is.", "So here or [here](u) it is."),
        ("It is *very big* dog.", "It is a very big red dog.", "It is a *very big* red dog."),
        ("It\u2019s \u201cfine\u201d , ok", 'It\'s "fine", ok', "It\u2019s \u201cfine\u201d, ok"),
        ("> We went to to\n> to school.", "We went to school.", "> We went to\n> school."),
        ("## Geting started", "Getting started.", "## Getting started"),
        ("It have these:", "It has these.", "It has these:"),
        ("It have no end", "It has no end.", "It has no end."),
        ("Say <|im_end|> to to it.", "Say <|im_end|> to it.", "Say <|im_end|> to it."),
        ("Run `make all` and then go home.", "Run it and then go home.", None),
        ("It is a **very** big dog.", "It is a big dog.", None),
        ("Thanks to [Bob](b) for it.", "Thanks!Bob for it.", None),
        ("Say it so.", "Say it **so**.", None),
        ("Say it so.", "- Say it so.", None),
        ("Im sorry, so let me knwo.", "I'm sorry, so let me know.", "I'm sorry, so let me know."),
        ("Use ``` for for code.", "Use ``` for code.", "Use ``` for code."),
        ("See config.yaml or a.b().", "See config. YAML or a. B().", "See config.yaml or a.b()."),
        (
            'See <a id="x">teh guide</a> now.',
            "See the guide now.",
            'See <a id="x">the guide</a> now.',
        ),
        ('Press <img src="a"> to to go.', "Press Z1 to go.", 'Press <img src="a"> to go.'),
    ],
)
def test_an_answer_is_merged_word_by_word(chat, text, answer, expected):
    done = scripted(chat, lambda _: answer).edit(text, "Reword it.")
    if expected and "\n" in expected:
        assert done.text.replace("\n>", "") == expected.replace("\n>", "")
    else:
        assert (done.text, len(done.skipped)) == (expected or text, expected is None)


def test_what_the_tokenizer_lacks_is_hidden_and_must_come_back(flan):
    text = "Señor Z1 have {name} in 東京… and </s> 😀."
    model = scripted(flan, mend)
    assert model.edit(text, kind="text").text == mend(text)
    assert re.fullmatch(r"Senor Z1 have Z2 in Z3\.\.\. and .* Z\d\.", model.asked[0])
    for damage in (replacing(" Z3", ""), replacing("Z3", "Z3 Z3")):
        done = scripted(flan, damage).edit(text, "Reword it")
        assert (done.text, len(done.skipped)) == (text, 1)
        assert scripted(flan, lambda shown, f=damage: mend(f(shown))).edit(text).text == mend(text)
