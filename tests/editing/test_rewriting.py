"""Instructions other than proofreading keep what they were not asked to change."""

import pytest
from scripted import replacing, scripted

SPANISH = "La informacion importante es muy interesante para los estudiantes."


@pytest.mark.parametrize(
    "placeholder",
    [
        *[
            "%s",
            "%1$s",
            "%2$d",
            "%.2f",
            "%-5d",
            "%lld",
            "%(name)s",
            "%@",
            "%1",
            "%NAME%",
            "%{name}",
        ],
        *[
            "{0}",
            "{name}",
            "{0:.2f}",
            "{{name}}",
            "${name}",
            "#{name}",
            "$name",
            "$(name)",
            ":name",
        ],
        *["{n, plural, one {# item} other {# items}}", "<%= name %>", "*|NAME|*", "__NAME__"],
        *["[name]", "((name))", "%customer", "$a", "##name##", "@@city@@"],
        *["[NAME]", "<<name>>", "<0>", "@name", "10:30", "00:00:04.100"],
    ],
)
@pytest.mark.parametrize("kind", ["text", "markdown"])
def test_a_translation_keeps_placeholders_and_times(chat, placeholder, kind):
    text = f"Welcome back {placeholder}, you have %3$d new letters."
    german = replacing(
        "Welcome back", "Willkommen", "you have", "Sie haben", "new letters", "Briefe"
    )
    assert scripted(chat, german).edit(text, "Translate", kind=kind).text == german(text)
    lossy = scripted(chat, lambda shown: "Willkommen," + german(shown).rpartition(",")[2])
    done = lossy.edit(text, "Translate", kind=kind)
    assert (done.text, len(done.skipped)) == (text, 1)


FACTUAL = 'The valve of Anna Berg must not open above 40 mbar, and she calls it "the last one".'


@pytest.mark.parametrize(
    ("damage", "reason", "asking"),
    [
        (("40", "400"), "number 40", "Multiply the numbers by ten."),
        (("open", "open 2 times"), "number 2", "Add figures."),
        (("mbar", "bar"), "unit", "Use other units."),
        (("Anna", "Maria"), "Maria", "Change the names."),
        ((" of Anna Berg", ""), "Anna", "Shorten it."),
        (("must not", "must"), "negation", "Say the opposite."),
        (("last one", "final one"), "quotation", "Reword the quotation."),
    ],
)
def test_an_instruction_changes_only_what_it_asks_for(chat, damage, reason, asking):
    model = scripted(chat, replacing(*damage))
    for keywords in ({"instruction": "Make it formal."}, {"preset": "simplify"}):
        done = model.edit(FACTUAL, **keywords)
        assert (done.text, reason in done.skipped[0].reason) == (FACTUAL, True)
    assert model.edit(FACTUAL, asking).text == FACTUAL.replace(*damage)


@pytest.mark.parametrize(
    "instruction",
    [
        "Fix the grammar, keep all numbers and names.",
        "Make it formal. Do not change numbers, names or quotes.",
        "Rewrite for a 10 year old.",
        "Use the active voice in every case.",
        "Improve the tone.",
        "Make it shorter.",
        "Rewrite this in English that is simple.",
    ],
)
@pytest.mark.parametrize("damage", [("15", "150"), ("Anna", "Maria"), ("did not", "did")])
def test_to_mention_a_fact_is_not_to_ask_for_its_change(chat, instruction, damage):
    model = scripted(chat, replacing(*damage))
    assert not model.edit("We did not pay Anna 15 euros.", instruction).changed


@pytest.mark.parametrize(
    ("text", "answer", "taken"),
    [
        ("It takes 5 minutes in all.", "It takes 5 hours in all.", False),
        ("It goes 50 km/h at most.", "It goes 50 km/s at most.", False),
        ("We start at 5 am today.", "We start at 5 pm today.", False),
        ("It cost 5 million in all.", "It cost 5 billion in all.", False),
        ("It has three big doors.", "It has four big doors.", False),
        ("It ends on 03/04/2020.", "It ends on 04/03/2020.", False),
        ("It runs from 10:30 to 11:45.", "It runs from 11:45 to 10:30.", False),
        ("Priya paid for the meal.", "Nakul paid for the meal.", False),
        ("March is the deadline.", "May is the deadline.", False),
        ("It is impossible to go.", "It is possible to go.", False),
        ("It came without a key.", "It came with a key.", False),
        ("You must not run, but may walk.", "You must run, but may not walk.", False),
        ("Ich habe das Buch nicht gelesen.", "Ich habe das Buch gelesen.", False),
        ('He said "not there" twice.', 'He said "not there at all" twice.', False),
        ("You have %d items.", "You have %d items %s.", False),
        ("Copy %s to %d now.", "Copy to %d from %s now.", False),
        ("Hi {name}, you have {count} items.", "You have {count} items, {name}.", True),
        ("Hi {name}, you have {count} items.", "Hi {count}, you have {name} items.", True),
        ("He is unable to go home.", "He cannot go home.", True),
        ("We possess 20 big dogs.", "We have twenty big dogs.", True),
        ("In 1931 up to 5 men constructed it.", "Up to 5 men built it in 1931.", True),
    ],
)
def test_simplifying_keeps_the_facts(chat, text, answer, taken):
    done = scripted(chat, lambda _: answer).edit(text, preset="simplify")
    assert (done.text, len(done.skipped)) == ((answer, 0) if taken else (text, 1))


@pytest.mark.parametrize(
    ("text", "answer", "taken"),
    [
        ("We meet at 3:30 pm.", "Wir treffen uns um 15:30 Uhr.", True),
        ("We meet at 3:30 pm.", "Wir treffen uns um 16:30 Uhr.", False),
        ("We have 2 cats.", "Wir haben zwei Katzen.", True),
        ("It costs $5 for 3 days.", "Es kostet 5 $ für 3 Tage.", True),
        ("It ends on 04/03/2020.", "Es endet am 3.4.2020.", True),
        ("It opens at 40 mbar.", "Es öffnet bei 40 bar.", False),
        ("It weighs 1.5 kg.", "Es wiegt 1,5 kg.", True),
        ("It weighs 1.5 kg.", "Es wiegt 5,1 kg.", False),
        ("It is -5 degrees.", "Es sind 5 Grad.", False),
    ],
)
def test_translating_keeps_the_quantities(chat, text, answer, taken):
    done = scripted(chat, lambda _: answer).edit(text, "Translate")
    assert (done.text, len(done.skipped)) == ((answer, 0) if taken else (text, 1))


def test_a_rewording_keeps_language_and_spelling(chat):
    model = scripted(chat, lambda _: "The color is bright.")
    assert model.edit("The colour is vivid.", "Reword it.").text == "The colour is bright."
    assert model.edit("The colour is vivid.", "Use American spelling.").text.startswith("The color")
    english = scripted(
        chat, lambda _: "The important information is very interesting for students."
    )
    assert "another language" in english.edit(SPANISH, preset="simplify").skipped[0].reason
    assert english.edit(SPANISH, "Write it in English.").changed


def test_a_translation_may_write_a_number_its_own_way(chat):
    def translated(answer):
        return scripted(chat, lambda _: answer).edit("It is 1,500.5 at 10:30.", "Translate").text

    assert translated("Es ist 1.500,5 um 10.30 Uhr.") == "Es ist 1.500,5 um 10:30 Uhr."
    assert translated("Es ist 150,5 um 10:30 Uhr.") == "It is 1,500.5 at 10:30."
