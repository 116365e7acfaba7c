"""`headlong run`: an answer for each row of a file."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice, tee
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, TypeAlias

import typer

from headlong.cli import flags
from headlong.cli.inputs import Inputs, open_inputs
from headlong.cli.terminal import progress_bar, report, speed
from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.core.options import DEFAULT_BATCH_SIZE, SPEED_ONLY, tagged
from headlong.core.result import Result
from headlong.files.encoding import display_name
from headlong.files.outputs import check_output, check_unchanged, trace_path
from headlong.files.records import Record
from headlong.files.results import Ending, ResultLayout
from headlong.files.resuming import (
    ResumableOutput,
    RowCounts,
    bookmark_of,
    open_output,
    read_bookmark,
)
from headlong.files.sources import version_of

if TYPE_CHECKING:
    from headlong.api.rows import Answered, Asked

# Answers this many rows, in their order.
Answerer: TypeAlias = "Callable[[Iterable[Asked], int], Iterator[Answered]]"


@flags.with_shared()
def run(
    model: flags.ModelName,
    source: flags.Source,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .jsonl, .csv, .tsv or .xlsx file; text may be .gz."),
    ] = None,
    template: flags.PromptTemplate = "{input}",
    prediction: flags.PredictionTemplate = None,
    batch_size: flags.BatchSize = DEFAULT_BATCH_SIZE,
    file_format: flags.FileFormat = None,
    encoding: flags.Encoding = None,
    overwrite: flags.Overwrite = False,
    ray: flags.Ray = None,
    trace: flags.Trace = None,
    **shared: Any,
) -> None:
    """Answer each row of a file. With -o, repeat the command to resume it."""
    loading, options = flags.split(shared)
    checks.integer("--batch-size", batch_size, low=1)
    output = None if output == Path("-") else output
    if trace_path(trace) and ray is not None:
        raise HeadlongError("Workers keep no trace: give --trace or --ray, not both.")
    if trace and output and trace.resolve() == output.resolve():
        raise HeadlongError("The trace and the output need a file each.")
    workbook = output if output and output.suffix.lower() == ".xlsx" else None
    if workbook:
        # A workbook cannot grow row by row, so the rows wait in JSON Lines.
        check_output(workbook, source, overwrite)
        output, replaced = Path(f"{workbook}.unfinished.jsonl"), version_of(str(workbook))
    check_output(output, source, overwrite or (output is not None and bookmark_of(output).exists()))
    with open_inputs(source, file_format, encoding, template, prediction) as inputs:
        layout, version = ResultLayout.of(output, inputs.columns), version_of(source)
        if (layout.delimiter or workbook) and "tools" in options:
            raise HeadlongError("A table has no place for tool calls. Write JSON Lines.")
        if workbook:
            from headlong.files.workbook_output import check_fits, write_workbook

            check_fits(inputs.records())
        given = {"model": model, "input": inputs.digest, "template": template}
        given |= _adapter_of(loading.get("lora", model)) | _gguf_of(model)
        identity = _identity(given | {"prediction": prediction} | loading | options)
        if output is not None:
            read_bookmark(output, identity, overwrite)
        answering = _answerer(model, loading, options, batch_size, ray, trace)
        with answering as answer, _open_sink(output, identity, overwrite, layout, inputs) as sink:
            if done := sink.tally.rows:
                report(f"Resuming after {done} rows, of which {sink.tally.failed} failed.")
            records, ahead = tee(islice(inputs.records(), done, None))
            answers = answer((_asked(inputs, row, options) for row in ahead), inputs.total - done)
            pace = _write_rows(zip(records, answers, strict=True), inputs.total, sink)
            # Inside the block, so that a failure here leaves the run resumable.
            if workbook and output and isinstance(sink, ResumableOutput):
                sink.finish()
                check_unchanged(workbook, replaced)
                write_workbook(workbook, output, layout, inputs.records)
    if workbook and output:
        output.unlink()
    report(f"{sink.tally.rows - sink.tally.failed} of {inputs.total} rows: {pace}")
    if cut_off := sink.tally.cut_off:
        report(f"{cut_off} of the answers were cut off at their token limit: see --max-new-tokens.")
    if version_of(source) != version:
        report(f"{display_name(source)} has changed. These are its rows from the start of the run.")
    if sink.tally.failed:
        raise typer.Exit(1)


@contextmanager
def _answerer(
    model: str,
    loading: dict[str, Any],
    options: dict[str, Any],
    batch_size: int,
    ray: str | None,
    trace: Path | None,
) -> Iterator[Answerer]:
    if ray is None:
        from headlong.api.rows import answer_rows
        from headlong.api.traces import tracing

        with tracing(flags.load_runner(model, loading), trace) as runner:
            runner.builder.options(options)
            yield lambda rows, _: answer_rows(runner, rows, batch_size)
    else:
        from headlong.cluster.connection import connected, plan_workers

        with connected(ray):
            from headlong.cluster.rows import answer_on_ray

            workers = plan_workers(model, loading)
            yield lambda rows, total: answer_on_ray(workers, options, rows, batch_size, total)


def _asked(inputs: Inputs, record: Record, options: dict[str, Any]) -> "Asked":
    try:
        return inputs.request(record, options)
    except HeadlongError as error:
        return error


def _adapter_of(name: str) -> dict[str, str]:
    """What is on the hub is known by its name, as a model is. A folder may be written anew."""
    from headlong.checkpoint.files import Folder
    from headlong.checkpoint.opening import adapter_digest

    digest = adapter_digest(Folder(Path(os.path.expanduser(name))))  # noqa: PTH111 (never raises)
    return {"adapter": digest} if digest else {}


def _gguf_of(name: str) -> dict[str, str]:
    """A file may be written anew, and Ollama moves a name with every `pull` or `create`."""
    from headlong.checkpoint.files import gguf_digest

    return {"weights": digest} if (digest := gguf_digest(name)) else {}


def _identity(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that a resumed run must share: all but those that change only the speed."""
    exact = settings.get("verifier", "exact") == "exact"
    ignored = set(tagged(flags.SHARED, SPEED_ONLY)) if exact else {"threads"}
    if str(settings.get("search")).startswith("superposed"):
        ignored.discard("corpus")
    identity: dict[str, Any] = json.loads(json.dumps(settings))
    return {name: value for name, value in identity.items() if name not in ignored}


class _Stream:
    """Standard output, a pipe or a device, which cannot be resumed."""

    def __init__(self, file: BinaryIO, layout: ResultLayout) -> None:
        self.file, self.tally, self._layout = file, RowCounts(), layout
        self._had_name = _has_name(file)

    def write(self, record: Record, outcome: Result | HeadlongError) -> None:
        self.file.write(self._layout.row(record, outcome, not self.tally.rows))
        self.file.flush()
        if self._had_name and not _has_name(self.file):
            raise HeadlongError(
                "The file that standard output goes to was replaced or removed during the run. "
                "With -o, such a run can be resumed."
            )
        self.tally = self.tally.plus(Ending.of(outcome))


def _has_name(file: BinaryIO) -> bool:
    try:
        return os.fstat(file.fileno()).st_nlink > 0
    except OSError:
        return False


@contextmanager
def _open_sink(
    output: Path | None,
    identity: dict[str, Any],
    overwrite: bool,
    layout: ResultLayout,
    inputs: Inputs,
) -> Iterator[ResumableOutput | _Stream]:
    if output is None:
        yield _Stream(sys.stdout.buffer, layout)
        return
    try:
        if output.exists() and not output.is_file():
            with (
                output.open("wb") as pipe,
                layout.codec.open(pipe, "wb") if layout.codec else nullcontext(pipe) as file,
            ):
                yield _Stream(file, layout)
        else:
            with open_output(output, identity, overwrite, layout, inputs.records) as resumable:
                yield resumable
    except OSError as error:
        resume = " Mend that, and repeat the command to resume." * bookmark_of(output).exists()
        raise HeadlongError(f"Cannot write {output}: {error.strerror}.{resume}") from None


def _write_rows(
    rows: Iterable[tuple[Record, "Answered"]], total: int, sink: ResumableOutput | _Stream
) -> str:
    """Returns a summary of the speed."""
    started = time.perf_counter()
    tokens = passes = 0
    on_screen = isinstance(sink, _Stream) and sink.file.isatty()
    with progress_bar(total - sink.tally.rows, hidden=on_screen) as advance:
        for record, (outcome, notices) in rows:
            for notice in notices:
                report(f"Warning for line {record.line}: {notice}")
            sink.write(record, outcome)
            if isinstance(outcome, Result):
                tokens += len(outcome.token_ids)
                passes += outcome.stats.passes
            else:
                report(f"Line {record.line}: {outcome}")
            advance()
    return speed(tokens, time.perf_counter() - started, passes)
