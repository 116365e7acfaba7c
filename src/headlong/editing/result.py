"""What editing or translating a document returns."""

from dataclasses import dataclass, field

from headlong.core.result import Stats

# Before a sentence that was not translated. No format reads it as markup.
DEFAULT_MARK = "(??)"


@dataclass(frozen=True, slots=True, kw_only=True)
class Skipped:
    """A part of the document that stays as it was, and why the model's answer was not used."""

    line: int
    text: str
    answer: str
    reason: str
    column: int = 1
    part: str = ""
    """In an office document: the cell, or a part such as the footnotes."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """Lines and columns are those of the original, and count characters from 1."""

    line: int
    column: int
    end_line: int
    end_column: int
    """That of the first character after `text`."""
    text: str
    replacement: str
    part: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Edit:
    text: str
    original: str
    patch: bytes
    """A unified diff in the file's own encoding, which `git apply` takes."""
    pieces: int
    skipped: list[Skipped]
    """One for each piece that got no usable answer, for all of it or for some of its sentences."""
    dropped: list[Skipped] = field(default_factory=list)
    """One for each change that proofreading left out, because it is no correction."""
    changes: list[Change] = field(default_factory=list)
    content: bytes = field(default=b"", repr=False)
    """The new file."""
    stats: Stats
    """The sums over all pieces; `seconds` is the time that the whole took."""

    @property
    def changed(self) -> bool:
        return self.text != self.original
