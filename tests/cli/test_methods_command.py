"""`headlong methods` tells the baselines from the methods that are meant for use."""

import json
import re

import pytest

from headlong.cli.methods import methods


@pytest.fixture
def baselines(capsys):
    methods(as_json=True)
    return {one["name"]: one["baseline"] for one in json.loads(capsys.readouterr().out)}


def test_the_json_marks_the_baselines(baselines):
    assert all(baselines[name] is True for name in ("hgj", "recycle", "bandit"))
    assert all(baselines[name] is False for name in ("auto", "none", "copy", "exact", "beam"))


def test_the_text_marks_the_same_methods(baselines, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    methods()
    text = capsys.readouterr().out
    marked = re.findall(r"^│ (\S+) .*\n│ drafter \(baseline\)", text, re.MULTILINE)
    assert marked == [name for name, baseline in baselines.items() if baseline]
    assert "…" not in text
