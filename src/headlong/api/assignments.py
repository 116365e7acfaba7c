"""Opens a document in its format, and finds which of its parts are to be edited."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.editing.formats.base import Format, Purpose
from headlong.editing.formats.kinds import KINDS, TABLES, kind_of, open_format
from headlong.editing.selection import Selection, lines_that_differ, lines_that_match
from headlong.files.document import Document
from headlong.files.encoding import STANDARD_INPUT, display_name
from headlong.files.project import Projects, ProjectSettings
from headlong.files.revisions import document_at


@contextmanager
def naming(document: Document) -> Iterator[None]:
    try:
        yield
    except HeadlongError as error:
        raise HeadlongError(f"{display_name(document.path)}: {error}") from None


def kind_for(document: Document, kind: object, prose_only: bool) -> str:
    """Of a source file, only the comments are prose."""
    if kind is None:
        named = kind_of(document.path, document.text)
        return "comments" if named == "source" and prose_only else named
    if checks.choice("kind", kind, KINDS) == "source" and prose_only:
        raise HeadlongError("The kind source needs an instruction, since presets are for prose.")
    return str(kind)


def column_names(columns: object) -> list[str]:
    names = [columns] if isinstance(columns, str) else columns or []
    return [checks.text("Each column", one) for one in checks.items("columns", names, "a list")]


def opened_as(document: Document, kind: str, purpose: Purpose) -> Format:
    """Reads it at once, so that a file that is refused costs no model."""
    with naming(document):
        opened = open_format(document, kind, purpose)
        _ = opened.blocks
    return opened


@dataclass(frozen=True)
class EditScope:
    """What is asked of every document of one call."""

    prose_only: bool
    kind: object = None
    lines: object = None
    columns: Sequence[str] = ()
    since: object = None
    projects: Projects = field(default_factory=Projects)

    def selection(self, document: Document, is_file: bool = True) -> Selection:
        kind = kind_for(document, self.kind, self.prose_only)
        opened = opened_as(document, kind, Purpose(self.columns if kind in TABLES else ()))
        folder = Path() if document.path == STANDARD_INPUT else Path(document.path).parent
        settings = self.projects.of(folder) if is_file else ProjectSettings()
        changed = None
        if self.since is not None:
            with naming(document):
                if kind == "source" or not is_file:
                    raise HeadlongError("since is for the prose of a file.")
                changed = lines_that_differ(self._earlier(opened, kind), opened)
        ignored = lines_that_match(opened, settings.lines * (kind != "source"))
        return Selection(opened, self._span(opened), changed, ignored, settings.words)

    def _earlier(self, opened: Format, kind: str) -> Format | None:
        if earlier := document_at(opened.document, self.since):
            # What could not be read then, such as a pointer of git-lfs, is all new.
            with suppress(HeadlongError):
                return open_format(earlier, kind, opened.purpose)
        return None

    def _span(self, opened: Format) -> tuple[int, int] | None:
        if self.lines is None:
            return None
        if len(pair := checks.items("lines", self.lines, "a first and a last line")) != 2:
            raise checks.refuse("lines", "a first and a last line", self.lines)
        name, starts = display_name(opened.document.path), opened.line_starts
        if opened.document.archive is not None:
            raise HeadlongError(f"{name} has no lines to choose from.")
        first = checks.integer(f"The first line to edit in {name}", pair[0], 1, len(starts) - 1)
        last = checks.integer("The last line to edit", pair[1], low=first)
        return starts[first - 1], starts[min(last, len(starts) - 1)]
