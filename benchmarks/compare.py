"""This checkout against another installation of Headlong, each in a fresh process per repeat."""

import argparse
import shutil
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from benchmarks.process import ours_in
from benchmarks.race import Lap, race
from benchmarks.workloads import WORKLOADS, Workload, add_row_arguments, count_changed
from headlong.backends.machine import usable_cores

_COLUMNS = [
    "workload",
    "rows",
    "inputs changed",
    "tokens/s: this, other",
    "median ratio",
    "range",
    "tokens per pass",
    "same output",
    "peak MB",
]
_SIDES = ("this", "other")


@dataclass(frozen=True)
class Repeat:
    laps: dict[str, Lap]
    peak_bytes: dict[str, int]


def play(workload: Workload, prompts: list[str], number: int, given: argparse.Namespace) -> Repeat:
    pythons = {"this": sys.executable, "other": given.python}
    options: dict[str, Any] = {"draft": given.draft, "num_beams": given.num_beams}
    if given.temperature:
        options |= {"temperature": given.temperature, "seed": 0}
    # Neither side is always the first to load and to answer.
    order = _SIDES[::-1] if number % 2 else _SIDES
    with ExitStack() as stack:
        processes = {
            side: stack.enter_context(
                ours_in(
                    pythons[side], workload.model, given.threads, options, precision=given.precision
                )
            )
            for side in order
        }
        if number == 0 and (package := processes["this"].package) == processes["other"].package:
            print(f"Both sides run {package}, so the ratio is only noise.", file=sys.stderr)
        laps = race(processes, prompts, workload.max_new_tokens)
    return Repeat(laps, {side: process.peak_bytes for side, process in processes.items()})


def figures(repeats: Sequence[Repeat]) -> list[str]:
    """Medians of the repeats, but the fewest equal outputs and the most memory of any."""

    def medians(measure: Callable[[Lap], float], digits: int) -> str:
        sides = ([measure(repeat.laps[side]) for repeat in repeats] for side in _SIDES)
        return ", ".join(f"{statistics.median(values):.{digits}f}" for values in sides)

    pairs = [(repeat.laps["this"], repeat.laps["other"]) for repeat in repeats]
    ratios = [this.rate / other.rate for this, other in pairs]
    this, other = min(pairs, key=lambda pair: pair[0].count_equal(pair[1]))
    peaks = (max(repeat.peak_bytes[side] for repeat in repeats) for side in _SIDES)
    return [
        medians(lambda lap: lap.rate, 1),
        f"{statistics.median(ratios):.2f}\N{MULTIPLICATION SIGN}",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
        medians(lambda lap: lap.tokens_a_pass, 2),
        this.equal_to(other),
        ", ".join(f"{peak / 1e6:.0f}" for peak in peaks),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_arguments(parser)
    parser.add_argument("python", help="the other installation's Python")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--precision", default="full")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--num-beams", type=int, default=1)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--threads", type=int, default=usable_cores())
    given = parser.parse_args()
    if not shutil.which(given.python):
        parser.error(f"{given.python} is not a program")
    if given.repeats < 1:
        parser.error("--repeats must be at least 1")

    print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|", flush=True)
    for name in given.workloads:
        workload = WORKLOADS[name]
        rows = workload.read(given.data, given.first, given.rows)
        if not rows:
            parser.error(f"{name} has no rows from {given.first} on")
        repeats = [play(workload, workload.prompts(rows), n, given) for n in range(given.repeats)]
        answers = [output.text for output in repeats[0].laps["this"].outputs]
        changed = count_changed(rows, answers) if workload.edits else ""
        cells = [name, len(rows), changed, *figures(repeats)]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
