"""End-to-end speed of the drafters on the workloads, one request at a time."""

import argparse
import warnings
from typing import Any

import headlong
from benchmarks.contenders import Contender, hugging_face, ours
from benchmarks.race import Lap, race
from benchmarks.workloads import WORKLOADS, add_row_arguments, count_changed
from headlong.backends.machine import usable_cores

PLAIN = "none"
_TRANSFORMERS: dict[str, dict[str, Any]] = {
    "transformers": {},
    "transformers-lookup": {"prompt_lookup_num_tokens": 10},
}


def make_contender(name: str, model: str, arguments: argparse.Namespace) -> Contender:
    """`name` is a way of running transformers, or any value of Headlong's `draft`."""
    if name in _TRANSFORMERS:
        dtype = "bfloat16" if arguments.precision == "bfloat16" else "float32"
        return hugging_face(
            model, arguments.threads, arguments.device, dtype, **_TRANSFORMERS[name]
        )
    options: dict[str, Any] = {"draft": name, "temperature": arguments.temperature, "seed": 0}
    loading = {name: getattr(arguments, name) for name in ("precision", "backend", "device")}
    return ours(model, arguments.threads, options, **loading)


def report(laps: dict[str, Lap]) -> None:
    print(
        "| contender | tokens/s | over plain | over transformers | tokens a pass | equal to plain |"
    )
    print("|---|---|---|---|---|---|")
    plain, peer = laps[PLAIN], laps.get("transformers")
    for name, lap in laps.items():
        over_peer = f"{lap.rate / peer.rate:.2f}" if peer else ""
        print(
            f"| {name} | {lap.rate:.1f} | {lap.rate / plain.rate:.2f} | {over_peer} "
            f"| {lap.tokens_a_pass:.2f} | {lap.equal_to(plain)} |",
            flush=True,
        )


def report_categories(categories: list[str], laps: dict[str, Lap]) -> None:
    def seconds(name: str, category: str) -> float:
        turns = zip(laps[name].turn_seconds, categories, strict=True)
        return sum(seconds for seconds, of in turns if of == category)

    gains = [f"{c} {seconds(PLAIN, c) / seconds('auto', c):.2f}" for c in dict.fromkeys(categories)]
    print("auto over plain:", ", ".join(gains), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_arguments(parser)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", default=["auto", "iad", "transformers"])
    parser.add_argument("--model", help="in place of each workload's own")
    parser.add_argument("--precision", default="full")
    parser.add_argument("--backend", default="native")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--temperature", type=float, default=0.0, help="for Headlong alone")
    parser.add_argument("--batch-size", type=int, default=1, help="for Headlong alone")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", headlong.HeadlongWarning)

    names = list(dict.fromkeys([PLAIN, *arguments.contenders]))
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        model = arguments.model or workload.model
        rows = workload.read(arguments.data, arguments.first, arguments.rows)
        contenders = {name: make_contender(name, model, arguments) for name in names}
        prompts = workload.prompts(rows)
        laps = race(contenders, prompts, workload.max_new_tokens, arguments.batch_size)
        del contenders
        print(f"\n{name}: {model}, {len(rows)} rows, {arguments.threads} threads")
        if workload.edits:
            changed = count_changed(rows, [output.text for output in laps[PLAIN].outputs])
            print(f"The model changed {changed} of them.")
        report(laps)
        if arguments.batch_size == 1 and "category" in rows[0] and "auto" in laps:
            report_categories([row["category"] for row in rows], laps)


if __name__ == "__main__":
    main()
