"""What editing a document returns."""

from dataclasses import dataclass

from headlong.core.result import Stats


@dataclass(frozen=True, slots=True, kw_only=True)
class Skipped:
    """A piece that stays as it was, because its answer could not be used."""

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
    stats: Stats
    """The sums over all pieces; `seconds` is the time that the whole took."""

    @property
    def changed(self) -> bool:
        return self.text != self.original
