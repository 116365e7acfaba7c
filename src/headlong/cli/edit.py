"""`headlong edit`: proofread or rewrite documents and source files."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headlong.cli import flags
from headlong.cli.terminal import progress_bar, report
from headlong.core import checks
from headlong.core.errors import HeadlongError, brief
from headlong.core.options import DEFAULT_BATCH_SIZE, NO_EDIT
from headlong.editing.briefs import PRESETS, choose_brief
from headlong.editing.formats.kinds import TABLES, kind_of, language_of
from headlong.editing.result import Edit
from headlong.files.document import read_document
from headlong.files.encoding import STANDARD_INPUT, display_name
from headlong.files.outputs import trace_path

if TYPE_CHECKING:
    from headlong.api.assignments import EditScope
    from headlong.editing.selection import Selection

_LINES = re.compile(r"([0-9]{1,9})(?:([-:,])([0-9]{1,9})?)?")
_LEGAL_TEXT = re.compile(r"(?i:licen[cs]e|copying|notice)(?:[-.][A-Z0-9][\w.-]*)?")
_NO_PROGRAMS = ("", "json", "diff")


@flags.with_shared(NO_EDIT)
def edit(
    model: flags.ModelName,
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Documents, code or folders; - for standard input."),
    ],
    instruction: Annotated[
        str | None, typer.Option("--instruction", "-i", help="How to change the text.")
    ] = None,
    preset: Annotated[
        str | None,
        typer.Option(help=f"In place of an instruction: {' (the default) or '.join(PRESETS)}."),
    ] = None,
    write: Annotated[bool, typer.Option("--write", "-w", help="Edit in place.")] = False,
    interactive: Annotated[
        bool, typer.Option("--interactive", help="Ask about each change, and write those taken.")
    ] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Print a patch for git apply.")] = False,
    json: flags.EditJson = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 if any text would change or was skipped.")
    ] = False,
    min_similarity: Annotated[
        float | None, typer.Option(help="Reject a rewrite less like its original: 0 to 1.")
    ] = None,
    lines: Annotated[
        str | None,
        typer.Option(help="Edit only these lines, as in 10-40.", rich_help_panel=flags.READING),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="REVISION",
            help="Edit only the lines changed since this revision of git.",
            rich_help_panel=flags.READING,
        ),
    ] = None,
    columns: flags.Columns = None,
    kind: flags.DocumentKind = None,
    batch_size: flags.BatchSize = DEFAULT_BATCH_SIZE,
    encoding: flags.Encoding = None,
    trace: flags.Trace = None,
    **shared: Any,
) -> None:
    """Proofread or rewrite files, and show what changes."""
    from headlong.api.assignments import EditScope
    from headlong.api.editor import Editor
    from headlong.api.traces import tracing
    from headlong.cli.review import InteractiveReview

    loading, options = flags.split(shared)
    checks.integer("--batch-size", batch_size, low=1)
    if STANDARD_INPUT in files and write and (diff or json or len(files) > 1):
        raise HeadlongError("--write prints the text of standard input, so nothing else can print.")
    if STANDARD_INPUT in files and interactive:
        raise HeadlongError("--interactive reads your answers from standard input. Name a file.")
    if diff and json:
        raise HeadlongError("Give --diff or --json, not both.")
    trace_path(trace)
    task = choose_brief(instruction, preset, min_similarity)
    scope = EditScope(task.for_prose_only, kind, _line_range(lines), columns or (), since)
    session = _EditSession(write or interactive, diff, json, check, shows=not interactive)
    selections = session.open(files, scope, encoding)
    # With no line to edit, no model is needed.
    if not any(one.changed_lines != set() for one in selections):
        raise typer.Exit(session.status)

    review = InteractiveReview() if interactive else None
    with tracing(flags.load_runner(model, loading), trace) as runner:
        editor, plans = Editor(runner, task, options), []
        for selection in selections:
            with session.reporting_errors(selection.opened.document.path):
                plans.append(editor.plan(selection))
        total = sum(len(plan.pieces) for plan in plans)
        with (
            progress_bar(total, hidden=interactive) as advance,
            closing(editor.edit(plans, batch_size, advance, review)) as edits,
        ):
            for plan, done in zip(plans, edits, strict=True):
                session.finish(plan.selection, done, named=files)
                if review and review.has_quit:
                    break
    raise typer.Exit(session.status)


@dataclass
class _EditSession:
    write: bool
    diff: bool
    json: bool
    check: bool
    shows: bool
    status: int = 0

    @contextmanager
    def reporting_errors(self, path: str) -> Iterator[None]:
        """One file's error does not stop the others."""
        from headlong.cli.edit_reports import error_as_json

        try:
            yield
        except HeadlongError as error:
            report(f"Error: {error}")
            if self.json:
                print(error_as_json(path, error), end="", flush=True)
            self.status = 2

    def open(
        self, files: Sequence[str], scope: "EditScope", encoding: str | None
    ) -> list["Selection"]:
        distinct: dict[str, str] = {}
        for name in files:
            with self.reporting_errors(name):
                for path in _documents_in(name, scope) if os.path.isdir(name) else [name]:  # noqa: PTH112
                    distinct.setdefault(os.path.realpath(path), path)
        selections = []
        for path in distinct.values():
            with self.reporting_errors(path):
                document = read_document(path, encoding)
                if self.diff and document.archive:
                    raise HeadlongError(f"{path} is no text, so no patch can change it.")
                if self.write and path != STANDARD_INPUT:
                    document.check_writable()
                selections.append(scope.selection(document))
        return selections

    def finish(self, selection: "Selection", done: Edit, named: Sequence[str]) -> None:
        from headlong.cli import edit_reports

        document = selection.opened.document
        name = display_name(document.path)
        if self.json:
            print(edit_reports.as_json(document.path, done), end="")
        elif self.diff or (self.write and document.path == STANDARD_INPUT):
            edit_reports.print_bytes(done.patch if self.diff else done.content)
        elif self.shows:
            edit_reports.print_changes(selection.opened, done)
        sys.stdout.flush()
        edit_reports.report_left_out(name, done)
        if not done.pieces:
            # In a folder, or among lines that were left out, nothing else is to be expected.
            partial = selection.changed_lines is not None or selection.ignored_lines
            if document.path in named and not partial:
                report(f"{name}: Nothing was examined, since no prose was found.")
                self.status = max(self.status, int(self.check))
            return
        failed = not done.changed and done.pieces == len(done.skipped)
        self.status = max(
            self.status, int(failed or (self.check and bool(done.skipped or done.changed)))
        )
        with self.reporting_errors(document.path):
            if self.write and done.changed and document.path != STANDARD_INPUT:
                document.write(done.content)
            changed = "written" if self.write else "changes proposed"
            used, seconds = done.pieces - len(done.skipped), done.stats.seconds
            verdict = changed if done.changed else "no changes"
            report(f"{name}: {verdict}; {used} of {done.pieces} pieces, in {seconds:.1f} s")


def _documents_in(folder: str, scope: "EditScope") -> list[str]:
    """Source files and tables only on request, and with a kind only the files of that kind."""
    from headlong.files.folders import files_in

    def is_wanted(path: PurePath) -> bool:
        kind = kind_of(str(path), "")
        if kind == "source":
            return (
                scope.kind in ("comments", "source") and language_of(str(path)) not in _NO_PROGRAMS
            )
        is_document = bool(path.suffix) and not _LEGAL_TEXT.fullmatch(path.stem)
        return (
            is_document
            and scope.kind in (None, kind)
            and (kind not in TABLES or bool(scope.columns))
        )

    if not (found := [one for one in files_in(folder, scope.projects) if is_wanted(PurePath(one))]):
        raise HeadlongError(f"{folder} holds no document to edit.")
    return found


def _line_range(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if (found := _LINES.fullmatch(text.strip())) is None:
        raise HeadlongError(f"--lines must be like 10-40, 10- or 10, not {brief(text)}.")
    first, dash, last = found.groups()
    return int(first), int(last or (checks.MAX_COUNT if dash else first))
