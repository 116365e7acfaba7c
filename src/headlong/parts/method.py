"""What every method declares about itself."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar


class Role(StrEnum):
    DRAFTER = "drafter"
    VERIFIER = "verifier"


class Guarantee(StrEnum):
    SAME_TOKENS = "same tokens"
    SAME_DISTRIBUTION = "same distribution"
    CHANGES_OUTPUT = "changes the output"


@dataclass(frozen=True)
class Method:
    """A subclass is a frozen dataclass whose fields are the method's options."""

    name: ClassVar[str]
    role: ClassVar[Role]
    guarantee: ClassVar[Guarantee]
    summary: ClassVar[str]
    paper: ClassVar[str | None] = None


def count_option(default: int, low: int, high: int, description: str) -> int:
    return field(default=default, metadata={"low": low, "high": high, "description": description})
