"""Published drafters give the logits that their reference implementations give."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import drafters
import numpy as np
import published
import pytest
import tiny
import torch
from published import CONFIGS, DEPTH, ORIGINALS, save_drafter, unquantized, watched_logits

import headlong
from headlong.speculative.trained import block_paths, candidates

ROOT = Path(__file__).parents[2]
PROMPT = [5, 9, 40, 41, 77, 200, 13, 14, 15]
OPTIONS = {"max_new_tokens": 12, "eos_token_id": []}
TRAINED = ["eagle3", "dflash", "dflash:markov=0,depth=2"]
MTP = ["qwen3", "qwen3.5", "qwen3.5-moe"]
MTP_NAMES = {
    "mtp.pre_fc_norm_embedding": "mtp_layers.0.token_layernorm",
    "mtp.pre_fc_norm_hidden": "mtp_layers.0.hidden_layernorm",
    "mtp.fc": "mtp_layers.0.input_proj",
    "mtp.norm": "mtp_layers.0.final_layernorm",
    "mtp.layers.0": "mtp_layers.0",
}


def logits_of(target, drafter=None):
    """In `auto` beside a source that knows the answer, so that passes add several tokens."""
    with unquantized():
        model = headlong.load(target, threads=1, reuse_prefixes=False)
        plain = model.generate(PROMPT, draft="none", **OPTIONS).token_ids
        given = {"draft": str(drafter)} if drafter else {}
        with watched_logits() as seen, published.retrieval_that_knows(plain):
            result = model.generate(PROMPT, **given, **OPTIONS)
    assert result.token_ids == plain
    return seen


def assert_same(found, expected):
    assert [one[:2] for one in found] == [one[:2] for one in expected]
    np.testing.assert_allclose([one[2] for one in found], [one[2] for one in expected], atol=1e-5)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """By name, each drafter's folder and its target's."""
    root = tmp_path_factory.mktemp("published")
    deep = tiny.save_checkpoint(root / "target", "qwen3", settings={"num_hidden_layers": DEPTH + 3})
    target = tiny.save_checkpoint(root / "short", "qwen3", settings={"num_hidden_layers": DEPTH})
    found = {}
    for name, config in CONFIGS.items():
        own = deep if "usual" in name else target
        found[name] = save_drafter(root / name, config, own), own
    for number, kind in enumerate(TRAINED):
        found[f"trained {kind}"] = drafters.train(target, root / str(number), kind, 3), target
    for family in MTP:
        own = tiny.save_checkpoint(root / family, family)
        config = published.speculators("mtp", json.loads((own / "config.json").read_text()))
        rename = partial(re.sub, "|".join(MTP_NAMES), lambda old: MTP_NAMES[old[0]])
        found[f"mtp {family}"] = save_drafter(root / f"mtp-{family}", config, own, rename), own
    return found


@pytest.fixture(scope="module")
def compared(made):
    """By name: our nodes, our confidences, and the oracle's answers."""
    ours, asked = {}, {}
    for name, (folder, target) in made.items():
        confidences = []

        def noting(*arguments, noted=confidences, original=candidates.confidence):
            noted.append(original(*arguments))
            return noted[-1]

        with (
            mock.patch.object(candidates, "confidence", noting),
            mock.patch.object(block_paths, "MARKOV_CANDIDATES", tiny.VOCABULARY),
        ):
            seen = logits_of(target, folder)
        ours[name] = seen[::4], confidences[::4]
        asked[name] = str(folder), str(target), [(PROMPT + a, path) for a, path, _ in seen[::4]]
    # `make test` installs it there, without the dependencies that it pins.
    environment = os.environ | {
        "PYTHONPATH": str(ROOT / "build/oracles"),
        "TORCHDYNAMO_DISABLE": "1",
    }
    oracle = subprocess.run(
        [sys.executable, ROOT / "tests/speculators_oracle.py"],
        input=json.dumps(asked),
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert oracle.returncode == 0, oracle.stderr
    theirs = json.loads(oracle.stdout.splitlines()[-1])
    return {name: (*ours[name], theirs[name]) for name in made}


@pytest.mark.parametrize(
    "name", [*CONFIGS, *(f"trained {kind}" for kind in TRAINED), *(f"mtp {one}" for one in MTP)]
)
def test_the_logits_are_those_of_speculators(compared, name):
    nodes, confidences, expected = compared[name]
    assert len({len(answer) for answer, _, _ in nodes}) > 1
    assert max(len(path) for _, path, _ in nodes) > 0
    for (_, _, logits), (theirs, _) in zip(nodes, expected, strict=True):
        # A trained drafter's copy of the embeddings is in bfloat16, and we use the target's.
        np.testing.assert_allclose(logits, theirs, atol=0.03 if name == "trained eagle3" else 2e-3)
    assert confidences == pytest.approx([one for _, one in expected if one is not None], abs=1e-4)


@pytest.mark.parametrize("name", ORIGINALS)
def test_the_authors_format_gives_the_same_logits(made, name, tmp_path):
    twin, target = made[name]
    rename = partial(re.sub, r"layers\.0", "midlayer") if "eagle" in name else str
    folder = save_drafter(tmp_path / "original", ORIGINALS[name], target, rename)
    assert_same(logits_of(target, folder), logits_of(target, twin))


@pytest.mark.parametrize("family", MTP[1:])
def test_a_checkpoints_own_head_drafts_unasked(made, family, tmp_path):
    apart, target = made[f"mtp {family}"]
    head = save_drafter(tmp_path / "head", json.loads((apart / "config.json").read_text()), target)
    whole = published.add_mtp_head(shutil.copytree(target, tmp_path / "whole"), head)
    assert_same(found := logits_of(whole), logits_of(target, apart))
    assert found


@pytest.mark.parametrize("clustered", [False, True])
def test_gemmas_assistant_gives_the_logits_of_transformers(tmp_path, clustered):
    target, folder, (reference, assistant) = published.save_gemma_pair(tmp_path, clustered)
    seen = logits_of(target, folder)
    assert max(len(path) for _, path, _ in seen) == 2
    for answer, path, logits in seen[::4]:
        *read, anchor = PROMPT + answer
        with torch.no_grad():
            given = reference(
                torch.tensor([read]), output_hidden_states=True, return_shared_kv_states=True
            )
            state = given.hidden_states[-1][:, -1:]
            for token in anchor, *path:
                embedded = reference.get_input_embeddings()(torch.tensor([[token]]))
                step = assistant(
                    inputs_embeds=torch.cat([embedded, state], -1),
                    position_ids=torch.tensor([[len(read)]]),
                    shared_kv_states=given.shared_kv_states,
                )
                state = step.last_hidden_state
        expected, listed = step.logits[0, 0].numpy(), np.isfinite(logits)
        np.testing.assert_allclose(logits[listed], expected[listed], atol=2e-3)
        assert listed.sum() == (expected > expected.min()).sum() + (not clustered)
