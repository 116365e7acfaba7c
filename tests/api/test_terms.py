"""A glossary holds for the text, and not for the template or the instruction around it."""

import json

import pytest
from drafters import invoke
from support import T5

import headlong

TO_GERMAN = "translate English to German"
GLOSSARY = {"English": "Angelsächsisch", "door": "Pforte"}
TEXTS = ["The door is green.", "The house is old.", "He speaks English."]


@pytest.fixture
def flags(t5, tmp_path, monkeypatch):
    monkeypatch.setattr(headlong, "load", lambda name: t5)
    (tmp_path / "terms.json").write_text(json.dumps(GLOSSARY))
    return ["--template", f"{TO_GERMAN}: {{input}}", "--glossary", str(tmp_path / "terms.json")]


def terms_in(answers):
    return [[term for term in GLOSSARY.values() if term in answer] for answer in answers]


def test_run(flags, tmp_path):
    (source := tmp_path / "in.csv").write_text(
        "\n".join(["input,note", *map("{},door".format, TEXTS)])
    )
    # Only a search gives several answers, and so must a row without terms.
    printed = invoke("run", T5, str(source), *flags, "--num-return-sequences", "2").stdout
    answers = [json.loads(line)["text"] for line in printed.splitlines()]
    assert terms_in(answers) == [["Pforte"], [], ["Angelsächsisch"]]


def test_generate(flags):
    answers = [invoke("generate", T5, text, *flags).stdout for text in TEXTS]
    assert terms_in(answers) == [["Pforte"], [], ["Angelsächsisch"]]


def test_edit(t5):
    done = t5.edit("\n".join(TEXTS), TO_GERMAN, glossary=GLOSSARY)
    assert terms_in(done.text.splitlines()) == [["Pforte"], [], ["Angelsächsisch"]]
