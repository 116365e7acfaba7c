"""End-to-end speed on the workloads, one request at a time, with the contenders taking turns."""

import argparse
import time
import warnings
from collections import defaultdict
from pathlib import Path

import headlong
from benchmarks.contenders import Output, make_contender
from benchmarks.workloads import WORKLOADS, Workload
from headlong.backends.machine import usable_cores

PLAIN = "none"
# Long enough for the last contender's threads to stop spinning.
_PAUSE_SECONDS = 0.05


def measure(
    workload: Workload, rows: list[dict[str, str]], names: list[str], threads: int
) -> tuple[dict[str, float], dict[str, list[Output]]]:
    contenders = {name: make_contender(name, workload.model, threads) for name in names}
    for contender in contenders.values():
        contender("Hello.", 2)  # The first pass pays for page faults.
    seconds = dict.fromkeys(names, 0.0)
    outputs = defaultdict(list)
    for number, row in enumerate(rows):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            time.sleep(_PAUSE_SECONDS)
            started = time.perf_counter()
            output = contenders[name](workload.template.format(**row), workload.max_new_tokens)
            seconds[name] += time.perf_counter() - started
            outputs[name].append(output)
    return seconds, outputs


def report(seconds: dict[str, float], outputs: dict[str, list[Output]]) -> None:
    tokens = {name: sum(len(o.token_ids) for o in outputs[name]) for name in seconds}
    rate = {name: tokens[name] / seconds[name] for name in seconds}
    print(
        "| contender | tokens/s | over plain | over transformers | tokens a pass | equal to plain |"
    )
    print("|---|---|---|---|---|---|")
    for name in seconds:
        pairs = zip(outputs[name], outputs[PLAIN], strict=True)
        equal = sum(ours.token_ids == plain.token_ids for ours, plain in pairs)
        over_peer = f"{rate[name] / rate['transformers']:.2f}" if "transformers" in rate else ""
        print(
            f"| {name} | {rate[name]:.1f} | {rate[name] / rate[PLAIN]:.2f} | {over_peer} "
            f"| {tokens[name] / sum(o.passes for o in outputs[name]):.2f} "
            f"| {equal} of {len(outputs[name])} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the workloads' JSON Lines files")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", default=["auto", "iad", "transformers"])
    parser.add_argument("--first", type=int, default=0, help="the first row to use")
    parser.add_argument("--rows", type=int, help="how many rows, if not the workload's own number")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", headlong.HeadlongWarning)

    names = list(dict.fromkeys([PLAIN, *arguments.contenders]))
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        rows = workload.read(arguments.data, arguments.first, arguments.rows)
        seconds, outputs = measure(workload, rows, names, arguments.threads)
        print(f"\n{name}: {workload.model}, {len(rows)} rows, {arguments.threads} threads")
        if workload.edits:
            pairs = zip(rows, outputs[PLAIN], strict=True)
            changed = sum(row["input"].strip() != _unfenced(output.text) for row, output in pairs)
            print(f"The model changed {changed} of them.")
        report(seconds, outputs)


def _unfenced(text: str) -> str:
    return text.strip().removeprefix("```python").partition("```")[0].strip()


if __name__ == "__main__":
    main()
