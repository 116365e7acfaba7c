"""Calls and reasoning in the commands' output."""

import json

from typer.testing import CliRunner

from headlong.cli import app

FLAGS = ["--tools", '[{"name": "ping"}]', "--tool-choice", "ping", "--reasoning-budget", "4"]
FLAGS += ["--chat-template-kwargs", '{"opening": "<think>"}']


def headlong(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), *FLAGS])


def test_generate_prints_calls_and_keeps_reasoning_out_of_a_pipe(family_folder):
    folder = family_folder("hermes")
    done, whole = headlong("generate", folder, "hi"), headlong("generate", folder, "hi", "--json")
    call = json.loads(done.stdout)
    assert (call["name"], call["arguments"]) == ("ping", {})
    assert done.stderr.startswith(json.loads(whole.stdout)["reasoning"] + "\n")


def test_run_writes_them_beside_columns_of_the_same_names(family_folder, tmp_path):
    source, folder = tmp_path / "in.jsonl", family_folder("hermes")
    source.write_text('{"input": "hi", "reasoning": "mine", "parsed": 1}\n')
    row = json.loads(headlong("run", folder, source).stdout)
    assert (row["input_reasoning"], row["parsed"], row["format_version"]) == ("mine", 1, 2)
    assert (row["tool_calls"][0]["name"], bool(row["reasoning"])) == ("ping", True)
    refused = headlong("run", folder, source, "-o", tmp_path / "out.csv")
    assert "no place for tool calls" in str(refused.exception)
