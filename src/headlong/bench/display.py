"""A report as tables, and as a picture."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rich.table import Table

from headlong.bench.report import CEILING, PLAIN, MethodReport, Report, Speed

_SHOWN_POSITIONS = (1, 2, 3, 4, 6, 8, 12, 16)


def tables(report: Report, clean: Callable[[str], str]) -> Iterator[Table]:
    """`clean` is applied to text that came from the user's file."""
    metrics = list(report.methods[0].quality)
    figures = "tokens/s", "speed-up", "tokens a pass", "drafting", "identical"
    table = _table("One request at a time", "method", *figures, *metrics)
    for method in report.methods:
        speed = method.speed
        table.add_row(
            method.name,
            f"{speed.tokens_per_second:.1f}",
            f"{speed.speed_up:.2f}",
            f"{speed.tokens_per_pass:.2f}",
            f"{method.drafting_share:.1%}",
            f"{speed.identical}/{speed.rows}",
            *(f"{method.quality[metric]:.1f}" for metric in metrics),
        )
    yield table

    yield from _trades(report)

    table = _table("Acceptance by position in the draft", "method", *map(str, _SHOWN_POSITIONS))
    for method in _drafting(report):
        rates = method.acceptance_by_position
        table.add_row(
            method.name, *(f"{rates[n - 1]:.0%}" for n in _SHOWN_POSITIONS if n <= len(rates))
        )
    yield table

    yield from _breakdown("category", {m.name: m.by_category for m in report.methods}, clean)
    yield from _breakdown("concurrency", {m.name: m.by_concurrency for m in report.methods}, clean)

    one_row = report.pass_seconds[1]
    title = f"A pass, relative to {one_row * 1e3:.1f} ms for one row"
    table = _table(title, "rows", *map(str, report.pass_seconds))
    table.add_row("time", *(f"{seconds / one_row:.2f}" for seconds in report.pass_seconds.values()))
    yield table


def _trades(report: Report) -> Iterator[Table]:
    if report.methods[0].mean_logprob is None:
        return
    table = _table("What the verifiers trade", "method", "guarantee", "speed-up", "log-probability")
    for method in report.methods:
        if method.name != CEILING:
            figures = f"{method.speed.speed_up:.2f}", f"{method.mean_logprob:.3f}"
            table.add_row(method.name, method.guarantee, *figures)
    yield table


def _breakdown(
    heading: str, speeds: Mapping[str, Mapping[Any, Speed]], clean: Callable[[str], str]
) -> Iterator[Table]:
    others = [name for name in speeds if name != PLAIN and speeds[name]]
    if speeds[PLAIN]:
        table = _table(f"Speed-up by {heading}", heading, "rows", "plain tokens/s", *others)
        for key, plain in speeds[PLAIN].items():
            gains = (_gain(speeds[name][key]) for name in others)
            table.add_row(
                clean(str(key)), str(plain.rows), f"{plain.tokens_per_second:.1f}", *gains
            )
        yield table


def _gain(speed: Speed) -> str:
    differing = speed.rows - speed.identical
    return f"{speed.speed_up:.2f}" + (f" ({differing} differ)" if differing else "")


def _table(title: str, first: str, *figures: str) -> Table:
    """In a narrow terminal the widest cells wrap, and nothing is cut off."""
    table = Table(title=title, title_justify="left", min_width=len(title), box=None)
    table.add_column(first, overflow="fold")
    for name in figures:
        table.add_column(name, justify="right", overflow="fold")
    return table


def _drafting(report: Report) -> list[MethodReport]:
    return [method for method in report.methods if method.name not in (PLAIN, CEILING)]


def plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    figure.suptitle(report.model, parse_math=False)
    gains, acceptance, costs = figure.subplots(1, 3)
    methods = report.methods[::-1]
    bars = gains.barh([m.name for m in methods], [m.speed.speed_up for m in methods])
    gains.bar_label(bars, fmt="%.2f", padding=3)
    gains.margins(x=0.15)
    gains.set(xlabel="speed-up over plain decoding")
    for method in _drafting(report):
        rates = method.acceptance_by_position
        acceptance.plot(range(1, len(rates) + 1), rates, marker="o", label=method.name)
    acceptance.set(xlabel="position in the draft", ylabel="acceptance", ylim=(0, 1.05))
    if _drafting(report):
        acceptance.legend()
    costs.plot(
        list(report.pass_seconds), [s * 1e3 for s in report.pass_seconds.values()], marker="o"
    )
    costs.set(xlabel="rows in a pass", ylabel="milliseconds", ylim=(0, None))
    figure.savefig(path)
