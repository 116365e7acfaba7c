"""What editing a document returns."""

from dataclasses import dataclass, field

from headlong.core.result import Stats


@dataclass(frozen=True, slots=True, kw_only=True)
class Skipped:
    """A part of the document that stays as it was, and why the model's answer was not used."""

    line: int
    text: str
    answer: str
    reason: str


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
    stats: Stats
    """The sums over all pieces; `seconds` is the time that the whole took."""

    @property
    def changed(self) -> bool:
        return self.text != self.original
