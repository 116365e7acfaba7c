"""`headlong translate`: a document, or the columns of a table, in another language."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from headlong.cli import flags
from headlong.cli.terminal import harmless, progress_bar, report
from headlong.core import checks
from headlong.core.errors import HeadlongError, brief
from headlong.core.options import DEFAULT_BATCH_SIZE, NO_EDIT
from headlong.editing.result import DEFAULT_MARK
from headlong.files.document import read_document
from headlong.files.encoding import display_name
from headlong.files.outputs import check_output, trace_path


@flags.with_shared(NO_EDIT)
def translate(
    model: flags.ModelName,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A document or a table; - for standard input.")
    ],
    target_language: Annotated[
        str, typer.Option(help="A code such as de or pt-BR, or a name in English.")
    ],
    source_language: Annotated[str | None, typer.Option(help="By default, detected.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The translation, in the same format.")
    ] = None,
    overwrite: flags.Overwrite = False,
    columns: flags.Columns = None,
    prediction: Annotated[
        Path | None,
        typer.Option(help="An earlier translation, to draft from; by default, the old output."),
    ] = None,
    mark: Annotated[
        str, typer.Option(help="What to put before a sentence that was not translated.")
    ] = DEFAULT_MARK,
    json: flags.EditJson = False,
    kind: flags.DocumentKind = None,
    batch_size: flags.BatchSize = DEFAULT_BATCH_SIZE,
    encoding: flags.Encoding = None,
    trace: flags.Trace = None,
    **shared: Any,
) -> None:
    """Translate a file, and keep its format. With -o, repeat the command to resume it."""
    from headlong.api.traces import tracing
    from headlong.api.translation_job import TranslationJob
    from headlong.cli.edit_reports import as_json, place_of

    loading, options = flags.split(shared)
    checks.integer("--batch-size", batch_size, low=1)
    output, name = None if output == Path("-") else output, display_name(file)
    if trace_path(trace) and output and trace and trace.resolve() == output.resolve():
        raise HeadlongError("The trace and the output need a file each.")
    document = read_document(file, encoding)
    if output is None:
        check_output(None, file, overwrite)
        if json or (document.archive and sys.stdout.isatty()):
            raise HeadlongError("Name a file for the translation with -o.")
    job = TranslationJob.of(
        document,
        target_language=target_language,
        source_language=source_language,
        kind=kind,
        columns=columns,
        output=output,
        overwrite=overwrite,
        prediction=prediction,
        mark=mark,
    )
    with tracing(flags.load_runner(model, loading), trace) as runner, ExitStack() as bars:
        done = job.run(runner, options, batch_size, lambda n: bars.enter_context(progress_bar(n)))
    if json:
        print(as_json(file, done), end="")
    elif output is None and sys.stdout.isatty():
        print(harmless(done.text, sys.stdout), end="")
    elif output is None:
        sys.stdout.buffer.write(done.content)
    sys.stdout.flush()
    for one in done.skipped:
        answer = f" It was: {brief(one.answer)}" * bool(one.answer.strip())
        report(f"{place_of(name, one)}: Not translated. {one.reason}{answer}")
    good = done.pieces - len(done.skipped)
    report(f"{name}: {good} of {done.pieces} sentences translated, in {done.stats.seconds:.1f} s")
    if done.skipped or not done.pieces:
        raise typer.Exit(1)
