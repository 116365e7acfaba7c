"""What one run measures, and how much of it."""

from dataclasses import dataclass, field
from pathlib import Path


def _count(default: int, description: str) -> int:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True)
class Counts:
    """Each is an option of the command."""

    turns: int = _count(3, "runs of each contender, of which the fastest counts")
    tokens: int = _count(128, "tokens of the answer in plain decoding")
    prompt: int = _count(32, "tokens of the prompt in plain decoding")
    pass_turns: int = _count(31, "timings of each single pass, of which the median counts")
    rows: int = _count(64, "rows of the large pass; a random draft has up to twice as many")
    prefix: int = _count(300, "tokens before a single pass")
    requests: int = _count(1000, "the most requests of a workload that are replayed")
    cut: int = _count(1024, "the most tokens of a replayed prompt, draft or answer")
    cases: int = _count(1000, "random passes whose bits are compared")
    length: int = _count(560, "tokens of the longest text in those passes")
    read_mib: int = _count(4096, "MiB that are read to measure the bandwidth")


@dataclass(frozen=True)
class Settings:
    folder: Path
    backend: str
    device: str
    precision: str
    counts: Counts
