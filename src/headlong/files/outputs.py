"""Checks on a file that is to be written, made before the work that fills it."""

import os
import sys
from contextlib import suppress
from io import UnsupportedOperation
from pathlib import Path

from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.files.sources import status_of, version_of

_TRACE_TITLE = b"<title>Headlong trace</title>"


def check_output(output: Path | None, source: str, overwrite: bool) -> None:
    """Without an `output`, the results go to standard output."""
    if output is None:
        with suppress(UnsupportedOperation):
            if _is_input(sys.stdout.fileno(), source):
                raise HeadlongError("Standard output goes to the input. Send it to another file.")
        return
    _check_place(output)
    if not output.is_file():
        return
    if _is_input(str(output.absolute()), source):
        raise HeadlongError(f"{output} is the input. Name another file for the output.")
    if not overwrite:
        raise HeadlongError(f"{output} exists. Name another file, or pass --overwrite.")


def check_unchanged(output: Path, version: tuple[int, ...] | None) -> None:
    """For an output that is written at the end, of a job that resumes."""
    if version_of(str(output)) != version:
        raise HeadlongError(
            f"Another program has written {output}. Move it away, and repeat the command to resume."
        )


def trace_path(given: object) -> Path | None:
    """A trace replaces an earlier trace, and no other file."""
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike) or "\0" in os.fsdecode(given):
        raise checks.refuse("trace", "the path of an HTML file", given)
    _check_place(path := Path(given))
    if path.exists() and not (path.is_file() and _is_trace_or_empty(path)):
        raise HeadlongError(f"{path} exists, and is not a trace. Name another file.")
    return path


def _is_input(output: str | int, source: str) -> bool:
    written, read = status_of(output), status_of(source)
    return bool(written and read and os.path.samestat(written, read))


def _is_trace_or_empty(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    return not start or _TRACE_TITLE in start


def _check_place(output: Path) -> None:
    try:
        misplaced = output.is_dir() or not output.parent.is_dir()
    except OSError as error:
        raise HeadlongError(f"Cannot write {output}: {error.strerror}.") from None
    if misplaced:
        raise HeadlongError(f"Cannot write {output}: name a file in a folder that exists.")
