"""Proofreads a sample with plain and with drafted decoding, and compares the two."""

import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

import headlong

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
INSTRUCTION = "Correct the grammar and spelling of this text. Reply with the corrected text only."

console = Console(highlight=False, soft_wrap=True)


def proofread(sentences: list[str], draft: str) -> list[headlong.Result]:
    # Each run has a model of its own, so that the second finds nothing in the first one's cache.
    model = headlong.load(MODEL)
    model.generate("Hello.", max_new_tokens=1)
    console.print(f"\nWith draft={draft!r}:", style="bold")
    results = []
    for sentence in sentences:
        for chunk in model.stream(f"{INSTRUCTION}\n\n{sentence}", draft=draft):
            console.print(Text(chunk.text, "green" if chunk.from_draft else ""), end="")
            if chunk.result:
                results.append(chunk.result)
        console.print()
    return results


def main() -> None:
    sentences = Path(__file__).with_name("sample.txt").read_text(encoding="utf-8").splitlines()
    console.print(f"The sample, for {MODEL}:", style="bold")
    console.print(Text("\n".join(sentences)))
    runs = {"plain": proofread(sentences, "none"), "drafted": proofread(sentences, "auto")}

    console.print()
    seconds = {name: sum(result.stats.seconds for result in run) for name, run in runs.items()}
    for name, run in runs.items():
        passes = sum(result.stats.passes for result in run)
        console.print(f"{name:8} {seconds[name]:5.2f} s, {passes:3} passes of the model")
    if [r.token_ids for r in runs["plain"]] != [r.token_ids for r in runs["drafted"]]:
        sys.exit("The outputs differ. That is a bug: please report it.")
    gain = seconds["plain"] / seconds["drafted"]
    console.print(
        f"The outputs are identical, and drafting was {gain:.1f} times as fast.", style="bold"
    )


if __name__ == "__main__":
    main()
