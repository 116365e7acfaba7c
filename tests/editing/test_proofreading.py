"""Proofreading changes the language, and never the facts."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import replacing, scripted
from support import CHAT


def proofread(model, text, answer, **keywords):
    return scripted(model, answer if callable(answer) else lambda _: answer).edit(text, **keywords)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("We recieve teh parcel tomorow.", "We receive the parcel tomorrow."),
        ("Teh childs goes home.", "The children go home."),
        ("He buyed a apple and eated it.", "He bought an apple and ate it."),
        ("It cost more then planned.", "It cost more than planned."),
        ("Their is no way to loose.", "There is no way to lose."),
        ("You should of asked.", "You should have asked."),
        ("however i dont know", "However, I don't know."),
        ("It rained, we stayed in.", "It rained. We stayed in."),
        ("She is teacher in the the school.", "She is a teacher in the school."),
        ("It depends of the weather.", "It depends on the weather."),
        ("We can not find some thing alot better.", "We cannot find something a lot better."),
        ("The two dogs bowls are here.", "The two dogs' bowls are here."),
        ("THis is what u want.", "This is what you want."),
        ("It is a well known fact.", "It is a well-known fact."),
        ("Its the dogs bowl.", "It's the dog's bowl."),
        ("He not like it.", "He does not like it."),
        ("I don't have no time.", "I don't have any time."),
        ("It should not never be opened.", "It should never be opened."),
        ("It should not never be opened.", "It should not be opened."),
        ("Me and my sister goes often there.", "My sister and I go often there."),
        ("She goes always by bus.", "She always goes by bus."),
        ("He runs quick and is more taller.", "He runs quickly and is taller."),
        ("It took 3 week and two day.", "It took 3 weeks and two days."),
        ("We met in london in Febuary.", "We met in London in February."),
        ("It works ,and it is fast .", "It works, and it is fast."),
        ("La informacion es muy interesantes.", "La información es muy interesante."),
        ("Der hund sind sehr groß und bellt nicht.", "Der Hund ist sehr groß und bellt nicht."),
        (
            "Les enfant mange une pomme dans le jardin !",
            "Les enfants mangent une pomme dans le jardin !",
        ),
    ],
)
def test_corrections_are_taken(chat, text, answer):
    done = proofread(chat, text, answer)
    assert (done.text, done.skipped, done.dropped) == (answer, [], [])


# A clause that is right, what a model may make of it, and so on.
CORRUPTIONS = [
    ("it opens above 40 mbar", "it opens above 40 bar", "it opens below 40 mbar"),
    ("it is given in mbar", "it is given in bar", "it is given in millibars"),
    ("it holds 1.500 l", "it holds 1,500 l", "it holds 1.500 liters", "it holds 1.5 l"),
    ("it weighs 3,5 t", "it weighs 3,500 kilograms", "it weighs 3, 5 t", "it weighs 3.5 t"),
    ("it costs $1 500", "it costs $1,500", "it costs €1 500", "it costs 1 500"),
    ("it draws 5 mW", "it draws 5 MW", "it draws 5 W"),
    ("it is given in MBps", "it is given in Mbps"),
    ("it lasts 5 ms", "it lasts 5 m", "it lasts 5 min"),
    ("it is 6 in wide", "it is 6 wide", "it is 6 on wide"),
    ("it takes 20 milligrams", "it takes 20 micrograms", "it takes 20 grams"),
    ("it fell to -5 °C", "it fell to 5 °C", "it fell by -5 °C", "it fell to -5 °F"),
    ("it rose by 15%", "it rose by 150%", "it rose to 15%", "it rose by 15", "it rose 15%"),
    ("it has about 40 rooms", "it has 40 rooms", "it has about forty rooms"),
    ("it has fifteen rooms", "it has fifty rooms", "it has 15 rooms", "it has rooms"),
    ("it has six rooms", "it has sixty rooms", "it has sixth rooms"),
    ("it is the first door", "it is the third door", "it is the door"),
    ("it ends on 3 March 2021", "it ends on 3 May 2021", "it ends on March 3, 2021"),
    ("it ends on 01/02/2024", "it ends on 02/01/2024", "it ends on 01-02-2024"),
    ("it ends on Tuesday", "it ends on Thursday", "it ends by Tuesday", "it ends tomorrow"),
    ("it starts at 9:30 am", "it starts at 9:30 pm", "it starts at 9.30 am", "it starts at 9:30"),
    (
        "it belongs to Jon Smyth",
        "it belongs to John Smith",
        "it belongs to Jon",
        "it belongs to him",
    ),
    (
        "it is for Mr Philips",
        "it is for Mr. Philips",
        "it is for Mr Phillips",
        "it is for Mrs Philips",
    ),
    ("it runs on iOS", "it runs on IOS", "it runs on Android"),
    ("it was sent to Apple", "it was sent to apple", "it was sent from Apple"),
    ("she paid him", "he paid her", "she paid", "they paid him", "she was paid by him"),
    ("the dog bit the man", "the man bit the dog", "the dog was bitten by the man"),
    ("you must not go", "you must go", "you may not go", "you need not go"),
    ("you can go", "you can't go", "you cannot go", "you must go", "you can never go"),
    ("it doesn't work", "it works", "it does work"),
    ("it is not true that he is not here", "it is not true that he is here"),
    ("it has no lid", "it has a lid", "it has lid"),
    ("you needn't sign", "you need not sign", "you need sign"),
    ("we cannot say no to them", "we cannot say to them"),
    ("it is not a no-go", "it is not a go"),
    ("no smoking is allowed", "no, smoking is allowed"),
    ("we paid it", "we will pay it"),
    ("you can open it", "you open it"),
    ("it holds 5 pints", "it holds 5 points", "it holds 5 pint"),
    ("it has two doors", "it has too doors"),
    ("you take one tablet", "you take the tablets", "you take some tablets"),
    ("it takes about an hour", "it takes an hour"),
    ("it takes at least 5 men", "it takes at last 5 men"),
    ("it starts at five am", "it starts at five"),
    ("it began in 2020", "it began since 2020"),
    ("it needs numpy", "it needs bumpy"),
    ("we fuelled the mouldy axe", "we fueled the moldy ax"),
    ("we centred and catalogued the yoghurt", "we centered and cataloged the yogurt"),
    ("the café is naïve", "the cafe is naive"),
    ("we co-operate", "we cooperate"),
    ('he said"we was there"', 'he said"we were there"'),
    ('he said "it is "so it are" there"', 'he said "it is "so it is" there"'),
    ("it greets ((name))", "it greets ((names))"),
    ("it is safe", "it is unsafe", "it is not safe", "it is hardly safe"),
    ("it is atypical", "it is typical"),
    ("it is useful", "it is useless"),
    ("it works hard", "it works hardly"),
    ("it has a few faults", "it has few faults", "it has no faults"),
    ("it came with a key", "it came without a key"),
    ("it causes hypotension", "it causes hypertension"),
    ("the cost will increase", "the cost will decrease", "the cost might increase"),
    ("take tea or milk", "take tea and milk"),
    ("we analyse the colour", "we analyze the color"),
    ("we travelled to the centre", "we traveled to the center"),
    ("we learnt the grey programme", "we learned the gray program"),
    ("we organize the catalog", "we organise the catalogue"),
    ('he said "we was there"', 'he said "we were there"', "he said we was there"),
    ("he said \u2018it aren\u2019t so\u2019", "he said 'it isn't so'"),
    ("he said \u00abit are so\u00bb", 'he said "it is so"'),
    ("it is \u2013 we think \u2013 fine", "it is, we think, fine", "it is - we think - fine"),
    ("it is (we think) fine", "it is, we think, fine", "it is we think fine"),
    ("it greets %(usr)s", "it greets %(user)s", "it greets", "it greets users"),
    ("it greets $usr", "it greets $user", "it greets user"),
    ("it greets :usr", "it greets :user", "it greets: user"),
    ("it greets [teh usr nmae]", "it greets [the user name]"),
    ("it greets {usr}", "it greets {user}", "it greets the user"),
    ("it runs `mak all`", "it runs `make all`", "it runs"),
]
FAULTS = [
    ("She have a dog", "She has a dog"),
    ("We recieve it", "We receive it"),
    ("It is better then that", "It is better than that"),
    ("He is doctor", "He is a doctor"),
]


@pytest.mark.parametrize(
    ("right", "wrong"), [(one[0], wrong) for one in CORRUPTIONS for wrong in one[1:]]
)
def test_an_unsafe_change_is_dropped_and_the_corrections_around_it_stay(chat, right, wrong):
    frame = "She {} a big dog in the garden, and {}, as we {} now."
    text = frame.format("have", right, "knwo")
    done = proofread(chat, text, frame.format("has", wrong, "know"), kind="text")
    assert (done.text, done.skipped) == (frame.format("has", right, "know"), [])


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from(FAULTS), st.sampled_from(CORRUPTIONS), st.integers(0, 9)),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([" ", "\n", "\n\n", "  "]),
)
def test_no_mix_of_corruptions_changes_a_fact(real, parts, joint):
    def sentence(start, clause):
        return f"{start} in the old house by the river, because {clause}."

    answers = {}
    for (fault, mended), clauses, choice in parts:
        answers.setdefault((fault, mended, clauses[0]), clauses[choice % len(clauses)])
    text = joint.join(sentence(fault, right) for fault, _, right in answers)
    swaps = [
        text
        for (fault, mended, right), wrong in answers.items()
        for text in (sentence(fault, right), sentence(mended, wrong))
    ]
    done = proofread(real(CHAT), text, replacing(*swaps), kind="text")
    assert done.text == joint.join(sentence(mended, right) for _, mended, right in answers)


FACTS = [
    "40",
    "3,5",
    "12:30",
    "Anna",
    "March",
    "not",
    "{x}",
    "%1$s",
    "colour",
    '"so it are"',
    "7 kg",
]
WORDS = ["the", "dog", "have", "walks", "in", "teh", "garden", "and", "it", ",", "is", "big"]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(WORDS), min_size=8, max_size=20),
    st.lists(st.sampled_from(FACTS), min_size=1, max_size=4, unique=True),
    st.randoms(use_true_random=False),
)
def test_no_careless_answer_changes_a_fact(real, words, facts, rng):
    for fact in facts:
        words.insert(rng.randrange(len(words) + 1), fact)
    text = f"Then {' '.join(words)} today.".replace(" ,", ",")
    others = [*WORDS, *FACTS, "150", "Bob", "May", "never", "color", "lb", "is", "are", "."]

    def careless(shown):
        parts = shown.split(" ")
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(parts))
            parts[at : at + rng.randrange(3)] = rng.choices(others, k=rng.randrange(3))
        return " ".join(parts)

    def facts_of(text):
        found = "|".join(map(re.escape, [*FACTS, "150", "Bob", "May", "color", "lb"]))
        return re.findall(rf"(?<!\w)(?:{found})(?!\w)", text.replace("never", "not"))

    assert facts_of(proofread(real(CHAT), text, careless, kind="text").text) == facts_of(text)


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        (
            "The tank hold 1.500 l and weighs 3,5 t.",
            "The tank holds 1,500 liters and weighs 3,500 kilograms.",
            "The tank holds 1.500 l and weighs 3,5 t.",
        ),
        ("She have 15 dog.", "She has 150 dogs.", "She has 15 dogs."),
        ("Then Anna have 5 dogs.", "Then Anna has 6 dogs.", "Then Anna has 5 dogs."),
        ("Then Anna have it.", "Then Maria has it.", "Then Anna has it."),
        ("Jon have it now.", "John has it now.", "Jon has it now."),
        ("You must not leaves now.", "You must leave now.", "You must not leave now."),
        ("It have `make` steps.", "It has steps.", "It has `make` steps."),
        ("It have a **very** big dog.", "It has a big dog.", "It has a **very** big dog."),
        ("She have a big dog.", "She **has** a big dog. It barks.", "She has a big dog."),
        ("She have a dog.", "- She has a dog.", "She has a dog."),
        (
            "Priya paid for it and have left.",
            "Prior paid for it and has left.",
            "Priya paid for it and has left.",
        ),
        ("Will paid for the meal.", "Paid for the meal.", "Will paid for the meal."),
        ("March is the last day.", "Mach is the last day.", "March is the last day."),
        ("Note: Thsi is optional.", "Note: This is optional.", "Note: This is optional."),
        (
            "# Geting Started With Instalation",
            "Getting Started With Installation",
            "# Getting Started With Installation",
        ),
        (
            "He say &quot;we was here&quot;.",
            'He says "we were here".',
            "He says &quot;we was here&quot;.",
        ),
        ("He say <q>we was here</q>.", "He says we were here.", "He says <q>we was here</q>."),
        (
            "\u2014 We was here, said Tom.",
            "\u2014 We were here, said Tom.",
            "\u2014 We was here, said Tom.",
        ),
        (
            'It is 12 " wide and have a leak.',
            'It is 12 " wide and has a leak.',
            'It is 12 " wide and has a leak.',
        ),
        (
            "Il va à l'ecole avec sa mère.",
            "Il va à l'école avec sa mère.",
            "Il va à l'école avec sa mère.",
        ),
        ("%s have sent a file.", "%s has sent a file.", "%s has sent a file."),
        # These would be wrong without the change beside them.
        ("We live in an old house.", "We live in a new house.", "We live in an old house."),
        ("It is made of two parts.", "It comprises two parts.", "It is made of two parts."),
        ("She has 2 dogs at home.", "She has 1 dog at home.", "She has 2 dogs at home."),
        ("He does not like the tea.", "He likes the tea.", "He does not like the tea."),
        (
            "We came, but it rained hard.",
            "We came. Sadly, it rained hard.",
            "We came, but it rained hard.",
        ),
        ("We saw the old buses.", "We saw the old bus times.", "We saw the old buses."),
        ("Dogs bark at the moon.", "Sadly, dogs bark at the moon.", "Dogs bark at the moon."),
        # The model saw the fault, and the dictionary knows the word.
        ("It is a dengerous road.", "It is a hard road.", "It is a dangerous road."),
        ("She realise the colur.", "She realizes the color.", "She realises the colour."),
        ("My favourite organisaton.", "My favorite organization.", "My favourite organisation."),
        (
            '"We never authorised no overtime," said the foreman. It cost more then planned.',
            '"We never authorized any overtime", said the foreman. It cost more than planned.',
            '"We never authorised no overtime," said the foreman. It cost more than planned.',
        ),
    ],
)
def test_each_change_is_judged_by_itself(chat, text, answer, expected):
    done = proofread(chat, text, answer)
    assert (done.text, done.skipped) == (expected, [])


@pytest.mark.parametrize(
    ("word", "answer", "right"),
    [
        ("dosen't", "does not", "doesn't"),
        ("shoudn't", "should not", "shouldn't"),
        ("dosnt", "does", "doesn't"),
        ("imposible", "not possible", "impossible"),
        ("insignifcant", "not significant", "insignificant"),
        ("incorect", "correct", "incorrect"),
        ("asymtomatic", "symptomatic", "asymptomatic"),
        ("increse", "decrease", "increase"),
        ("exluded", "included", "excluded"),
    ],
)
def test_a_misspelt_word_never_becomes_its_opposite(chat, word, answer, right):
    frame = "We think that it {} matter in the end."
    done = proofread(chat, frame.format(word), frame.format(answer))
    assert done.text in {frame.format(word), frame.format(right)} or "not" in done.text
    assert proofread(chat, frame.format(word), frame.format(right)).text == frame.format(right)


def test_a_quotation_stays_across_sentences_lines_and_ranges(flan):
    text = 'He have said: "It have rained. We have left.\nIt have ended." She have gone.'
    expected = text.replace("He have", "He has").replace("She have", "She has")
    mend = replacing("have", "has")
    assert proofread(flan, text, mend).text == expected
    assert proofread(flan, text, mend, lines=(2, 2)).text == text.replace("She have", "She has")


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        (
            "Infor\u00adma\u00adton is here.",
            "Information is here.",
            "Infor\u00adma\u00adtion is here.",
        ),
        ("We re\u200bcieve it.", "We receive it.", "We re\u200bceive it."),
        ("\u200eShe have\u2060 it\u200b.", "She has it.", "\u200eShe has\u2060 it\u200b."),
        ("She don\u2019t go.", "She doesn't go.", "She doesn\u2019t go."),
        ("It\u2019s so, we dont go.", "It's so, we don't go.", "It\u2019s so, we don\u2019t go."),
        ("It's so, we dont go.", "It\u2019s so, we don\u2019t go.", "It's so, we don't go."),
        ("Two \ufb01le are here.", "Two files are here.", "Two \ufb01les are here."),
        ("Two cafe\u0301 are here.", "Two cafés are here.", "Two cafe\u0301s are here."),
        (
            "It have a far\u2011off end\u2026",
            "It has a far-off end...",
            "It has a far\u2011off end\u2026",
        ),
        (
            "It have\u00a05\u202fkg.  It are so.",
            "It has 5 kg. It is so.",
            "It has\u00a05\u202fkg.  It is so.",
        ),
        (
            "Les enfant sont dans la rue\u00a0!",
            "Les enfants sont dans la rue!",
            "Les enfants sont dans la rue\u00a0!",
        ),
    ],
)
def test_typography_stays_also_inside_a_corrected_word(chat, text, answer, expected):
    assert proofread(chat, text, answer).text == expected


SPANISH = "La informacion importante es muy interesante para los estudiantes."


@pytest.mark.parametrize(
    "answer", ["The important information is very interesting for the students.", ""]
)
def test_a_sentence_without_an_answer_is_reported_and_the_others_are_corrected(chat, answer):
    first = "She have a dog in the garden behind the old house, and it is a very big one."
    done = proofread(chat, f"{first} {SPANISH}", f"{first.replace('have', 'has')} {answer}")
    assert done.text == f"{first.replace('have', 'has')} {SPANISH}"
    assert [one.text for one in done.skipped] == [SPANISH]


def test_a_word_is_not_respelt_into_another_language(chat):
    assert not proofread(chat, SPANISH, replacing("informacion", "information")).text.count("tion")


def test_a_language_without_a_dictionary_is_reported(chat):
    done = proofread(chat, "我们明天去学校上课。", replacing("明", "今"))
    assert (done.changed, "no dictionary" in done.skipped[0].reason) == (False, True)


def test_facts_that_distract_a_model_are_hidden_from_it(chat):
    model = scripted(chat, replacing("hold Z", "holds Z", " l.", " liters."))
    assert model.edit("The tank hold 15 l.").text == "The tank holds 15 l."
    assert model.asked == ["The tank hold 15 l.", "The tank hold Z1."]


def test_dropped_changes_are_listed(chat):
    done = proofread(chat, "Fine.\n\nIt have 15 doors.", replacing("have 15", "has 150"))
    assert [(one.line, one.text, one.answer) for one in done.dropped] == [(3, "15", "150")]


@pytest.mark.parametrize("instruction", ["Fix the grammar.", "Proofread", "correct any typos"])
def test_an_instruction_to_proofread_is_proofreading(chat, instruction):
    model = scripted(chat, replacing("have", "has", "open", "shut"))
    assert model.edit("It have an open door.", instruction).text == "It has an open door."


def test_other_formats_are_not_damaged_as_text(chat):
    text = "It have \\emph{teh} and $<A:b>) in :ref:`teh`.\n\n0:04,100 --> 0:06,000\nIt have."
    answer = replacing("have", "has", "\\emph", "", ">", "", "{teh", "{the", ":ref:", "ref")
    assert proofread(chat, text, answer, kind="text").text == text.replace("have", "has")


def test_real_models_keep_the_facts(chat, t5):
    text = "The tank hold 1.500 l and weighs 3,5 t.\n\n[00:04.100 --> 00:06.000]  She have a dog.\n"
    done = chat.edit(f"{text}\n{SPANISH}\n", kind="text")
    assert " 1.500 l and weighs 3,5 t.\n\n[00:04.100 --> 00:06.000]  She has a dog." in done.text
    assert done.text.endswith("muy interesante para los estudiantes.\n")
    text = "Welcome back %1$s, you have %2$d new letters.\n\nYou paid %.2f euros.\n"
    done = t5.edit(text, "translate English to German")
    assert re.fullmatch(
        r"Willkommen .*%1\$s, Sie haben %2\$d neue .*\n\nSie .*%\.2f Euro.*\n", done.text
    )
