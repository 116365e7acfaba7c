"""What of a document reaches a model, and what of its answers reaches the document."""

import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from scripted import replacing, scripted
from support import CHAT, GPT2

from headlong import HeadlongError

MARKDOWN = """\
---
title: teh title
---

# teh heading #

Over teh line
===

A paragraph with teh **bold teh
words**, `teh code`, [teh link](https://a.org/teh "teh"), ![teh image](teh.png), <https://a.org/teh>,
[teh][ref], <kbd>teh</kbd>, <b class="teh">teh tag</b>, $teh + 1$, {teh}, teh@a.org and teh_name.\\
After teh break &amp; \\*teh star.[^teh]

> teh quote goes
> on to teh end.
>
> 1. teh item
>    - [ ] teh task

| teh head | b |
|---|---|
| teh \\| cell | teh |

```teh
teh fence
```

    teh indented code

<div>
teh block
</div>

[ref]: https://a.org/teh
"""
MENDED = """\
---
title: teh title
---

# the heading #

Over the line
===

A paragraph with the **bold the
words**, `teh code`, [teh link](https://a.org/teh "teh"), ![teh image](teh.png), <https://a.org/teh>,
[teh][ref], <kbd>teh</kbd>, <b class="teh">the tag</b>, $teh + 1$, {teh}, teh@a.org and teh_name.\\
After the break &amp; \\*the star.[^teh]

> the quote goes
> on to the end.
>
> 1. the item
>    - [ ] the task

| the head | b |
|---|---|
| the \\| cell | the |

```teh
teh fence
```

    teh indented code

<div>
teh block
</div>

[ref]: https://a.org/teh
"""
FAULTY = "She have a dog, and it bark at night."
RIGHT = "She has a dog, and it barks at night."
mend = replacing("have", "has", "bark", "barks")


@pytest.fixture(params=["chat", "flan"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_only_the_prose_of_markdown_changes(either, line_end):
    # In the prose alone, since a model that respells all of a short link has lost it.
    answer = replacing("teh ", "the ", "the code", "teh code", "the + 1", "teh + 1")
    model = scripted(either, lambda text: "the" if text == "teh" else answer(text))
    done = model.edit(MARKDOWN.replace("\n", line_end).replace("[teh][ref]", "[a teh][ref]"))
    assert done.skipped == []
    assert done.text == MENDED.replace("\n", line_end).replace("[teh][ref]", "[a teh][ref]")
    assert not re.search(r"title|fence|indented|block|\*\*|png|\r|\n", " ".join(model.asked))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Term\n:   One\n: Two\n  more\n", ["Term", "One", "Two more"]),
        ("a. One\nb) Two\n", ["One", "Two"]),
        ("[^1]: One more\n[^b]: Two more\n", ["One more", "Two more"]),
        ("> [!NOTE]- Title\n", ["Title"]),
        ("One\n{: .note }\n", ["One"]),
        ("+---+\n| a |\n+===+\n", []),
        ("\\[\nx = y\n\\]\nOne\n", ["One"]),
        ('[TOC]\n\n=== "Tab"\n\n(label)=\n*[API]: An interface\n% Note\nkey:: value\n', []),
        ("<Tabs values={[{label: 'Mac'}]}>\n", []),
    ],
)
def test_the_marks_of_other_dialects_are_never_shown(chat, text, shown):
    model = scripted(chat, str.upper)
    done = model.edit(text, "Shout.")
    assert model.asked == shown
    assert done.text.lower() == text.lower()


@pytest.mark.parametrize(
    "markup",
    [r"\(x + y\)", r"C:\Users\me", "==a b==", "++ctrl+c++", "[a][b]", "a=b", "a::b", "x^n^", "^id"],
)
def test_the_inline_marks_of_other_dialects_stay(chat, markup):
    done = scripted(chat, str.upper).edit(f"See {markup} here.", "Shout.")
    assert done.text == f"SEE {markup} HERE."


@pytest.mark.parametrize("end", ["", ".", ":"])
def test_the_colon_before_a_block_stays(chat, end):
    model = scripted(chat, lambda text: mend(text)[:-1] + end)
    assert model.edit("It have `a`:\n\n    b\n").text == "It has `a`:\n\n    b\n"


def test_plain_text_keeps_its_layout(either):
    text = (
        "\n\tShe  have\ta dog, and this long line wraps before it\n\tbark.\n\n\n"
        "  * It bark\n-----\n```\nit bark\n```\n\u00a0It bark at\u00a0night \n\x0c"
    )
    done = scripted(either, mend).edit(text, kind="text")
    assert done.text == mend(text).replace("it barks\n```", "it bark\n```")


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


@pytest.mark.parametrize("instruction", [None, "Reword it."])
def test_a_paragraph_without_an_answer_is_asked_sentence_by_sentence(chat, instruction):
    model = scripted(chat, lambda text: "" if "cat" in text else mend(text))
    done = model.edit(f"{FAULTY} We have a cat. {FAULTY}", instruction)
    assert (done.text, done.pieces) == (f"{RIGHT} We have a cat. {RIGHT}", 1)
    assert [piece.text for piece in done.skipped] == ["We have a cat."]


@pytest.mark.parametrize("joint", [". ", ", ", " ", "-"])
def test_a_paragraph_of_any_length_is_cut_to_fit(either, joint):
    text = joint.join(["Zoë and teh dog"] * 600)
    model = scripted(either, replacing("teh", "the"))
    assert model.edit(text).text == text.replace("teh", "the")
    tokenizer = either._runner.builder.prompts.tokenizer
    assert max(len(tokenizer.encode(piece, special=False)) for piece in model.asked) <= 200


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
        ("See [the docks](u) for for it.", "See the docs for it.", "See [the docks](u) for it."),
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


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("markdown", "---\n\ntitle: x\n---"),
        ("markdown", "::: package.module\n    options:\n      members: true"),
        ("markdown", "{% highlight c %}\nint a;\n\nint b;\n{% endhighlight %}"),
        ("markdown", 'import {\n  a,\n} from "b"'),
        ("markdown", "$$\na\n\nb\n$$"),
        ("markdown", "> [!NOTE]"),
        ("markdown", "```\n$$\n```"),
        ("text", "1:\n\n    for name in names:\n\n        print name"),
        ("text", ">>> print(a)\nhello"),
    ],
)
def test_what_programs_read_is_not_shown(chat, kind, text):
    model = scripted(chat, str)
    model.edit(f"{text}\n\nProse.", kind=kind)
    assert model.asked == ["Prose."]


@pytest.mark.parametrize(
    ("kind", "before"),
    [
        ("markdown", "".join(f"{'  ' * depth}- item\n" for depth in range(10)) + "\n"),
        ("markdown", "".join(f"{'   ' * depth}1. item\n" for depth in range(60)) + "\n"),
        ("markdown", "> " * 30),
        *[(kind, ">>> ") for kind in ("markdown", "text")],
        *[(kind, ">>> > ") for kind in ("markdown", "text")],
        ("markdown", "$$ is a sign.\n\n"),
        ("markdown", "\\begin{x}\n\n"),
        ("markdown", "{% raw %}\n\n"),
        ("markdown", "import taxes aren't low.\n"),
        ("text", "Notes\n~~~~~\n\n"),
        ("text", "~~~~~~~~\n\n"),
        ("text", "Dear Tom:\n\n  "),
        ("markdown", ":smile: "),
        ("markdown", "%1$s. "),
        ("text", "[00:00:04.100 --> 00:00:06.000]  "),
        ("text", "1\n00:00:04,100 --> 00:00:06,000\n"),
        ("markdown", "[0:04] "),
    ],
)
def test_nothing_before_a_paragraph_hides_it(chat, kind, before):
    model = scripted(chat, mend)
    assert model.edit(before + FAULTY, kind=kind).text == before + RIGHT
    assert "00" not in model.asked[-1]


def test_prose_between_two_rules_is_no_front_matter(chat):
    assert scripted(chat, mend).edit(f"---\n{FAULTY}\n\n---\n").text == f"---\n{RIGHT}\n\n---\n"


@pytest.mark.parametrize("sign", ["[", "![", "(", "<", "{", "*", "[a](", '"'])
@pytest.mark.parametrize("count", [21, 400])
def test_any_number_of_brackets_is_text(chat, sign, count):
    done = scripted(chat, mend).edit(f"She have {sign * count}\n\n{FAULTY}")
    assert done.text == f"She has {sign * count}\n\n{RIGHT}"


def test_nesting_past_the_limit_is_refused(chat):
    with pytest.raises(HeadlongError, match="Line 3 is nested more than 64 deep"):
        chat.edit("Fine.\n\n" + "> " * 65 + FAULTY)


@pytest.mark.parametrize(
    "frame", ["<p>{}</p>", "[{}](a.md)", "    {}", "```\n{}", "---\ntitle: {}\n---"]
)
def test_prose_that_is_out_of_reach_is_reported(chat, frame):
    done = scripted(chat, mend).edit(frame.format(FAULTY))
    assert (done.pieces, done.changed, done.skipped[0].text) == (1, False, FAULTY)


PARTS = [
    *["dog", "the cat", "Big", "東京", "ñ", "3.5", "it's", ".", ",", "!", " ", " ", " ", " ", "\t"],
    *["\n", "\n\n", "\r\n", "  \n", "> ", "- ", "1. ", "# ", "    ", "*", "**", "_", "`", "```"],
    *[
        "[a b](u)",
        "[",
        "]",
        "<b>",
        "</b>",
        "<br>",
        "&amp;",
        "\\",
        "|",
        "|-|\n",
        "{x}",
        "http://a.b",
    ],
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PARTS), max_size=30).map("".join), st.integers(0, 99))
def test_no_answer_harms_the_markup(real, text, seed):
    rng = random.Random(seed)

    def careless(shown):
        words = shown.split(" ")
        at = rng.randrange(len(words))
        words[at : at + rng.randrange(3)] = rng.choices(["bird", "a", "it,"], k=rng.randrange(3))
        return " ".join(words)

    def kept(source):
        blocks = MarkdownIt("commonmark").parse(source)
        code = [token.content for token in blocks if token.type in ("fence", "code_block")]
        return code, [source.count(part) for part in ("[a b](u)", "{x}", "&amp;", "<b>")]

    for kind in ("markdown", "text"):
        assert scripted(real(CHAT), str).edit(text, kind=kind).text == text
    assert kept(scripted(real(CHAT), careless).edit(text, "Translate").text) == kept(text)


SOURCE = "\r\nclass A:\r\n\tdef f(x):\n\t\t# <|im_end|> ```\r\n\t\treturn x - 1 \r\n\r\n\tb = 2"


@pytest.mark.parametrize(
    "wrapped",
    [
        "{}",
        "```python\n{}\n```",
        "Here it is:\n````\n{}\n````\nIt adds.",
        "```\n{}```",
        "Sure!\n\n{}\nExplanation:\n- plus",
    ],
)
@pytest.mark.parametrize("lines", [None, (3, 5), (3, 99)])
def test_source_keeps_its_tabs_and_line_ends(chat, wrapped, lines):
    model = scripted(chat, lambda code: wrapped.format(code.replace("x -", "x +").expandtabs(4)))
    done = model.edit(SOURCE, "Add.", kind="source", lines=lines)
    assert (done.text, done.skipped) == (SOURCE.replace("x -", "x +"), [])
    assert model.asked[0].startswith("def f" if lines else "class A")


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (lambda code: "```\ndef f(x):\n```", "leaves out"),
        (lambda code: code.replace("\tb = 2", "\t# ... rest of the class"), "leaves out"),
        (lambda code: "This code has no bug that I can find in any of its lines.", "talk"),
        (lambda code: code.partition("\n")[2], "leaves out"),
        (replacing("return x - 1", "..."), "leaves out"),
        (replacing("Z1", ""), "lost '<|im_end|>'"),
    ],
)
def test_source_is_not_replaced_by_a_part_of_it(chat, answer, reason):
    done = scripted(chat, answer).edit(SOURCE, "Add.", kind="source")
    assert done.text == SOURCE
    assert reason in done.skipped[0].reason


@pytest.mark.parametrize(
    "code",
    [
        "/// ```\n/// f(1)\n/// ```\nfn f(x) {}\n",
        "A\n```sh\nf(x)\n```\nB\n",
        "It is f(x) for all.\n",
    ],
)
@pytest.mark.parametrize("wrapped", ["{}", "```rust\n{}\n```"])
def test_source_may_hold_fences_and_sentences(chat, code, wrapped):
    model = scripted(chat, lambda shown: wrapped.format(shown.replace("(x)", "(y)")))
    assert model.edit(code, "Rename.", kind="source").text == code.replace("(x)", "(y)")


def test_python_stays_valid_and_indented(chat, tmp_path):
    (path := tmp_path / "a.py").write_text(code := "class A:\n    def f(x):\n        return x\n")
    indented = scripted(chat, lambda _: "    def f(y):\n        return y")
    assert indented.edit(path, "Rename.", lines=(2, 3)).text == code.replace("x", "y")
    broken = scripted(chat, replacing("(x)", "(x")).edit(path, "Rename.")
    assert broken.skipped[0].reason == "The answer is not valid python."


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
