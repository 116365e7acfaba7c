"""What `headlong run` writes, and how it goes on after it was stopped."""

import csv
import fcntl
import io
import json
import resource
import subprocess
import sys
import time

import pytest
from drafters import invoke, sentences

from headlong import HeadlongError, Result, Stats
from headlong.files import resuming
from headlong.files.records import Record
from headlong.files.results import writer_for

ROWS = 40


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
        write = resuming.Output.write

        def interrupted(output, *given):
            if output.tally.rows == rows:
                raise KeyboardInterrupt
            write(output, *given)

        with monkeypatch.context() as patch:
            patch.setattr(resuming.Output, "write", interrupted)
            assert invoke(*command(name, *flags)).exit_code == 130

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
    bookmark.write_text(bookmark.read_text().replace('"format_version": 1', '"format_version": 2'))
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
        *((text, True) for text in ("=1+1", " \t@SUM(A1)", "+A1", "-2+3", "\r=1", "\uff1d1")),
        *((text, False) for text in ("-7.45", "a;=1", 'x",=1', "two\nlines", "")),
    ],
)
def test_no_cell_becomes_a_formula(tmp_path, text, guarded):
    result = Result(text=text, token_ids=[], finish_reason="stop", logprobs=None, stats=Stats())
    write = writer_for(tmp_path / "out.csv", ["=name", "text", "absent"])
    written = write(Record(4, {"text": text, "=name": [1]}), result, True)
    cell = "'" * guarded + text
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
        ["[1]", cell, "", cell, "stop", "", "4", "1"],
    ]


def test_a_row_with_only_empty_cells_for_the_template_gets_no_answer(checkpoint, tmp_path):
    (source := tmp_path / "in.csv").write_text("id,a,b\n1,,dog\n2,, \n")
    outcome = invoke("run", str(checkpoint()), str(source), "--template", "the {a} {b}")
    errors = [json.loads(line).get("error") for line in outcome.stdout.splitlines()]
    assert (outcome.exit_code, errors) == (1, [None, "The row has no text for the template."])
