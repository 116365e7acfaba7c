"""How well the proofreading preset corrects, and how fast `edit` is."""

import argparse
import json
import os
from collections import Counter
from difflib import SequenceMatcher
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import headlong
from benchmarks.gleu import gleu
from benchmarks.workloads import SMALL_CHAT, WORKLOADS, add_row_arguments
from headlong.core.options import DEFAULT_BATCH_SIZE

_ALL_ROWS = 10**6
_SENTENCES_A_PARAGRAPH = 4


def quality(name: str, rows: list[dict[str, Any]], joined: int, precision: Any) -> None:
    """Each paragraph has `joined` rows, and so does each of its references."""
    groups = [rows[at : at + joined] for at in range(0, len(rows), joined)]
    sources = [" ".join(row["input"].strip() for row in group) for group in groups]
    references = [
        [" ".join(parts) for parts in zip(*(row["references"] for row in group), strict=True)]
        for group in groups
    ]
    done = headlong.load(name, precision=precision, device="cpu").edit(
        "\n\n".join(sources), kind="text"
    )
    answers = done.text.split("\n\n")
    changed = sum(map(str.__ne__, sources, answers))
    print(
        f"| {name} | {gleu(sources, sources, references):.1f} "
        f"| {gleu(sources, answers, references):.1f} | {changed} of {len(sources)} "
        f"| {len(done.dropped)} | {len(done.skipped)} of {done.pieces} |",
        dict(Counter(piece.reason[:28] for piece in done.skipped)),
        flush=True,
    )


def documents(folder: Path, first: int, words: int) -> dict[str, str]:
    """One of learners' English with many faults, and one of news with few."""
    sentences = [row["input"] for row in WORKLOADS["proofread"].read(folder, first, _ALL_ROWS)]
    with (folder / "wmt14-ende.jsonl").open(encoding="utf-8") as file:
        news = [json.loads(line)["input"] for line in file][first:]
    return {"learners": _document(sentences, words), "news": _document(news, words)}


def _document(sentences: list[str], words: int) -> str:
    paragraphs: list[str] = []
    for at in range(0, len(sentences), _SENTENCES_A_PARAGRAPH):
        if words > 0:
            paragraphs.append(" ".join(sentences[at : at + _SENTENCES_A_PARAGRAPH]))
            words -= len(paragraphs[-1].split())
    return "\n\n".join(paragraphs) + "\n"


def restraint(name: str, text: str, precision: Any) -> None:
    """The changes to a text that needs next to none."""
    done = headlong.load(name, precision=precision, device="cpu").edit(text)
    old, new = text.split(), done.text.split()
    changes = [
        (" ".join(old[start:end]), " ".join(new[first:last]))
        for tag, start, end, first, last in SequenceMatcher(None, old, new, False).get_opcodes()
        if tag != "equal"
    ]
    print(f"| {name} | {len(changes)} | {len(done.skipped)} of {done.pieces} |", changes)


def speed(name: str, kind: str, text: str, batch_size: int, precision: Any) -> None:
    """In the order plain, drafted, drafted, plain, each with a model of its own."""
    runs: dict[str, list[headlong.Edit]] = {"none": [], "auto": []}
    for draft in ("none", "auto", "auto", "none"):
        model = headlong.load(name, precision=precision, device="cpu")
        model.generate("Hello.", max_new_tokens=2)
        # With an empty cache, and not without `remember`, which `auto` drafts with.
        with TemporaryDirectory() as cache, patch.dict(os.environ, HEADLONG_CACHE=cache):
            runs[draft].append(model.edit(text, draft=draft, batch_size=batch_size))
    plain, drafted = (sum(done.stats.seconds for done in both) / 2 for both in runs.values())
    same = len({done.text for both in runs.values() for done in both}) == 1
    print(
        f"| {name} | {kind}, {len(text.split())} words | {batch_size} | {plain:.1f} s "
        f"| {drafted:.1f} s | {plain / drafted:.2f}x | {'same' if same else 'DIFFERENT'} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["quality", "restraint", "speed"])
    add_row_arguments(parser)
    parser.add_argument("--models", nargs="+", default=[SMALL_CHAT])
    parser.add_argument("--precision", default="full")
    parser.add_argument("--joined", type=int, default=1, help="rows in a paragraph, for quality")
    parser.add_argument("--words", type=int, default=2000)
    parser.add_argument("--documents", nargs="+", default=["learners", "news"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, DEFAULT_BATCH_SIZE])
    given = parser.parse_args()
    for name in given.models:
        if given.measure == "quality":
            rows = WORKLOADS["proofread"].read(given.data, given.first, given.rows or _ALL_ROWS)
            quality(name, rows, given.joined, given.precision)
            continue
        texts = documents(given.data, given.first, given.words)
        if given.measure == "restraint":
            restraint(name, texts["news"], given.precision)
            continue
        for kind in given.documents:
            for batch_size in given.batch_sizes:
                speed(name, kind, texts[kind], batch_size, given.precision)


if __name__ == "__main__":
    main()
