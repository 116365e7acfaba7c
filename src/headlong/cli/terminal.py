"""Terminal output. Control characters from a file or a model are escaped."""

import os
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

import typer

from headlong.core.result import Chunk

if TYPE_CHECKING:
    from rich.progress import Progress

    from headlong.engine.scheduler import Scheduler

_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def harmless(text: str, stream: TextIO) -> str:
    """A pipe or a file gets the text as it is."""
    if not stream.isatty():
        return text
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def report(message: str, dim: bool = False, end: str = "\n") -> None:
    text = harmless(message, sys.stderr)
    styled = dim and sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    print(typer.style(text, dim=True) if styled else text, end=end, file=sys.stderr, flush=True)


def printed(chunks: Iterable[Chunk], show_drafts: bool) -> Iterator[Chunk]:
    """Reasoning goes to standard error, so that a pipe gets only the answer."""
    reasons = False
    for chunk in chunks:
        if chunk.reasoning:
            reasons = True
            report(chunk.reasoning, dim=True, end="")
        if reasons and (chunk.text or chunk.result):
            reasons = False
            report("\n")
        text = harmless(chunk.text, sys.stdout)
        coloured = show_drafts and chunk.from_draft and text
        print(typer.style(text, fg="green") if coloured else text, end="", flush=True)
        yield chunk


def with_prefill_progress(
    scheduler: "Scheduler", chunks: Iterable[Chunk]
) -> Generator[Chunk, None, None]:
    """On a terminal, a prompt that takes several passes has a line, until the answer starts."""
    shown = ""

    def show(text: str) -> None:
        nonlocal shown
        if text or shown:
            report("\r" + " " * len(shown) + "\r" + text, dim=True, end="")
        shown = text

    if sys.stderr.isatty():
        scheduler.on_prefill = lambda done, total: show(f"Prefill: {done:,} of {total:,} tokens")
    try:
        for chunk in chunks:
            show("")
            yield chunk
    finally:
        scheduler.on_prefill = lambda done, total: None
        show("")


def speed(tokens: int, seconds: float, passes: int) -> str:
    return (
        f"{tokens} tokens in {seconds:.2f} s ({tokens / max(seconds, 1e-9):.1f} a second), "
        f"{tokens / max(passes, 1):.1f} tokens a pass"
    )


@contextmanager
def progress_bar(total: int, hidden: bool = False) -> Iterator[Callable[[], None]]:
    with _progress(hidden) as progress:
        bar = progress.add_task("", total=total)
        yield lambda: progress.advance(bar)


class Meter:
    """A progress bar of seconds, above which results can be printed."""

    def __init__(self, progress: "Progress", seconds: float) -> None:
        self._progress, self._bar = progress, progress.add_task("", total=seconds)

    def show(self, seconds: float) -> None:
        self._progress.update(self._bar, completed=seconds)

    def print(self, text: str) -> None:
        self._progress.stop()
        print(harmless(text, sys.stdout), end="", flush=True)
        self._progress.start()


@contextmanager
def progress_meter(seconds: float) -> Iterator[Meter]:
    with _progress(transient=True) as progress:
        yield Meter(progress, seconds)


def _progress(hidden: bool = False, transient: bool = False) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    hidden = hidden or not sys.stderr.isatty()
    return Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True, quiet=hidden),
        refresh_per_second=2,
        redirect_stdout=False,
        transient=transient,
        disable=hidden,
    )
