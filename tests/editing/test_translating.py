"""`model.translate`: what is asked, what is kept, and what is not passed off as done."""

import shutil
from pathlib import Path

import polib
import pytest
from scripted import scripted
from support import GPT2

from benchmarks.documents import cipher
from headlong import HeadlongError
from headlong.editing.languages import model_code, parse_language

GERMAN = {
    "The door is green.": "Die Tür ist grün.",
    "We like the house.": "Wir mögen das Haus.",
    "It is very old.": "Es ist sehr alt.",
}


def test_a_repeated_sentence_is_translated_once(t5):
    model = scripted(t5, GERMAN.get)
    done = model.translate("The door is green. We like the house.\n\n- The door is green.\n", "de")
    assert done.text == "Die Tür ist grün. Wir mögen das Haus.\n\n- Die Tür ist grün.\n"
    assert (done.pieces, model.asked) == (3, list(GERMAN)[:2])
    assert model.requests[0][0] == "translate English to German: The door is green."


@pytest.mark.parametrize(
    ("sentence", "answer", "reason"),
    [
        ("The door is green.", "The door is green.", "not in German"),
        ("The door of the house is green.", "The door of the Haus is grün.", "not in German"),
        ("The door is green, and the house has a red roof.", "Die Tür ist grün.", "much shorter"),
        ("It is old.", "Das Hotel ist sehr sauber und das Personal war sehr nett.", "much longer"),
        ("It holds 15 litres.", "Es fasst 150 Liter.", "number 15"),
        ("It is 40 mbar.", "Es sind 40 bar.", "unit mbar"),
        ("Welcome back, %s.", "Willkommen zurück.", "lost '%s'"),
        ("It is old.", "", "empty"),
        ("It is old.", None, "cut off"),
    ],
)
def test_a_doubtful_answer_is_reported_and_marked(t5, sentence, answer, reason):
    model = scripted(t5, lambda text: GERMAN["We like the house."] if "We" in text else answer)
    done = model.translate(f"We like the house.\n\n{sentence}", "de")
    assert done.text == f"Wir mögen das Haus.\n\n(??) {sentence}"
    assert [(one.line, one.text, reason in one.reason) for one in done.skipped] == [
        (3, sentence, True)
    ]
    assert model.translate(sentence, "de", mark="").text == sentence


@pytest.mark.parametrize(
    ("sentence", "answer"),
    [
        ("Name", "Name"),
        ("OK", "OK"),
        ("Angela Merkel in Berlin", "Angela Merkel in Berlin"),
        ("It costs 1,500.50 euros.", "Es kostet 1.500,50 Euro."),
        ("We have 2 dogs.", "Wir haben zwei Hunde."),
    ],
)
def test_what_rightly_stays_is_not_reported(t5, sentence, answer):
    done = scripted(t5, lambda _: answer).translate(sentence, "de", source_language="en")
    assert (done.text, done.skipped) == (answer, [])


def test_a_chat_model_s_paraphrase_is_no_translation(chat):
    model = scripted(chat, lambda _: "Our entrance has been painted a lovely colour.")
    assert "not in Portuguese" in model.translate("The door is green.", "pt-BR").skipped[0].reason
    assert "from English into Portuguese (Brazil)" in model.requests[0][0][0]["content"]


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (
            "markdown",
            "I have **bought** the [red car](u).",
            "Ich habe das [rote Auto](u) **gekauft**.",
        ),
        ("markdown", "*I have bought the red car.*", "*Ich habe das rote Auto gekauft.*"),
        ("markdown", "> I have bought\n> the red car.", "> Ich habe das rote\n> Auto gekauft."),
        (
            "html",
            "<p>I have bought <b>the <i>red</i> car</b>.",
            "<p>Ich habe <b>das <i>rote</i> Auto</b> gekauft.",
        ),
        ("rst", "I have *bought* the red car.", "Ich habe das rote Auto *gekauft*."),
        (
            "latex",
            r"I have bought the red car\footnote{It is very old.}.",
            r"Ich habe das rote Auto gekauft\footnote{Es ist sehr alt.}.",
        ),
        (
            "subtitles",
            "1\n00:00:01,000 --> 00:00:02,000\n<i>I have bought</i>\n\n2\n"
            "00:00:02,000 --> 00:00:03,000\n<i>the red car.</i>\n",
            "1\n00:00:01,000 --> 00:00:02,000\n<i>Ich habe das rote</i>\n\n2\n"
            "00:00:02,000 --> 00:00:03,000\n<i>Auto gekauft.</i>\n",
        ),
    ],
)
def test_markup_goes_with_its_words(t5, kind, text, expected):
    answers = GERMAN | {
        "I have bought the red car.": "Ich habe das rote Auto gekauft.",
        "bought": "gekauft",
        "red car": "rotes Auto",
        "the red car": "das rote Auto",
        "red": "rot",
    }
    assert scripted(t5, answers.get).translate(text, "de", kind=kind).text == expected


def test_a_lost_placeholder_is_asked_for_again_under_a_name(t5):
    answers = {"Open the settings now.": "Ouvrez les paramètres maintenant."}
    answers["Open the Z1 now."] = "Ouvrez l'Z1 maintenant."
    done = scripted(t5, lambda text: answers.get(text, "")).translate(
        "Open the `settings` now.", "fr"
    )
    assert done.text == "Ouvrez l'`settings` maintenant."


@pytest.mark.parametrize("kind", ["markdown", "mdx"])
def test_a_page_s_title_and_linked_headings_are_translated(t5, kind):
    page = '---\ntitle: {}\nslug: the door\ndescription: "{}"\n---\n'
    page += "\n{}# {}\n\n[{}](#it-is-very-old)\n"
    door, house, old = GERMAN
    done = scripted(t5, GERMAN.get).translate(
        page.format(door, house, "", old, door), "de", kind=kind
    )
    door, house, old = GERMAN.values()
    assert done.text == page.format(door, house, '<a id="it-is-very-old"></a>\n\n', old, door)
    harmful = scripted(t5, lambda _: "Die Tür: grün").translate(
        "---\ntitle: Green door\n---\n", "de", kind=kind
    )
    assert harmful.text == "---\ntitle: (??) Green door\n---\n"


def test_joined_emoji_stay_joined(chat):
    emoji = "\U0001f469\u200d\U0001f527"
    model = scripted(chat, lambda text: f"Die Tür {text.split()[-1][:-1]} ist sehr grün.")
    assert (
        model.translate(f"The door is green {emoji}.", "de").text
        == f"Die Tür {emoji} ist sehr grün."
    )


def test_only_sentences_with_a_term_are_searched(t5):
    model = scripted(t5, GERMAN.get)
    model.translate("The door is green. It is very old.", "de", glossary={"door": "Pforte"})
    assert [options.get("search") for _, options in model.requests] == ["dba", None]
    done = t5.translate("The door is green. It is very old.", "de", glossary={"door": "Pforte"})
    assert "Pforte" in done.text
    assert done.text.endswith("Es ist sehr alt.")


def test_an_earlier_translation_is_the_prediction(t5, tmp_path):
    (source := tmp_path / "a.md").write_text("\n\n".join(GERMAN))
    output = tmp_path / "de.md"
    first = t5.translate(source, "de", output=output, draft="none")
    with pytest.raises(HeadlongError, match="exists"):
        t5.translate(source, "de", output=output)
    model = scripted(t5, GERMAN.get)
    model.translate(source, "de", prediction=output)
    earlier = first.text.split("\n\n")
    assert all(
        options["prediction"].startswith(old)
        for (_, options), old in zip(model.requests, earlier, strict=True)
    )
    second = t5.translate(source, "de", output=output, overwrite=True, draft="copy")
    assert (second.text, output.read_text()) == (first.text, first.text)
    assert second.stats.passes < first.stats.passes / 2


def test_the_prediction_finds_its_place_after_new_paragraphs(t5):
    old = [
        f"The {word} is here." for word in ["cat", "dog", "cow", "pig", "hen", "fox", "owl", "bee"]
    ]
    model = scripted(t5, cipher)
    earlier = "\n\n".join(map(cipher, old))
    model.translate("\n\n".join([*GERMAN, *old]), "de", prediction=earlier)
    assert [options["prediction"][:16] for _, options in model.requests[4:]] == [
        *map(cipher, old[1:])
    ]


def test_a_stopped_job_resumes(t5, tmp_path):
    def stopping(text):
        if "old" in text:
            raise KeyboardInterrupt
        return GERMAN[text]

    (source := tmp_path / "a.txt").write_text(" ".join(GERMAN))
    output = tmp_path / "de.txt"
    with pytest.raises(KeyboardInterrupt):
        scripted(t5, stopping).translate(source, "de", output=output)
    assert not output.exists()
    model = scripted(t5, GERMAN.get)
    model.translate(source, "de", output=output)
    assert (model.asked, output.read_text()) == (["It is very old."], " ".join(GERMAN.values()))
    assert sorted(tmp_path.iterdir()) == [source, output]


def test_a_job_that_version_1_left_resumes(t5, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "stored/translate-1/de.txt.resume", tmp_path)
    model = scripted(t5, GERMAN.get, fingerprint="sample")
    done = model.translate(" ".join(GERMAN), "de", output=tmp_path / "de.txt")
    assert (model.asked, done.text) == (["It is very old."], " ".join(GERMAN.values()))


def test_an_output_that_appears_meanwhile_is_left_alone(t5, tmp_path):
    output = tmp_path / "de.md"
    model = scripted(t5, lambda text: output.write_text("Mine") and GERMAN[text])
    with pytest.raises(HeadlongError, match="Another program"):
        model.translate("It is very old.", "de", output=output)
    assert output.read_text() == "Mine"


TEMPLATE = """\
msgid ""
msgstr ""
"Language: \\n"
"Content-Type: text/plain; charset=CHARSET\\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\\n"

#: a.py:1
msgid "The door is green.\\n"
msgstr ""

msgid "We like the house."
msgstr "Das ist von Hand übersetzt."

#, c-format
msgid "%d old file"
msgid_plural "%d old files"
msgstr[0] ""
msgstr[1] ""

#, c-format
msgid "This fails for %s."
msgstr ""

msgid "This fails too."
msgstr ""
"""


@pytest.mark.parametrize(("language", "forms"), [("de", 2), ("ro", 3)])
def test_a_catalogue_s_empty_entries_are_filled(t5, tmp_path, language, forms):
    (path := tmp_path / "a.pot").write_text(TEMPLATE, encoding="utf-8")
    answers = GERMAN | {"%d old file": "%d alte Datei", "%d old files": "%d alte Dateien"}
    output = tmp_path / "a.po"
    scripted(t5, lambda text: answers.get(text, "")).translate(path, language, output=output)
    catalogue = polib.pofile(output)
    assert catalogue.metadata["Language"] == language
    assert catalogue.metadata["Plural-Forms"].startswith(f"nplurals={forms};")
    assert [(one.msgstr, one.flags) for one in catalogue] == [
        ("Die Tür ist grün.\n", []),
        ("Das ist von Hand übersetzt.", []),
        ("", ["fuzzy"] * (forms > 2) + ["c-format"]),
        ("This fails for %s.", ["fuzzy", "c-format"]),
        ("This fails too.", ["fuzzy"]),
    ]
    assert list(catalogue[2].msgstr_plural.values()) == [
        "%d alte Datei",
        *["%d alte Dateien"] * (forms - 1),
    ]
    with pytest.raises(HeadlongError, match=f"for the language '{language}', not 'fr'"):
        t5.translate(output, "fr")


def test_a_catalogue_keeps_its_escapes(t5):
    header = 'msgid ""\nmsgstr "Content-Type: text/plain; charset=UTF-8"\n\n'
    entry = 'msgid "\\033[1mIt is very old.\\033[0m\\f"\nmsgstr ""\n'
    text = scripted(t5, GERMAN.get).translate(header + entry, "de", kind="po").text
    assert text.endswith('msgstr "\\033[1mEs ist sehr alt.\\033[0m\\f"\n')
    assert polib.pofile(text).metadata["Language"] == "de"


@pytest.mark.filterwarnings("ignore:.*is not Unicode")
def test_a_translation_that_its_encoding_lacks_is_utf_8(t5, tmp_path):
    (path := tmp_path / "a.txt").write_bytes("The café is old.".encode("cp1252"))
    for answer, encoding in (
        ("Cafeneaua e veche şi mică.", "utf-8-sig"),
        ("Cafeneaua e în sat.", "cp1252"),
    ):
        done = scripted(t5, lambda _, answer=answer: answer).translate(
            path, "ro", encoding="cp1252"
        )
        assert done.content == answer.encode(encoding)


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        (
            "It is old.",
            {"target_language": "es"},
            "not translate into Spanish, only into: de, fr, ro",
        ),
        ("It is old.", {"target_language": "klingonish"}, "names no language"),
        ("It is old.", {"source_language": "fr"}, "not translate from French"),
        ("La maison est très vieille et nous l'aimons.", {}, "from French.* give source_language"),
        ("Das Haus ist sehr alt und wir mögen es.", {}, "in German already"),
        ("It is old.", {"columns": ["a"]}, "for a table"),
        ("It is old.", {"output": "a.docx"}, "keeps its format"),
        ("It is old.", {"mark": "a\nb"}, "a line of"),
        ("It is old.", {"stop": "a"}, "no use for stop"),
    ],
)
def test_bad_requests_are_refused(t5, text, keywords, message):
    with pytest.raises(HeadlongError, match=message):
        t5.translate(text, **{"target_language": "de"} | keywords)


def test_a_model_that_cannot_translate_is_refused(real):
    with pytest.raises(HeadlongError, match="only continues text"):
        real(GPT2).translate("It is old.", "de")


@pytest.mark.parametrize(
    ("asked", "codes", "expected"),
    [
        ("German", ["eng_Latn", "deu_Latn"], "deu_Latn"),
        ("de-AT", ["en_XX", "de_DE"], "de_DE"),
        ("zh", ["zho_Hant", "zho_Hans"], "zho_Hans"),
        ("zh-TW", ["zho_Hans", "zho_Hant"], "zho_Hant"),
        ("ar", ["ary_Arab", "arb_Latn", "arb_Arab"], "arb_Arab"),
        ("no", ["nno_Latn", "nob_Latn"], "nob_Latn"),
        ("pt_BR", ["pt", "pt_BR"], "pt_BR"),
        ("sr-Latn", ["srp_Cyrl"], None),
    ],
)
def test_a_language_finds_the_model_s_own_code(asked, codes, expected):
    assert model_code(parse_language(asked), codes) == expected


def test_t5_keeps_placeholders_and_translates_the_words_between(t5):
    text = "Welcome back %1$s, you have %2$d new letters.\n\nYou paid %.2f euros."
    assert t5.translate(text, "de").text == (
        "Willkommen zurück %1$s, Sie haben %2$d neue Buchstaben.\n\nSie haben %.2f Euro bezahlt."
    )


def test_t5_s_inventions_are_not_passed_off(t5, tmp_path):
    """By itself, it answers the second sentence with a review of a hotel's breakfast."""
    ten = " ".join(f"The box number {n} is green." for n in range(11, 21))
    cells = ["Safe up to 120 °C. Not for the microwave!", ten, "The breakfast was great."]
    (path := tmp_path / "a.csv").write_text("\n".join(["text", *cells]), encoding="utf-8")
    first, second, third = t5.translate(path, "de", columns="text").text.splitlines()[1:]
    assert first.endswith("120 °C. Nicht für die Mikrowelle!")
    assert second.count("ist grün.") == 10
    assert third == "(??) The breakfast was great."


def test_letters_that_t5_cannot_write_are_restored(t5):
    done = t5.translate("Changes are public. The oil is in Austria.", "de")
    assert done.text == "Änderungen sind öffentlich. Das Öl ist in Österreich."
    edited = t5.edit("Changes are public.", "translate English to German")
    assert (edited.changed, edited.skipped[0].reason) == (
        False,
        "The answer has a broken character.",
    )
