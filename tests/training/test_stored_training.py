"""What each version of each trained format holds still means what it meant.

`headlong train` wrote the samples of version 1 at commit e5dfc0b, and those of version 2 at the
commit that added them. Each `expected.json` has what that commit made of them. Users have such
files too, so never write either again: mend the reader.
"""

import json
import shutil
from pathlib import Path

import drafters
import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import load_file

import headlong

SAMPLES = Path(__file__).parents[1] / "stored/v1/trained"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
# For the same targets.
LATER = Path(__file__).parents[1] / "stored/v2/trained"
EXPECTED_LATER = json.loads((LATER / "expected.json").read_text())
PROMPTS = ["a b c", "p o d f", "k k e", "m h g l i", "n j", "c e b o"]
SORTING = ["d b f a =", "c a e e b d =", "f c a ="]
# It keeps every guess, so that the text shows what was drafted.
ANY_GUESS = "gad++:beta=1000,tau=1000"


@pytest.fixture(autouse=True)
def _on_any_machine(tmp_path, monkeypatch):
    """Runs in a copy of the samples, with arithmetic that no processor changes."""
    shutil.copytree(SAMPLES, tmp_path / "samples")
    monkeypatch.chdir(shutil.copytree(LATER, tmp_path / "samples", dirs_exist_ok=True))
    monkeypatch.setenv("HEADLONG_KERNELS", "portable")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False, raising=False)


def drafted(name, settings):
    """Each answer with its count of passes. Sampling varies what the drafter goes on from."""
    folder = Path("drafters", name)
    target = json.loads((folder / "config.json").read_text())["target"]["name"]
    model = headlong.load(target, threads=1)
    options = {"draft": f"trained:model={folder},{settings}", "verifier": ANY_GUESS}
    results = [
        model.generate(prompt, max_new_tokens=30, temperature=4, seed=seed, **options)
        for seed, prompt in enumerate(PROMPTS)
    ]
    return [f"{result.text.replace(' ', '')} {result.stats.passes}" for result in results]


def logprobs_of(folder):
    model = headlong.load(folder, threads=1)
    results = [model.generate(p, max_new_tokens=8, logprobs=0, draft="none") for p in SORTING]
    return [entry.logprob for result in results for entry in result.logprobs]


def filtered(threshold):
    model = headlong.load("diffusion/block", threads=1)
    rule = f"learn2pd:filter=diffusion/filter,threshold={threshold}"
    prompts = [json.loads(line)["input"] for line in Path("pairs.jsonl").read_text().splitlines()]
    results = [model.generate(prompt, max_new_tokens=8, unmask=rule) for prompt in prompts]
    return [f"{result.text.replace(' ', '')} {result.stats.passes}" for result in results]


def resume(*arguments):
    outcome = drafters.invoke("train", *arguments, "--steps", "30", "--threads", "1")
    assert outcome.exit_code == 0, outcome.output
    return outcome.output


def resumed_drafter():
    """What it says, and the length of each trained tensor, whatever its name has become."""
    flags = ["--kind", "adapter:span=4", "--max-new-tokens", "10"]
    output = resume("targets/llama", "prompts.txt", "-o", "unfinished/drafter", *flags)
    tensors = load_file("unfinished/drafter/drafter.safetensors").values()
    return output, sorted(float(np.linalg.norm(one)) for one in tensors if one.dtype == np.float32)


def resumed_features():
    output = resume("targets/llama", "prompts.txt", "-o", "unfinished/eagle3", "--max-new-tokens=6")
    tensors = safetensors.torch.load_file("unfinished/eagle3/model.safetensors").values()
    return output, sorted(float(one.norm()) for one in tensors if one.dtype == torch.float32)


def resumed_diffusion():
    kind = "diffusion:attention=full,block=4,width=32,layers=1,rows=4,rate=0.02"
    resume(
        "words", "pairs.jsonl", "-o", "unfinished/diffusion", "--kind", kind, "--answer={output}"
    )
    return logprobs_of("unfinished/diffusion")


DRAFTS = [*EXPECTED["drafters"].items(), *EXPECTED_LATER["drafters"].items()]


@pytest.mark.parametrize(("case", "expected"), DRAFTS, ids=[case for case, _ in DRAFTS])
def test_a_drafter_guesses_what_it_guessed(case, expected):
    assert drafted(*case.split()) == expected


@pytest.mark.parametrize(
    ("resumed", "expected", "tolerance"),
    [(resumed_drafter, EXPECTED, 2e-5), (resumed_features, EXPECTED_LATER, 1e-3)],
    ids=["version 1", "version 2"],
)
def test_a_drafters_run_goes_on_from_its_weights_and_optimiser(resumed, expected, tolerance):
    output, lengths = resumed()
    assert "Resuming at step 10." in output
    assert lengths == pytest.approx(expected["resumed drafter"], rel=tolerance)


def test_a_run_of_version_1_resumes_without_its_kind():
    flags = ["-o", "unfinished/drafter", "--max-new-tokens", "10"]
    assert "Resuming at step 10." in resume("targets/llama", "prompts.txt", *flags)


def test_a_diffusion_model_gives_the_probabilities_that_it_gave():
    assert logprobs_of("diffusion/block") == pytest.approx(EXPECTED["diffusion"], abs=1e-4)


@pytest.mark.parametrize("threshold", EXPECTED["filter"])
def test_a_filter_passes_what_it_passed(threshold):
    assert filtered(threshold) == EXPECTED["filter"][threshold]


def test_a_diffusion_run_goes_on_from_its_weights_and_optimiser():
    assert resumed_diffusion() == pytest.approx(EXPECTED["resumed diffusion"], abs=2e-3)


def test_the_blocks_that_were_found_for_a_model_are_not_searched_again(monkeypatch):
    monkeypatch.setenv("HEADLONG_CACHE", "cache")
    (stored,) = Path("cache/skipped-blocks").iterdir()
    inode = stored.stat().st_ino
    model = headlong.load("targets/llama", threads=1)
    draft = "knn-ssd:examples=examples.jsonl,confidence=0"
    result = model.generate("a b c", draft=draft, verifier=ANY_GUESS, max_new_tokens=30)
    assert result.text == EXPECTED["skipped blocks"]
    # A new search would have added a file, or replaced this one.
    assert [path.stat().st_ino for path in stored.parent.iterdir()] == [inode]
