"""What each precision costs: its next-token odds against those of `full`, along full's answers."""

import argparse
import warnings
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
import transformers

import headlong
from benchmarks.long_prompts import question_about_news
from benchmarks.workloads import SMALL_CHAT, WORKLOADS, add_row_arguments
from headlong.core.batch import Floats
from headlong.core.draft import Draft, Origin
from headlong.core.precision import PRECISIONS
from headlong.kvcache.sequence import PREFILL_ROWS


def log_probabilities(model: headlong.Model, prompt: str, answer: Sequence[int]) -> Floats:
    """Of each token that could stand at each place of the answer."""
    builder, scheduler = model._runner.builder, model._runner.scheduler
    request = builder.build(prompt, builder.options({}))
    with closing(scheduler.new_sequence()) as sequence:
        if encoder := scheduler.backend.encoder:
            encoder.run([sequence.encoder_rows(encoder, request.input)])
        earlier, prompt_end = request.prompt[:-PREFILL_ROWS], request.prompt[-PREFILL_ROWS:]
        for rows in sequence.prefill(earlier):
            rows.runner.run([rows])
        rows = sequence.rows(prompt_end, Draft.chain(answer[:-1], Origin.OUTPUT))
        (scores,) = rows.runner.run([rows])
        return np.array([scores.logits(at) - scores.log_sum_exp(at) for at in range(len(answer))])


def compare(name: str, prompts: list[str], limit: int, precisions: list[str]) -> None:
    full = headlong.load(name, device="cpu")
    answers = [result.token_ids for result in full.generate_batch(prompts, max_new_tokens=limit)]
    others = {}
    for both in precisions:
        precision, _, cache = both.partition("+")
        loading: dict[str, Any] = {"precision": precision, "cache_precision": cache or "full"}
        others[both] = headlong.load(name, device="cpu", **loading)
    divergence, agreed = dict.fromkeys(others, 0.0), dict.fromkeys(others, 0)
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = log_probabilities(full, prompt, answer)
        for precision, model in others.items():
            found = log_probabilities(model, prompt, answer)
            divergence[precision] += float((np.exp(expected) * (expected - found)).sum(dtype=float))
            agreed[precision] += int((found.argmax(axis=1) == expected.argmax(axis=1)).sum())
    tokens = sum(map(len, answers))
    cells = [f"{divergence[p] / tokens:.2g} | {agreed[p] / tokens:.1%}" for p in others]
    print(f"| {name} | {tokens} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_arguments(parser)
    parser.add_argument(
        "--workloads", nargs="+", choices=[*WORKLOADS, "long"], default=list(WORKLOADS)
    )
    parser.add_argument(
        "--precisions",
        nargs="+",
        default=PRECISIONS[1:],
        help="each may name a cache's too: full+int8",
    )
    parser.add_argument("--model", help="in place of each workload's own")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", headlong.HeadlongWarning)
    print("model, tokens, then KL divergence and top-token agreement of:", *arguments.precisions)
    for name in arguments.workloads:
        if name == "long":
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                model := arguments.model or SMALL_CHAT
            )
            rows = range(arguments.first, arguments.first + (arguments.rows or 3))
            prompts = [question_about_news(arguments.data, row, tokenizer, 4000) for row in rows]
            compare(model, prompts, 256, arguments.precisions)
            continue
        workload = WORKLOADS[name]
        prompts = workload.prompts(workload.read(arguments.data, arguments.first, arguments.rows))
        model = arguments.model or workload.model
        compare(model, prompts, workload.max_new_tokens, arguments.precisions)


if __name__ == "__main__":
    main()
