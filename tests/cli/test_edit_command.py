"""`headlong edit` on files as people save them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from drafters import invoke
from scripted import replacing, scripted
from support import CHAT
from typer.testing import CliRunner

import headlong
from headlong import HeadlongError
from headlong.cli import app
from headlong.cli.word_diff import word_diff
from headlong.editing.formats.kinds import kind_of

TEXT = "# Café\n\nShe have a dog.\n\nIt is big.\n\nWe saw it.\n\nHe have a cat."
mend = replacing("have", "has")


@pytest.fixture
def edit(chat, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, answer=mend):
        monkeypatch.setattr(headlong, "load", lambda name: scripted(chat, answer))
        return invoke("edit", "model", *arguments)

    return run


def saved(name="a.md", content=None):
    Path(name).write_bytes(content or TEXT.encode())
    return Path(name)


def test_by_default_it_only_shows_the_words_that_change(edit):
    path = saved()
    outcome = edit("a.md")
    assert outcome.stdout.splitlines() == [
        "a.md:3",
        "She [-have-]{+has+} a dog.",
        "a.md:9",
        "He [-have-]{+has+} a cat.",
    ]
    assert (outcome.exit_code, path.read_text()) == (0, TEXT)
    coloured = "".join(word_diff("a", "x have", "x has", sys.stdout, coloured=True))
    assert "\x1b[31m\x1b[9mhave\x1b[0m\x1b[32m\x1b[4mhas" in coloured


def test_the_exit_status(edit):
    saved()
    assert edit("a.md", "--check").exit_code == 1
    assert edit("a.md", "--check", answer=str).exit_code == 0
    outcome = edit("a.md", answer=lambda _: "")
    assert outcome.exit_code == 1
    assert "a.md:3: Left as it was. The answer is empty." in outcome.stderr


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (TEXT, lambda text: "" if "dog" in text else text),
        (TEXT, lambda text: None if "dog" in text else text),
        ("We saw it there. She have a dog. It is big.", replacing("She have a dog.", "")),
        ("```\nx = 1\n```\n", str),
        ("<pre>She have a dog.</pre>", str),
    ],
)
def test_a_check_fails_if_anything_was_not_examined(edit, text, answer):
    saved(content=text.encode())
    assert edit("a.md", "--check", answer=answer).exit_code == 1


def test_a_dropped_change_is_shown_and_fails_no_check(edit):
    saved(content=b"Fine.\n\nIt opens at 40 mbar.")
    outcome = edit("a.md", "--check", answer=replacing("mbar", "bar"))
    assert outcome.exit_code == 0
    assert "a.md:3: Did not change 'mbar' to 'bar'." in outcome.stderr


@pytest.mark.filterwarnings("ignore:.*is not Unicode")
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        ("", "utf-8"),
        ("\ufeff", "utf-8"),
        ("", "cp1252"),
        ("\ufeff", "utf-16-le"),
        ("\ufeff", "utf-16-be"),
        ("", "utf-16-le"),
        ("\ufeff", "utf-32-be"),
    ],
)
def test_writing_and_patching_keep_how_a_file_was_saved(edit, mark, encoding, line_end):
    old, new = (
        (mark + text).replace("\n", line_end).encode(encoding) for text in (TEXT, mend(TEXT))
    )
    paths = [saved(name, old) for name in ("a b.md", 'é"\t.md', "c.md")]
    patch = edit("--diff", "a b.md", str(paths[1].absolute()), "./a b.md").stdout_bytes
    subprocess.run(["git", "apply"], input=patch, check=True, capture_output=True)
    edit("--write", "c.md")
    assert [path.read_bytes() for path in paths] == [new] * 3


@pytest.mark.filterwarnings("ignore:.*is not Unicode")
def test_an_answer_must_fit_the_encoding(edit):
    path = saved(content=TEXT.encode("cp1252"))
    answer = replacing("dog", "d犬g", "He have", "He has")
    outcome = edit("a.md", "--write", "-i", "Reword it.", "--encoding", "cp1252", answer=answer)
    assert path.read_text("cp1252") == TEXT.replace("He have", "He has")
    assert "'犬', which cp1252 lacks" in outcome.stderr


def test_writing_keeps_links_and_permissions(edit):
    path, link, neighbour = saved(), Path("link.md"), saved("a.md.part")
    path.chmod(0o640)
    os.utime(path, (0, 0))
    link.symlink_to(path)
    edit("link.md", "--write")
    assert (link.is_symlink(), path.read_text()) == (True, mend(TEXT))
    assert (path.stat().st_mode & 0o777, path.stat().st_mtime > 0) == (0o640, True)
    assert (neighbour.read_text(), len(list(Path().iterdir()))) == (TEXT, 3)


def test_a_failed_write_loses_nothing(edit, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = saved()
    monkeypatch.setattr(os, "fsync", full)
    outcome = edit("a.md", "--write")
    assert (outcome.exit_code, path.read_text(), list(Path().iterdir())) == (2, TEXT, [path])
    assert "No space left" in outcome.stderr


def test_a_file_that_changed_meanwhile_is_left_alone(edit):
    path, other = saved(), saved("b.md")
    outcome = edit("a.md", "b.md", "-w", answer=lambda text: path.write_text("New") and mend(text))
    assert (outcome.exit_code, path.read_text(), other.read_text()) == (2, "New", mend(TEXT))


def test_standard_input_is_filtered(edit):
    edit(str(saved()))
    outcome = CliRunner().invoke(app, ["edit", "model", "-", "--write"], input=TEXT)
    assert outcome.stdout == mend(TEXT)


@pytest.mark.parametrize(
    "name", ["none.md", "b.py", "b.pdf", "b.docx", "b.srt", "b.png", "deep.md"]
)
def test_one_unfit_file_does_not_stop_the_others(edit, name):
    contents = {"b.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "deep.md": b"> " * 99 + b"It have."}
    if name != "none.md":
        saved(name, contents.get(name))
    path = saved()
    outcome = edit(name, "a.md", "--write")
    assert (outcome.exit_code, path.read_text()) == (2, mend(TEXT))
    assert re.search(f"Error: .*{name}", outcome.stderr)
    assert not re.search("kind|instruction", outcome.stderr)


def test_a_range_of_lines(edit):
    path = saved()
    with pytest.raises(HeadlongError, match="like 10-40"):
        edit("a.md", "--lines", "x")
    edit("a.md", "--lines", "4-", "--write")
    assert path.read_text() == TEXT.replace("He have", "He has")


def test_kinds_of_files():
    names = ["a.MD", "a.txt", "README", "Makefile", "requirements.txt", ".env", "a.py", "a.unknown"]
    assert [kind_of(name, "") for name in names] == ["markdown", "text", "text", *["source"] * 5]
    assert kind_of("run", "#!/bin/sh") == "source"


def test_a_real_model_edits_files(chat, tmp_path):
    (prose := tmp_path / "a.txt").write_text("She have a dog.\n")
    assert invoke("edit", CHAT, str(prose), "--write").exit_code == 0
    assert prose.read_text() == "She has a dog.\n"
    (code := tmp_path / "a.py").write_text("def add(a, b):\n    return a - b\n")
    done = chat.edit(code, "Fix the bug in this function.", write=True)
    assert code.read_text() == done.text
    assert done.text.startswith("def add(a, b):\n")
