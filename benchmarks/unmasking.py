"""Every rule for filling masks on the list tasks: accuracy, tokens a pass, and time."""

import argparse
import random
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import headlong
from benchmarks.lists import TASKS, example, is_right

# The training rows have seed 0.
_SEED = 1
_FOR_BOTH = ["ssd", "ssd:guesses=15", "top-k:k=2", "top-k:k=4", "top-k:k=8", "threshold", "factor"]
_FOR_BOTH += ["frechet", "local-leap", "lopa", "ete", "cover", "stepwise + sched"]
_FOR_FULL = ["stepwise + prefix-cache", "stepwise + dual-cache", "threshold + dual-cache"]
_FOR_FULL += ["window:size=16,active=8,every=8", "threshold + eotp", "stepwise + eotp"]
_FOR_FULL += ["suffix-anchor:text=</s>,after=0"]


@dataclass
class Figures:
    rule: str
    # By task.
    right: dict[str, float]
    tokens_a_pass: dict[str, float]
    passes: int
    seconds: float
    answers: list[list[int]]

    def on(self, tasks: tuple[str, ...]) -> tuple[float, float]:
        """Tokens a pass, and the share that is right."""
        speed = 1 / fmean(1 / self.tokens_a_pass[task] for task in tasks)
        return speed, 100 * fmean(self.right[task] for task in tasks)


def measure(folder: Path, rows: list[dict[str, str]], ways: dict[str, Any]) -> list[Figures]:
    """The ways take turns on each row. Each shuffle is sampled, since it has many right answers."""
    models = {name: headlong.load(folder, device="cpu") for name in ways}
    results: dict[str, list[headlong.Result]] = {name: [] for name in ways}
    for seed, row in enumerate(rows):
        sampling = {"temperature": int(row["category"] == "shuffle"), "seed": seed}
        for name, options in ways.items():
            results[name].append(models[name].generate(row["input"], **sampling | options))
    return [_figures(name, rows, results[name]) for name in ways]


def _figures(rule: str, rows: list[dict[str, str]], results: list[headlong.Result]) -> Figures:
    right, speeds = {}, {}
    for task in TASKS:
        own = [(row, r) for row, r in zip(rows, results, strict=True) if row["category"] == task]
        right[task] = fmean(is_right(row, result.text) for row, result in own)
        speeds[task] = sum(len(r.token_ids) for _, r in own) / sum(r.stats.passes for _, r in own)
    passes, seconds = sum(r.stats.passes for r in results), sum(r.stats.seconds for r in results)
    return Figures(rule, right, speeds, passes, seconds, [r.token_ids for r in results])


def contenders(given: argparse.Namespace) -> dict[str, Any]:
    if given.drafting_for:
        return {"none": {"draft": "none"}} | {
            f"specdiff:steps={steps}": {"draft": f"specdiff:model={given.model},steps={steps}"}
            for steps in (1, 4)
        }
    masking = headlong.load(given.model, device="cpu")._runner.scheduler.backend.masking
    rules = {rule: rule for rule in ["stepwise", *_FOR_BOTH]}
    rules |= {rule: rule for rule in (["s2d2"] if masking and masking.block else _FOR_FULL)}
    rules |= {"learn2pd": f"learn2pd:filter={given.filter}"} if given.filter else {}
    rules |= {"apd": f"apd:model={given.judge}"} if given.judge else {}
    return {name: {"unmask": rule, "block_length": 16} for name, rule in rules.items()}


def plot(found: list[Figures], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    several = [
        one for one in found if one.rule.startswith(("top-k", "stepwise")) and "+" not in one.rule
    ]
    for axes, tasks in zip(figure.subplots(1, 2, sharey=True), (TASKS[:3], TASKS[3:]), strict=True):
        axes.plot(
            *zip(*(one.on(tasks) for one in several), strict=True),
            ".-k",
            label="stepwise; top-k 2, 4, 8",
        )
        for number, one in enumerate(one for one in found if one not in several):
            axes.plot(*one.on(tasks), "osD^v"[number % 5], label=one.rule, alpha=0.8)
        axes.set(title=", ".join(tasks), xlabel="tokens a pass", ylim=(-3, 103))
    figure.axes[0].set_ylabel("answers that are right, %")
    figure.axes[1].legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "headlong"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rows", type=int, default=800)
    for name in ("--filter", "--judge", "--drafting-for", "--plot"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    rng = random.Random(_SEED)
    rows = [example(TASKS[number % len(TASKS)], rng) for number in range(given.rows)]
    found = measure(given.drafting_for or given.model, rows, contenders(given))
    for one in found:
        same = sum(map(list.__eq__, one.answers, found[0].answers))
        cells = [f"{100 * one.right[task]:.1f}, {one.tokens_a_pass[task]:.1f}" for task in TASKS]
        cells += [f"{found[0].passes / one.passes:.2f}x", f"{1e3 * one.seconds / len(rows):.1f}"]
        print(f"| `{one.rule}` | {' | '.join(cells)} | {same} |", flush=True)
    if given.plot:
        plot(found, given.plot)


if __name__ == "__main__":
    main()
