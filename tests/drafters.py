"""Tiny trained drafters, made as users make them."""

import random

from typer.testing import CliRunner

from headlong.cli import app

TEXT = "the quick brown fox one two three four five six door and returns a over dog"
KINDS = ["block", "heads", "mlp", "hybrid", "adapter", "prompt", "small", "sorted"]


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(TEXT.split(), k=rng.randint(3, 7))) for _ in range(count)]


def arguments(model, folder, kind="block", steps=1, rows=24, *flags):
    source = folder.with_name(f"inputs-{rows}.txt")
    source.write_text("\n".join(sentences(rows)), encoding="utf-8")
    given = ["-o", folder, "--kind", kind, "--steps", steps, "--max-new-tokens", 20, "--threads", 1]
    return ["train", *map(str, [model, source, *given, *flags])]


def invoke(*given):
    return CliRunner().invoke(app, list(given), catch_exceptions=False)


def train(model, folder, *more):
    outcome = invoke(*arguments(model, folder, *more))
    assert outcome.exit_code == 0, outcome.output
    return folder
