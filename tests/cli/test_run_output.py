"""What `headlong run` writes, and how it goes on after it was stopped."""

import csv
import fcntl
import io
import json
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import gguf_files
import pytest
from drafters import invoke, sentences
from files.test_sources import CODECS

from headlong import HeadlongError, Result, Stats
from headlong.files import resuming
from headlong.files.formulas import guard_answer, guard_cell
from headlong.files.records import Record
from headlong.files.results import ResultLayout

ROWS = 40
FORMULAS = ["=1+1", " \t@SUM(A1)", "\r=1", "\uff1d1", "-LOG10 (5)", "+1+T.DIST.2T(1,1)"]
FORMULAS += ["-2+3+cmd|' /C calc'!A0", "\uff0bSUM\uff08A1\uff09", "+'file:///a.ods'#$b.A1"]
FORMULAS += ["+Sheet2!A1", "-1+\nGRÖSSE(A1)"]
SIGNED = ["+49 30 1234", "+1 (555) 123-4567", "-", "- Great!", "@ann", "-5 °C", "-2+3"]


@pytest.fixture
def command(checkpoint, tmp_path):
    rows = [json.dumps({"n": n, "input": text}) for n, text in enumerate(sentences(ROWS))]
    (source := tmp_path / "in.jsonl").write_text("\n".join([rows[0], "{", *rows[1:]]))

    def make(name, *flags):
        given = [checkpoint(), source, "-o", tmp_path / name, "--max-new-tokens", 6, *flags]
        return ["run", *map(str, given)]

    return make


@pytest.fixture
def stopped(command, monkeypatch):
    def run(name, rows, *flags):
        write = resuming.ResumableOutput.write

        def interrupted(output, *given):
            if output.tally.rows == rows:
                raise KeyboardInterrupt
            write(output, *given)

        with monkeypatch.context() as patch:
            patch.setattr(resuming.ResumableOutput, "write", interrupted)
            assert invoke(*command(name, *flags)).exit_code == 130

    return run


@pytest.fixture
def meanwhile(command, monkeypatch):
    def run(name, action, rows=10):
        write = resuming.ResumableOutput.write

        def disturbed(output, *given):
            write(output, *given)
            if output.tally.rows == rows:
                action()

        with monkeypatch.context() as patch:
            patch.setattr(resuming.ResumableOutput, "write", disturbed)
            return invoke(*command(name))

    return run


@pytest.fixture
def whole(command, tmp_path):
    assert invoke(*command("whole.csv")).exit_code == 1
    return (tmp_path / "whole.csv").read_bytes()


@pytest.mark.parametrize("rows", [0, 1, 7])
def test_an_interrupted_run_resumes(command, stopped, whole, tmp_path, rows):
    stopped("out.csv", rows, "--overwrite")
    if rows:
        with (tmp_path / "out.csv").open("ab") as file:
            file.write(b'"half a\nrow')
    outcome = invoke(*command("out.csv", "--overwrite", "--draft", "none", "--batch-size", 3))
    assert (f"Resuming after {rows} rows" in outcome.output) == bool(rows)
    # The bad row counts, whichever try met it.
    assert outcome.exit_code == 1
    assert (tmp_path / "out.csv").read_bytes() == whole
    assert not (tmp_path / "out.csv.resume").exists()


def test_a_run_resumes_only_with_the_same_gguf_weights(command, tmp_path):
    def run():
        return invoke("run", str(path), *command("out.csv")[2:])

    path = gguf_files.stored("qwen2", tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resuming.ResumableOutput, "write", Mock(side_effect=KeyboardInterrupt))
        assert run().exit_code == 130
    gguf_files.stored("qwen3", tmp_path, path.name)
    with pytest.raises(HeadlongError, match="differs in: weights"):
        run()
    gguf_files.stored("qwen2", tmp_path)
    assert f"{ROWS} of {ROWS + 1} rows" in run().output


def test_a_run_resumes_after_a_full_disk(command, whole, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))

    full = [sys.executable, "-B", "-m", "headlong", *command("out.csv")]
    done = subprocess.run(full, preexec_fn=limit, capture_output=True, text=True, check=False)
    assert "repeat the command to resume" in done.stderr
    assert "Resuming after" in invoke(*command("out.csv")).output
    assert (tmp_path / "out.csv").read_bytes() == whole


def test_a_killed_run_resumes(command, tmp_path):
    flags, out = ("--max-new-tokens", 200, "--min-new-tokens", 200), tmp_path / "out.jsonl"
    slow = [sys.executable, "-m", "headlong", *command(out.name, *flags, "--batch-size", 1)]
    with subprocess.Popen(slow, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.002)
        process.kill()
    invoke(*command(out.name, *flags, "--overwrite"))
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert [row["line"] for row in rows] == list(range(1, ROWS + 2))


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.csv.gz"])
def test_a_run_that_version_1_left_resumes(checkpoint, tmp_path, monkeypatch, name):
    shutil.copytree(Path(__file__).parents[1] / "stored/run-1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "model").symlink_to(checkpoint())
    monkeypatch.chdir(tmp_path)
    before, flags = Path(name).read_bytes(), ["--max-new-tokens", "2", "--min-new-tokens", "2"]
    said = invoke("run", "model", "in.csv", "-o", name, *flags).output
    assert "Resuming after 2 rows, of which 1 failed" in said
    assert "3 of the answers were cut off" in said
    assert Path(name).read_bytes().startswith(before)
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file) if name == "out.csv" else map(json.loads, file))
    assert [int(row["line"]) for row in rows] == [2, 4, 5, 6]
    assert (rows[2]["phone"], rows[2]["input"]) == ("+49 30 3", " one two")


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_the_count_of_cut_off_answers_covers_every_try(command, stopped, name):
    stopped(name, 30, "--min-new-tokens", 6)
    said = invoke(*command(name, "--min-new-tokens", 6)).output
    assert f"{ROWS} of {ROWS + 1} rows" in said
    assert f"{ROWS} of the answers were cut off" in said


@pytest.mark.parametrize("suffix", CODECS)
def test_a_compressed_output_resumes(command, stopped, whole, tmp_path, suffix):
    out = tmp_path / f"out.csv{suffix}"
    stopped(out.name, 7)
    with out.open("ab") as file:
        file.write(out.read_bytes()[:20])
    assert "Resuming after" in invoke(*command(out.name)).output
    assert CODECS[suffix].decompress(out.read_bytes()) == whole


@pytest.mark.parametrize("content", ["", '{"input": "more"}\n' * 99])
def test_an_input_that_changes_changes_no_row(meanwhile, whole, tmp_path, content):
    outcome = meanwhile("out.csv", lambda: (tmp_path / "in.jsonl").write_text(content), rows=1)
    assert (tmp_path / "out.csv").read_bytes() == whole
    assert "in.jsonl has changed" in outcome.output


def test_standard_output_may_not_be_the_input(tmp_path):
    (source := tmp_path / "in.txt").write_text("the door\n")
    with source.open("a") as appended:
        command = [sys.executable, "-m", "headlong", "run", "./model", source]
        done = subprocess.run(command, stdout=appended, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, source.read_text()) == (2, "the door\n")
    assert b"Standard output goes to the input" in done.stderr


SAVES = {
    "as it is": lambda content: content,
    "from an older state": lambda content: b"".join(content.splitlines(keepends=True)[:4]),
    "with an edit": lambda content: content.replace(b'"0",', b'"mine",', 1),
    "with an edit of the same length": lambda content: content.replace(b'"0",', b'"x",', 1),
    "without its last line end": lambda content: content.rstrip(),
    "empty": lambda content: b"",
}


@pytest.mark.parametrize(
    ("save", "in_place", "rows"),
    [
        *((save, False, 10) for save in SAVES),
        *((save, True, 10) for save in list(SAVES)[1:]),
        ("as it is", False, ROWS + 1),
    ],
)
def test_a_run_goes_on_from_what_an_editor_saved(
    command, meanwhile, whole, tmp_path, save, in_place, rows
):
    def cells(content):
        return list(csv.reader(io.StringIO(content.decode(), newline="")))

    def press_save():
        new = out if in_place else tmp_path / "new"
        new.write_bytes(SAVES[save](out.read_bytes()))
        new.replace(out)

    out = tmp_path / "out.csv"
    with pytest.raises(HeadlongError, match="Another program changed"):
        meanwhile(out.name, press_save, rows)
    invoke(*command(out.name))
    assert cells(out.read_bytes()) == cells(SAVES[save](whole) if "edit" in save else whole)
    assert list(tmp_path.glob("out.csv?*")) == []


@pytest.mark.parametrize("other", [None, b"Mine.", b"\xff\xfe"])
def test_no_row_is_lost_with_the_output(command, meanwhile, whole, tmp_path, other):
    def remove():
        out.unlink()
        if other:
            out.write_bytes(other)

    out = tmp_path / "out.csv"
    with pytest.raises(HeadlongError, match="Another program changed"):
        meanwhile(out.name, remove)
    if other:
        with pytest.raises(HeadlongError, match="Move it away to resume"):
            invoke(*command(out.name))
        assert out.rename(tmp_path / "mine").read_bytes() == other
    assert "Resuming after 10 rows" in invoke(*command(out.name)).output
    assert out.read_bytes() == whole


def test_results_are_never_mixed(command, stopped, tmp_path):
    stopped("out.csv", 5)
    out, bookmark = tmp_path / "out.csv", tmp_path / "out.csv.resume"
    before = out.read_bytes()
    for flags, name in [(["--seed", 1], "seed"), (["--template", "a {input}"], "template")]:
        with pytest.raises(HeadlongError, match=f"differs in: {name}"):
            invoke(*command(out.name, *flags))
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(HeadlongError, match="Another run"):
            invoke(*command(out.name, "--overwrite", "--seed", 1))
    assert out.read_bytes() == before
    bookmark.write_text(bookmark.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(HeadlongError, match="later release"):
        invoke(*command(out.name))
    stopped("out.csv", 5, "--overwrite")
    with (tmp_path / "in.jsonl").open("a") as source:
        source.write('\n{"input": "more"}')
    with pytest.raises(HeadlongError, match="differs in: input"):
        invoke(*command(out.name))


@pytest.mark.parametrize("rows", [0, 5])
def test_an_unrelated_file_is_left_alone(command, stopped, tmp_path, rows):
    stopped("out.csv", rows)
    (tmp_path / "out.csv").write_text("Mine.")
    with pytest.raises(HeadlongError, match="has changed since"):
        invoke(*command("out.csv"))
    (tmp_path / "other.csv.resume").write_text("Mine.")
    with pytest.raises(HeadlongError, match="Name another output"):
        invoke(*command("other.csv", "--overwrite"))
    assert {(tmp_path / name).read_text() for name in ("out.csv", "other.csv.resume")} == {"Mine."}


@pytest.mark.parametrize(
    ("text", "guarded"),
    [
        *((text, ["cell", "answer"]) for text in FORMULAS),
        *((text, ["answer"]) for text in SIGNED),
        *((text, []) for text in ("-7.45", "a;=1", 'x",=1', "two\r\nlines", "'=1", "")),
    ],
)
def test_no_cell_becomes_a_formula(tmp_path, text, guarded):
    result = Result(text=text, token_ids=[], finish_reason="stop", logprobs=None, stats=Stats())
    layout = ResultLayout.of(tmp_path / "out.csv", ["=name", "text", "absent"])
    written = layout.row(Record(4, {"text": text, "=name": [1]}), result, True).decode()
    cell, answer = "'" * ("cell" in guarded) + text, "'" * ("answer" in guarded) + text
    assert list(csv.reader(io.StringIO(written.removeprefix("\ufeff"), newline=""))) == [
        [
            "'=name",
            "input_text",
            "absent",
            "text",
            "finish_reason",
            "error",
            "line",
            "format_version",
        ],
        ["[1]", cell, "", answer, "stop", "", "4", "2"],
    ]


@pytest.mark.parametrize("guard", [guard_cell, guard_answer])
@pytest.mark.parametrize(
    "written",
    [
        *("a;'=SUM(1)", "a;'+SUM(1);'@SUM(2);b", "a;'\"=SUM(1)", "a;'-2+cmd|x!A0"),
        *("a\n'=SUM(1)\nb", "a\r\n'= SUM (1)"),
        *("a;=1;f(x)", "Fine;-) (really)", "a; -f(x)", "a;+1 (555) 123", "a\n=> b (c)"),
        *("Steps:\n- call f(x)\n+ g(x)", "Title\n=====\nf(x)", "a\n@cache()"),
    ],
)
def test_no_call_starts_a_cell_where_semicolons_are_expected(guard, written):
    assert guard(written.replace("'", "")) == written


def test_a_row_with_only_empty_cells_for_the_template_gets_no_answer(checkpoint, tmp_path):
    (source := tmp_path / "in.csv").write_text("id,a,b\n1,,dog\n2,, \n")
    outcome = invoke("run", str(checkpoint()), str(source), "--template", "the {a} {b}")
    errors = [json.loads(line).get("error") for line in outcome.stdout.splitlines()]
    assert (outcome.exit_code, errors) == (1, [None, "The row has no text for the template."])
