"""Only a document's prose reaches a model, and no answer harms its markup."""

import random
import re

import pytest
from editing.sentences import FAULTY, RIGHT, mend
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from scripted import replacing, scripted
from support import CHAT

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
words**, `teh code`, [the link](https://a.org/teh "teh"), ![the image](teh.png), <https://a.org/teh>,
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
the block
</div>

[ref]: https://a.org/teh
"""


@pytest.fixture(params=["chat", "flan"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_only_the_prose_of_markdown_changes(either, line_end):
    # In the prose alone, since a model that respells all of a short link has lost it.
    answer = replacing(
        "teh ", "the ", "a teh,", "a the,", "the code", "teh code", "the + 1", "teh + 1"
    )
    model = scripted(either, lambda text: "the" if text == "teh" else answer(text))
    done = model.edit(MARKDOWN.replace("\n", line_end).replace("[teh][ref]", "[a teh][ref]"))
    assert done.skipped == []
    assert done.text == MENDED.replace("\n", line_end).replace("[teh][ref]", "[a the][ref]")
    assert not re.search(r"title|fence|indented|\*\*|png|\r|\n", " ".join(model.asked))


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


@pytest.mark.parametrize("frame", ["<pre>{}</pre>", "    {}", "```\n{}", "---\ntitle: {}\n---"])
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
        return code, [source.count(part) for part in ("](u)", "{x}", "<b>")]

    for kind in ("markdown", "text"):
        assert scripted(real(CHAT), str).edit(text, kind=kind).text == text
    assert kept(scripted(real(CHAT), careless).edit(text, "Translate").text) == kept(text)
