import pytest

from benchmarks.peers import parse


def test_a_peer_without_its_folder_is_left_out():
    matches, _ = parse(["data", "--llama-cpp", "source"])
    assert {match.peer for match in matches} == {"CTranslate2", "llama.cpp", "transformers"}


def test_one_peer_can_race_alone():
    flags = ["--peers", "OpenVINO", "--openvino", "model", "--precisions", "bfloat16"]
    matches, _ = parse(["data", *flags])
    assert [(match.workload, match.peer, match.precision) for match in matches] == [
        (workload, "OpenVINO", "bfloat16") for workload in ("chat", "proofread", "code-edit")
    ]


def test_a_peer_that_is_asked_for_needs_its_folder(capsys):
    with pytest.raises(SystemExit):
        parse(["data", "--peers", "OpenVINO"])
    assert "OpenVINO needs --openvino" in capsys.readouterr().err
