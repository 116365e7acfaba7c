import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import headlong
from benchmarks import compare
from benchmarks.contenders import Output, ours
from benchmarks.process import ours_in
from benchmarks.race import Lap
from benchmarks.workloads import WORKLOADS


def test_a_process_answers_as_the_library_does(checkpoint):
    settings = str(checkpoint()), 1, {"draft": "none", "temperature": 0.8, "seed": 3}
    prompts = ["the cat", "a\ndog"]
    with ours_in(sys.executable, *settings) as process:
        assert process(prompts, 6) == ours(*settings)(prompts, 6)
    assert process.package == str(Path(headlong.__file__).parent)
    assert process.peak_bytes > 10**7


def test_a_process_that_cannot_load_ends_the_race(tmp_path):
    with (
        pytest.raises(SystemExit, match="ended with status 1"),
        ours_in(sys.executable, str(tmp_path), 1, {}),
    ):
        pass


def test_the_ratio_is_the_median_of_each_repeats_own():
    def repeat(seconds, other_seconds, other_token, peak):
        this = Lap([seconds], [Output("", [1] * 12, 3)])
        other = Lap([other_seconds], [Output("", [other_token] * 12, 6)])
        return compare.Repeat({"other": other, "this": this}, {"this": peak, "other": 5e6})

    repeats = [repeat(1, 3, 1, 7e6), repeat(2, 2, 2, 9e6), repeat(4, 8, 1, 8e6)]
    assert compare.figures(repeats) == [
        "6.0, 4.0",
        "2.00\N{MULTIPLICATION SIGN}",
        "1.00 to 3.00",
        "4.00, 2.00",
        "0 of 1",
        "9, 5",
    ]


def test_an_installation_raced_against_itself_agrees(checkpoint, tmp_path, monkeypatch, capsys):
    workload = replace(WORKLOADS["chat"], model=str(checkpoint()), max_new_tokens=4)
    monkeypatch.setitem(WORKLOADS, "chat", workload)
    rows = [json.dumps({"input": text}) for text in ("the cat", "a dog", "the mat")]
    (tmp_path / f"{workload.data}.jsonl").write_text("\n".join(rows))
    flags = ["--workloads", "chat", "--first", "1", "--repeats", "1", "--threads", "1"]
    monkeypatch.setattr(sys, "argv", ["compare", str(tmp_path), sys.executable, *flags])
    compare.main()
    printed = capsys.readouterr()
    header, _, row = (line.strip("| ").split(" | ") for line in printed.out.splitlines())
    assert dict(zip(header, row, strict=True))["same output"] == "2 of 2"
    assert "Both sides run" in printed.err
