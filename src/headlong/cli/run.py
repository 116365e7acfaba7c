"""`headlong run`: an answer for each row of a file."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

import headlong
from headlong.cli.flags import Encoding, ModelName, split_flags, with_shared_flags
from headlong.cli.terminal import report, speed
from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.core.options import DEFAULT_BATCH_SIZE
from headlong.core.result import Result
from headlong.files.encoding import STANDARD_INPUT, display_name, open_text
from headlong.files.records import Record, choose_format, read_records
from headlong.files.results import json_line, result_row
from headlong.files.template import Template

if TYPE_CHECKING:
    from headlong.generator.runner import Task


@with_shared_flags
def run(
    model: ModelName,
    source: Annotated[
        str,
        typer.Argument(metavar="INPUT", help="Lines of text or JSON Lines; - for standard input."),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, standard output.")
    ] = None,
    template: Annotated[
        str, typer.Option(help="The prompt, with {column} for a row's values. A line is {input}.")
    ] = "{input}",
    prediction: Annotated[
        str | None, typer.Option(help="A template for the text that an answer will resemble.")
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Rows to run at once.")] = DEFAULT_BATCH_SIZE,
    file_format: Annotated[
        str | None, typer.Option("--format", help="lines or jsonl, if not detected right.")
    ] = None,
    encoding: Encoding = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the output file.")
    ] = False,
    **flags: Any,
) -> None:
    """Answer each row of a file, with a JSON Lines row for each."""
    loading, options = split_flags(flags)
    checks.integer("--batch-size", batch_size, low=1)
    output = None if output == Path("-") else output
    _check_output(output, source, overwrite)
    with open_text(source, encoding) as file:
        file_format = choose_format(source, file, file_format)
        total, columns = _survey(read_records(file, file_format), display_name(source))
        prompts = Template(template, columns, "--template")
        predictions = Template(prediction, columns, "--prediction") if prediction else None
        runner = headlong.load(model, **loading)._runner
        runner.builder.options(options)

        def prepare(record: Record) -> "Task | HeadlongError":
            if record.problem is not None:
                return HeadlongError(record.problem)
            try:
                predicted = predictions and predictions.fill(record.columns)
                given = options | {"prediction": predicted}
                with _warnings_about(record.line):
                    return runner.prepare(prompts.fill(record.columns), given)
            except HeadlongError as error:
                return error

        records, ahead = tee(read_records(file, file_format))
        outcomes = runner.in_order(map(prepare, ahead), batch_size)
        with _open_output(output, overwrite) as out:
            failed = _write_rows(zip(records, outcomes, strict=True), total, out)
    if failed:
        raise typer.Exit(1)


@contextmanager
def _warnings_about(line: int) -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    for warning in caught:
        report(f"Warning for line {line}: {warning.message}")


def _survey(records: Iterable[Record], name: str) -> tuple[int, set[str]]:
    total, columns = 0, set[str]()
    first = None
    for record in records:
        first = first or record
        total += 1
        columns.update(record.columns)
    if first is None:
        raise HeadlongError(f"{name} has no rows.")
    if not columns:
        raise HeadlongError(
            f"{name} has no usable row. Line {first.line}: {first.problem or 'Empty.'}"
        )
    return total, columns


def _check_output(output: Path | None, source: str, overwrite: bool) -> None:
    if output is None:
        return
    if output.is_dir() or not output.parent.is_dir():
        raise HeadlongError(f"Cannot write {output}: name a file in a folder that exists.")
    if not output.is_file():
        return
    if source == STANDARD_INPUT:
        is_input = os.path.samestat(output.stat(), os.fstat(sys.stdin.fileno()))
    else:
        is_input = Path(source).exists() and output.samefile(source)
    if is_input:
        raise HeadlongError(f"{output} is the input. Name another file for the output.")
    if not overwrite:
        raise HeadlongError(f"{output} exists. Name another file, or pass --overwrite.")


@contextmanager
def _open_output(output: Path | None, overwrite: bool) -> Iterator[TextIO]:
    if output is None:
        yield sys.stdout
        return
    # A device or a pipe, such as /dev/null, exists and is not replaced by writing to it.
    exclusive = not overwrite and (output.is_file() or not output.exists())
    try:
        with output.open("x" if exclusive else "w", encoding="utf-8") as file:
            yield file
    except OSError as error:
        raise HeadlongError(f"Cannot write {output}: {error.strerror}.") from None


def _write_rows(
    rows: Iterable[tuple[Record, Result | HeadlongError]], total: int, out: TextIO
) -> int:
    """Returns how many failed."""
    started = time.perf_counter()
    failed = cut_off = tokens = passes = 0
    with _progress_bar(total, hidden=out.isatty()) as advance:
        for record, outcome in rows:
            out.write(json_line(result_row(record, outcome)))
            out.flush()
            if isinstance(outcome, Result):
                tokens += len(outcome.token_ids)
                passes += outcome.stats.passes
                cut_off += outcome.finish_reason == "length"
            else:
                failed += 1
                report(f"Line {record.line}: {outcome}")
            advance()
    report(
        f"{total - failed} of {total} rows: {speed(tokens, time.perf_counter() - started, passes)}"
    )
    if cut_off:
        report(f"{cut_off} of the answers were cut off at their token limit: see --max-new-tokens.")
    return failed


@contextmanager
def _progress_bar(total: int, hidden: bool) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    with Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=2,
        redirect_stdout=False,
        disable=hidden or not sys.stderr.isatty(),
    ) as progress:
        bar = progress.add_task("", total=total)
        yield lambda: progress.advance(bar)
