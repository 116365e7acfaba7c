"""A source file is edited as one piece, and keeps its layout."""

import pytest
from scripted import replacing, scripted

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
