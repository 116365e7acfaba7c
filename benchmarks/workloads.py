"""Each workload's model, data and prompt."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

SMALL_CHAT = "HuggingFaceTB/SmolLM2-360M-Instruct"
CHAT_3B = "HuggingFaceTB/SmolLM3-3B"
TOOL_MODEL = "ibm-granite/granite-4.0-350m"
SMALL_T5 = "google-t5/t5-small"


@dataclass(frozen=True)
class Workload:
    model: str
    data: str
    template: str
    max_new_tokens: int
    rows: int
    edits: bool = False

    def read(self, folder: Path, first: int, count: int | None) -> list[dict[str, str]]:
        with (folder / f"{self.data}.jsonl").open(encoding="utf-8") as file:
            return [json.loads(line) for line in file][first : first + (count or self.rows)]

    def prompts(self, rows: list[dict[str, str]]) -> list[str]:
        return [self.template.format(**row) for row in rows]


def count_changed(rows: list[dict[str, str]], answers: list[str]) -> int:
    pairs = zip(rows, answers, strict=True)
    return sum(row["input"].strip() != _unfenced(answer) for row, answer in pairs)


def _unfenced(text: str) -> str:
    return text.strip().removeprefix("```python").partition("```")[0].strip()


def add_row_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the folder with the workloads' JSON Lines files")
    parser.add_argument("--first", type=int, default=0, help="the first row to use")
    parser.add_argument("--rows", type=int, help="how many rows, if not the workload's own number")


WORKLOADS = {
    "near-copy": Workload(
        "google/flan-t5-base", "jfleg-dev", "Fix the grammar: {input}", 128, rows=32, edits=True
    ),
    "proofread": Workload(
        SMALL_CHAT,
        "jfleg-dev",
        "Correct the grammar and spelling of this text. Reply with the corrected text only."
        "\n\n{input}",
        96,
        rows=24,
        edits=True,
    ),
    "simplify": Workload(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "asset-valid",
        "Rewrite this sentence so that it is easier to read. Reply with the new text only."
        "\n\n{input}",
        96,
        rows=12,
        edits=True,
    ),
    "code-edit": Workload(
        SMALL_CHAT,
        "humanevalfix",
        "{instruction} Reply with the whole corrected file.\n\n```python\n{input}```",
        320,
        rows=6,
        edits=True,
    ),
    "translate": Workload(SMALL_T5, "wmt14-ende", "translate English to German: {input}", 128, 32),
    "captions": Workload(
        SMALL_T5, "multi30k-test", "translate English to German: {input}", 64, rows=200
    ),
    "summarise": Workload("facebook/bart-large-cnn", "news-articles", "{input}", 141, rows=4),
    "chat": Workload(SMALL_CHAT, "specbench", "{input}", 128, rows=6),
}
