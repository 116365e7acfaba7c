"""Prompts of a given length in tokens, made of news articles."""

import json
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.contenders import prompt_ids

QUESTION = "What happened, according to these reports? Go through them one by one, in detail."
# Neighbouring rows start so many articles apart.
_STRIDE = 5


def news(folder: Path, row: int, tokenizer: Any, tokens: int) -> str:
    """It goes round the articles again if there are too few."""
    with (folder / "news-articles.jsonl").open(encoding="utf-8") as file:
        articles = [json.loads(line)["input"] for line in file]
    ids: list[int] = []
    for article in islice(cycle(articles), _STRIDE * row, None):
        ids += tokenizer(f"Report: {article}\n\n", add_special_tokens=False)["input_ids"]
        if len(ids) >= tokens:
            break
    return str(tokenizer.decode(ids[:tokens]))


def question_about_news(folder: Path, row: int, tokenizer: Any, tokens: int) -> str:
    """With its chat template, it has about so many tokens."""
    ending = f"\n\n{QUESTION}"
    return news(folder, row, tokenizer, tokens - len(prompt_ids(tokenizer, ending))) + ending
