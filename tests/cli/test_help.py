"""How `--help` lays out each command's flags."""

import re

import pytest
from typer.testing import CliRunner

from headlong.cli import app

SHARED_GROUPS = [
    "Common options",
    "Prompt",
    "Output",
    "Tools and reasoning",
    "Sampling",
    "Speculative decoding",
    "Constrained output (give at most one)",
    "Penalties and token bans",
    "Beam search and other searches",
    "Guides and rewards",
    "Diffusion models",
    "Loading the model",
]


def sections(command):
    text = CliRunner().invoke(app, [command, "--help"]).stdout
    found = re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.MULTILINE)
    return {title: re.findall(r"^  (?:-\w, )?--([\w-]+)", body, re.M) for title, body in found}


@pytest.mark.parametrize(
    ("command", "first", "searches"),
    [
        ("generate", "template", True),
        ("edit", "instruction", True),
        ("translate", "target-language", True),
        ("run", "output", True),
        ("serve", "host", True),
        ("bench", "template", False),
        ("train", "output", False),
    ],
)
def test_own_flags_come_first_then_the_common_ones(command, first, searches):
    found = sections(command)
    groups = [title for title in SHARED_GROUPS if searches or "search" not in title]
    if command == "train":
        groups.remove("Speculative decoding")
        groups.remove("Tools and reasoning")
    if command == "serve":
        groups[:0] = "Access", "For a Whisper"
    if command in ("edit", "translate"):
        groups.insert(0, "What to read")
    assert list(found) == ["Arguments", "Options", *groups]
    assert found["Options"][0] == first
    assert found["Common options"][:2] == ["max-new-tokens", "temperature"]
    assert "precision" in found["Common options"]
    assert max(map(len, found.values())) <= 13


def test_transcribe_has_only_the_flags_that_apply():
    found = sections("transcribe")
    assert list(found)[:4] == ["Arguments", "Options", "Speech", "Common options"]
    assert {"language", "num-beams", "precision"} <= (flags := set().union(*found.values()))
    assert not {"stop", "tools", "unmask"} & flags


def test_a_command_lists_only_the_flags_that_it_takes():
    assert sections("generate")["Output"] == ["min-new-tokens", "stop", "eos-token-id", "logprobs"]
    assert sections("edit")["Output"] == ["min-new-tokens", "eos-token-id"]
    assert sections("methods") == {"Options": ["json", "help"]}
