"""Each text format: its prose is reached, and nothing else changes."""

import csv
import io
import random
from collections import Counter

import pytest
from editing.samples import COLUMNS, SAMPLES
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import replacing, scripted
from support import CHAT, T5

from benchmarks.document_readers import READERS
from benchmarks.documents import cipher
from headlong import HeadlongError

mend = replacing("teh", "the")
# The parsers of the others are programs that the tests do not install.
PARSED = [
    name for name in SAMPLES if name[1:] in READERS and name[2:] not in ("tex", "adoc", "mdx")
]


@pytest.fixture(params=["chat", "flan"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def saved(tmp_path):
    def save(name, text):
        (path := tmp_path / name).write_bytes(text.encode())
        return path

    return save


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("name", SAMPLES)
def test_all_prose_is_corrected_and_nothing_else(either, saved, name, line_end):
    sample = SAMPLES[name].replace("\n", line_end)
    path = saved(name, sample.replace("§", "teh"))
    done = scripted(either, mend).edit(path, columns=COLUMNS.get(name))
    assert done.text == sample.replace("§", "the")
    assert (done.skipped, len(done.changes)) == ([], sample.count("§"))
    lines = done.original.splitlines()
    assert all(lines[c.line - 1][c.column - 1 : c.end_column - 1] == c.text for c in done.changes)


@pytest.mark.parametrize("name", SAMPLES)
def test_an_echo_gives_the_same_bytes(chat, saved, name):
    path = saved(name, SAMPLES[name])
    # In a fence, so that it goes the way of any other answer.
    echo = scripted(chat, lambda text: f"```\n{text}\n```")
    done = echo.edit(path, columns=COLUMNS.get(name))
    assert (done.content, done.skipped) == (path.read_bytes(), [])


@pytest.mark.parametrize("name", [name for name in PARSED if name != "a.po"])
def test_a_translation_keeps_all_that_the_format_s_own_parser_finds(t5, saved, name):
    path = saved(name, SAMPLES[name].replace("§", "the"))
    done = scripted(t5, cipher).translate(path, "de", columns=COLUMNS.get(name))
    old, new = (READERS[path.suffix](content) for content in (path.read_bytes(), done.content))
    if name == "a.csv":
        assert [row[2] for row in csv.reader(io.StringIO(done.text))] == [
            "code",
            "see teh code",
            "teh",
        ]
    assert Counter(map(repr, new.rest)) == Counter(map(repr, old.rest))
    assert (done.skipped, " the " in done.text) == ([], False)


@pytest.mark.parametrize(
    ("name", "text", "sentence"),
    [
        ("a.rst", "We *saw\nthe* ``big`` dog.", "We saw the `big` dog."),
        (
            "a.rst",
            "=====  ===\nWe     x\n\n=====  ===\n\n+-----+---+\n| We  | 1 |\n| saw | 2 |\n"
            "+-----+---+\n",
            "We saw",
        ),
        ("a.tex", "We \\emph{saw % no\n the}\\index{a} caf\\'e.", "We saw the café."),
        ("a.tex", "We saw\\footnote{Twice.} the dog.", "We saw the dog."),
        ("a.html", "<p><b>W</b>e <a href='u'>saw\n the</a>&nbsp;dog.", "We saw the dog."),
        ("a.adoc", "We *saw\nthe* link:u[dog].", "We saw the dog."),
        ("a.mdx", "We <B a={1}>saw\nthe</B> dog.", "We saw the dog."),
        ("a.srt", SAMPLES["a.srt"].replace("§", "a"), "We saw a dog in a garden."),
        ("a.py", "# We saw\n# the dog.\n", "We saw the dog."),
        ("a.md", "We met Dr.\nLee, e.g.\nat home.", "We met Dr. Lee, e.g. at home."),
    ],
)
def test_a_sentence_is_whole_across_markup_and_lines(chat, saved, name, text, sentence):
    model = scripted(chat, str)
    model.edit(saved(name, text))
    assert sentence in model.asked


@pytest.mark.parametrize(
    ("name", "text", "answer", "expected"),
    [
        ("a.tex", "It is big.", "It is 5% & more #_.", None),
        ("a.tex", "It is big.", "It is big & 5% off.", r"It is big \& 5\% off."),
        ("a.html", "<p>It is big.", "It is big & né.", "<p>It is big &amp; n&#233;."),
        ("a.html", "<p>It is big.", "It is <script>.", None),
        ("a.html", '<img alt="It is big">', 'It is "big"', '<img alt="It is &quot;big&quot;">'),
        ("a.mdx", "It is big.", "It is { big.", None),
        ("a.rst", "It is big.", "- It is big.", None),
        ("a.rst", "It is big.", "It is big::", None),
        ("a.adoc", "It is big.", "It is:: big.", None),
        ("a.py", '"""It is big"""', 'It is "big"', None),
        ("a.c", "/* It is a * b. */ int a;", "It is a */ b.", None),
        (
            "a.vtt",
            "WEBVTT\n\n00:01.000 --> 00:02.000\nIt is big.",
            "It is big & red.",
            "WEBVTT\n\n00:01.000 --> 00:02.000\nIt is big &amp; red.",
        ),
        (
            "a.csv",
            "text,n\nIt is big.,1\n",
            'It is big, "red".',
            'text,n\n"It is big, ""red"".",1\n',
        ),
        ("a.csv", "text,n\nIt is big.,1\n", "=It is big.", "text,n\n'=It is big.,1\n"),
        (
            "a.po",
            'msgid "a"\nmsgstr "It is big."\n',
            'It is "big".',
            'msgid "a"\nmsgstr "It is \\"big\\"."\n',
        ),
    ],
)
def test_an_answer_stays_text_or_is_refused(chat, saved, name, text, answer, expected):
    kind = "comments" if name in ("a.py", "a.c") else None
    model = scripted(chat, lambda _: answer)
    done = model.edit(saved(name, text), "Translate the numbers.", columns=["text"], kind=kind)
    assert (done.text, bool(done.skipped)) == (expected or text, expected is None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tex", "\\begin{tabular}{>{$}l<{$}l}\nIn § cell\n\\end{tabular}\n\nSee § dog."),
        (
            "a.tex",
            "\\newcolumntype{C}{>{$}c<{$}}\n\\abstract{See § dog.}\\begin{document}See § cat.",
        ),
        ("a.tex", "Run \\mintinline{sh}{see teh $HOME} on § box.\n\nSee § dog."),
        ("a.tex", "\\lstMakeShortInline|\n\nRun |see teh $x| on § box, for $5.\n\nSee § {dog."),
        (
            "a.tex",
            "\\input teh\n\\vskip 2cm plus 1fil\nSee § dog, $a\\text{ if $b$}$$c$ and § cat.",
        ),
        (
            "a.tex",
            "\\def\\be{\\begin{equation}}\\def\\ee{\\end{equation}}\n"
            "See § sum \\be see teh x \\ee of § terms.",
        ),
        (
            "a.tex",
            "\\begin{IEEEeqnarray}{c}see teh x\\end{IEEEeqnarray}\\begin{pythoncode}"
            "see teh $\\end{pythoncode}On § way.",
        ),
        (
            "a.tex",
            "\\renewcommand{\\a}{b} See § dog."
            "\\begin{theorem}[Size of § whole sum]Of § terms.\\end{theorem}",
        ),
        ("a.py", "x = 1  # See teh remark  # type: ignore[teh]\n\n# See § dog.\n"),
        (
            "a.go",
            '// see teh preamble\nimport "C"\n\n// See § dog.\n// Output:\n// see teh output\n',
        ),
        ("a.js", "/* global teh, window */\n\n// See § dog.\n"),
        ("a.rst", ".. glossary::\n   :sorted:\n\n   on teh term\n      Of § term.\n\nSee § dog.\n"),
        ("a.adoc", '"Size" of § dog\n-----------------\n\nSee § dog.\n'),
        ("a.adoc", 'Title\n=====\n\nRun "`see teh code`" on § box.\n'),
        ("a.md", "Take § sum $$\nsee teh x\n$$\n\nSee § dog $$a\nb$$\n\nSee § cat.\n\n$$\nc\n$$\n"),
        ("a.mdx", ":::tip On § title\n\nSee § dog.\n\n:::\n"),
        (
            "a.html",
            '<input type=submit value="Send § form"><input type=submit name=a value="see teh">',
        ),
    ],
)
def test_less_usual_markup_hides_no_prose_and_shows_no_code(chat, saved, name, text):
    done = scripted(chat, mend).edit(saved(name, text.replace("§", "teh")))
    assert done.text == text.replace("§", "the")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("If f has a `name`, that is the name.", "IF F HAS A `name`, THAT IS THE NAME."),
        ("Take `x` such that `f (x)` holds.", "TAKE `x` SUCH THAT `f (x)` HOLDS."),
        ("Add 1%(name)s and %(time)sago.", "ADD 1%(name)s AND %(time)sago."),
        ("It is `git`'s own.", "IT IS `git`'S OWN."),
        ("See the plot<sup>2</sup> here.", "SEE THE PLOT<sup>2</sup> HERE."),
    ],
)
def test_code_is_not_taken_for_a_word_that_reads_alike(flan, text, expected):
    assert scripted(flan, str.upper).edit(text, "Convert to upper case.").text == expected


def test_many_harmful_answers_do_not_cost_the_others(chat, saved):
    code = "# It is big.\n" + "".join(f'def f{n}():\n    """It is name"""\n' for n in range(12))
    model = scripted(chat, replacing("name", '"name"', "big", "red"))
    done = model.edit(saved("a.py", code + "# It is big.\n"), "Translate it.", kind="comments")
    assert (done.text, len(done.skipped)) == (f"{code}# It is big.\n".replace("big", "red"), 12)


def test_one_harmful_answer_does_not_cost_the_others(chat):
    model = scripted(chat, replacing("One is", "- One is", "Two is", "Two was"))
    done = model.edit("One is big.\n\nTwo is big.\n", "Reword it.", kind="rst")
    assert done.text == "One is big.\n\nTwo was big.\n"
    assert [(one.line, one.reason) for one in done.skipped] == [
        (1, "The answer would change the markup.")
    ]


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("rst", "Big dog\n=======\n", "Big hound\n=========\n"),
        ("rst", "=======\nBig dog\n=======\n", "=========\nBig hound\n=========\n"),
        (
            "rst",
            "Big dog\n-------\n\n`big dog`_\n",
            ".. _`big dog`:\n\nBig hound\n---------\n\n`big dog`_\n",
        ),
        (
            "asciidoc",
            "<<Big dog>>\n\n== Big dog\n",
            "<<Big dog>>\n\n[[_big_dog,Big dog]]\n== Big hound\n",
        ),
        (
            "markdown",
            "[Up](#big-dog)\n# Big dog\n",
            '[Up](#big-dog)\n\n<a id="big-dog"></a>\n\n# Big hound\n',
        ),
        ("asciidoc", "Big dog\n-------\n", "Big hound\n---------\n"),
        (
            "rst",
            "+---------+---+\n| Big dog | 1 |\n+---------+---+\n| Both cells  |\n+-------------+\n",
            "+-----------+---+\n| Big hound | 1 |\n+-----------+---+\n| Both cells    |\n"
            "+---------------+\n",
        ),
        (
            "rst",
            "=======  ===\nBig dog  Cat\n=======  ===\n1        A dog\n=======  ===\n",
            "=========  ===\nBig hound  Cat\n=========  ===\n1          A hound\n=========  ===\n",
        ),
    ],
)
def test_underlines_anchors_and_tables_follow_their_text(chat, kind, text, expected):
    done = scripted(chat, replacing("dog", "hound")).edit(text, "Translate it.", kind=kind)
    assert done.text == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.ipynb", "{", "not JSON"),
        ("a.ipynb", '{"worksheets": []}', "version 4"),
        ("a.po", "She have a dog.", "Line 1 is neither"),
        ("a.srt", "She have a dog.", "no cue"),
        ("a.py", "def (", "not valid Python"),
        ("a.unknown", "She have a dog.", "not one that Headlong knows"),
        ("a.docx", "She have a dog.", "no office document"),
        ("a.csv", "id,body\n1,She have\n", "no column 'text'.* It has: id, body"),
        ("a.csv", "id,text\n1,She have, a\n", "Line 2: .* more cells"),
        ("a.tex", "\n" + "{" * 65, "Line 2 is nested more than 64"),
        ("a.rst", "- " * 2000 + "a", "nested too deep"),
        ("a.html", '<!DOCTYPE a [<!ENTITY b SYSTEM "other.txt">]><p>&b;', "outside entity"),
    ],
)
def test_a_file_that_is_not_of_its_format_is_refused(chat, saved, name, text, message):
    with pytest.raises(HeadlongError, match=f"{name}: .*{message}"):
        chat.edit(saved(name, text), columns=["text"])


def test_restructured_text_reads_no_other_file(chat, saved):
    other = saved("other.rst", "A secret.")
    model = scripted(chat, str)
    model.edit(
        saved(
            "a.rst", f"+{'-' * 300}+\n| {f'.. include:: {other}':299}|\n+{'-' * 300}+\n\nProse.\n"
        )
    )
    assert model.asked == ["Prose."]


@settings(max_examples=250)
@given(st.sampled_from(list(SAMPLES)), st.integers(0, 10**6))
def test_a_damaged_file_is_edited_or_refused(real, tmp_path_factory, name, seed):
    rng, text = random.Random(seed), SAMPLES[name].replace("§", "teh")
    for _ in range(rng.randrange(1, 6)):
        at, other = rng.randrange(len(text)), rng.randrange(len(text))
        text = text[:at] + text[other : other + rng.randrange(12)] + text[at + rng.randrange(6) :]
    (path := tmp_path_factory.getbasetemp() / name).write_bytes(text.encode())
    columns = COLUMNS.get(name)
    try:
        done = scripted(real(CHAT), mend).edit(path, columns=columns)
        scripted(real(T5), cipher).translate(path, "de", source_language="en", columns=columns)
    except HeadlongError:
        return
    assert done.text.replace("the", "teh") == text.replace("the", "teh")
