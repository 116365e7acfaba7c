"""`headlong edit`: proofread or rewrite documents and source files."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from headlong.cli import flags
from headlong.cli.terminal import harmless, progress_bar, report
from headlong.core import checks
from headlong.core.errors import HeadlongError, brief
from headlong.core.options import DEFAULT_BATCH_SIZE, NO_EDIT
from headlong.editing.briefs import PRESETS, choose_brief
from headlong.editing.kinds import KINDS
from headlong.editing.result import Edit
from headlong.files.document import Document, read_document
from headlong.files.encoding import STANDARD_INPUT, display_name
from headlong.files.outputs import trace_path

_LINES = re.compile(r"([0-9]{1,9})(?:([-:,])([0-9]{1,9})?)?")


@flags.with_shared(NO_EDIT)
def edit(
    model: flags.ModelName,
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Text, Markdown or code; - for standard input."),
    ],
    instruction: Annotated[
        str | None, typer.Option("--instruction", "-i", help="How to change the text.")
    ] = None,
    preset: Annotated[
        str | None,
        typer.Option(help=f"In place of an instruction: {' (the default) or '.join(PRESETS)}."),
    ] = None,
    write: Annotated[bool, typer.Option("--write", "-w", help="Edit in place.")] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Print a patch for git apply.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 if any text would change or was skipped.")
    ] = False,
    lines: Annotated[str | None, typer.Option(help="Edit only these lines, as in 10-40.")] = None,
    kind: Annotated[
        str | None, typer.Option(help=f"{', '.join(KINDS)}; by default, from the file's name.")
    ] = None,
    min_similarity: Annotated[
        float | None, typer.Option(help="Reject a rewrite less like its original: 0 to 1.")
    ] = None,
    batch_size: flags.BatchSize = DEFAULT_BATCH_SIZE,
    encoding: flags.Encoding = None,
    trace: flags.Trace = None,
    **shared: Any,
) -> None:
    """Proofread or rewrite files, and show what changes."""
    from headlong.api.editor import Assignment, Editor
    from headlong.api.traces import tracing

    loading, options = flags.split(shared)
    checks.integer("--batch-size", batch_size, low=1)
    if STANDARD_INPUT in files and write and (diff or len(files) > 1):
        raise HeadlongError("--write prints the text of standard input, so nothing else can print.")
    trace_path(trace)
    task, span = choose_brief(instruction, preset, min_similarity), _line_range(lines)
    status = 0

    @contextmanager
    def reporting_errors() -> Iterator[None]:
        """One file's error does not stop the others."""
        nonlocal status
        try:
            yield
        except HeadlongError as error:
            report(f"Error: {error}")
            status = 2

    assignments, plans = [], []
    distinct: dict[str, str] = {}
    for path in files:
        distinct.setdefault(os.path.realpath(path), path)
    for path in distinct.values():
        with reporting_errors():
            document = read_document(path, encoding)
            if write and path != STANDARD_INPUT:
                document.check_writable()
            assignments.append(Assignment.of(document, task, kind, span))
    if not assignments:
        raise typer.Exit(status)

    with tracing(flags.load_runner(model, loading), trace) as runner:
        editor = Editor(runner, task, options)
        for assignment in assignments:
            with reporting_errors():
                plans.append((assignment.document, editor.plan(assignment)))
        with progress_bar(sum(len(pieces) for _, pieces in plans)) as advance:
            for (document, _), done in zip(
                plans, editor.edit(plans, batch_size, advance), strict=True
            ):
                _show(document, done, diff, write)
                failed = not done.changed and 0 < done.pieces == len(done.skipped)
                clean = done.pieces and not done.skipped and not done.changed
                status = max(status, failed or (check and not clean))
                with reporting_errors():
                    _finish(document, done, write)
    raise typer.Exit(int(status))


def _line_range(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if (found := _LINES.fullmatch(text.strip())) is None:
        raise HeadlongError(f"--lines must be like 10-40, 10- or 10, not {brief(text)}.")
    first, dash, last = found.groups()
    return int(first), int(last or (checks.MAX_COUNT if dash else first))


def _show(document: Document, done: Edit, diff: bool, write: bool) -> None:
    from headlong.cli.word_diff import word_diff

    if diff or (write and document.path == STANDARD_INPUT):
        content = done.patch if diff else document.encoded(done.text)
        if sys.stdout.isatty():
            print(harmless(content.decode(errors="replace"), sys.stdout), end="")
        else:
            sys.stdout.buffer.write(content)
    else:
        coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        name = display_name(document.path)
        for line in word_diff(name, done.original, done.text, sys.stdout, coloured):
            print(line)
    sys.stdout.flush()


def _finish(document: Document, done: Edit, write: bool) -> None:
    name = display_name(document.path)
    for piece in done.skipped:
        report(f"{name}:{piece.line}: Left as it was. {piece.reason}")
    for change in done.dropped:
        proposal = f"{brief(change.text)} to {brief(change.answer)}"
        report(f"{name}:{change.line}: Did not change {proposal}. {change.reason}")
    if not done.pieces:
        report(f"{name}: Nothing was examined, since no prose was found.")
        return
    if write and done.changed and document.path != STANDARD_INPUT:
        document.write(done.text)
    verdict = "no changes" if not done.changed else "written" if write else "changes proposed"
    used = done.pieces - len(done.skipped)
    report(f"{name}: {verdict}; {used} of {done.pieces} pieces, in {done.stats.seconds:.1f} s")
