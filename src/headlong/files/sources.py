"""Opens an input as a private copy, which nothing can change and which can be read many times."""

import io
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from headlong.core.errors import HeadlongError, first_line
from headlong.files import compression
from headlong.files.encoding import (
    MAX_TEXT_BYTES,
    MAX_TEXT_LENGTH,
    REMEDY,
    STANDARD_INPUT,
    as_text,
    display_name,
)

_MAX_EXPANSION = 200
_BLOCK_BYTES = 2**20
_MAX_BYTES_IN_MEMORY = 2**22
ZIP_MAGIC = b"PK\x03\x04"
# A file with a password is wrapped in Office's older container.
OLE_MAGIC = b"\xd0\xcf\x11\xe0"
# Of an office document, packed or unpacked.
MAX_PACKAGE_BYTES = 2**28


def read_text(path: str, encoding: str | None = None) -> str:
    with open_text(path, MAX_TEXT_BYTES, encoding) as file:
        text = file.read(MAX_TEXT_LENGTH + 1)
    if len(text) > MAX_TEXT_LENGTH:
        raise HeadlongError(f"{display_name(path)} has more than {MAX_TEXT_LENGTH} characters.")
    return text.removeprefix("\N{BYTE ORDER MARK}")


@contextmanager
def open_text(
    path: str, max_bytes: int, encoding: str | None = None, remedy: str = REMEDY
) -> Iterator[io.TextIOWrapper]:
    with open_unpacked(path, max_bytes) as binary:
        yield as_text(binary, display_name(path), encoding, remedy)


@contextmanager
def open_unpacked(path: str, max_bytes: int = sys.maxsize) -> Iterator[BinaryIO]:
    name = display_name(path)
    with open_binary(path, max_bytes) as file:
        start, size = file.read(16), file.seek(0, os.SEEK_END)
        file.seek(0)
        if start.startswith(ZIP_MAGIC):
            raise HeadlongError(
                f"{name} is a zip archive or an office document. Unpack it, or save it as CSV."
            )
        if (codec := compression.codec_of(start)) is None:
            yield file
            return
        limit = min(max_bytes, max_unpacked_bytes(size))
        advice = " Unpack it first." * (limit < max_bytes)
        with _scratch_file() as unpacked:
            try:
                with codec.open(file, "rb") as packed:
                    fits = _copy(packed, unpacked, limit, name)
            except compression.DAMAGE as error:
                cause = first_line(error).rstrip(".")
                raise HeadlongError(f"Cannot unpack {name}: {cause}.") from None
            if not fits:
                raise HeadlongError(f"{name} unpacks to more than {limit >> 20} MiB.{advice}")
            yield unpacked


@contextmanager
def open_binary(path: str, max_bytes: int) -> Iterator[BinaryIO]:
    name = display_name(path)
    with _scratch_file() as copy:
        try:
            with ExitStack() as stack:
                before = version_of(path)
                source = (
                    sys.stdin.buffer
                    if path == STANDARD_INPUT
                    else stack.enter_context(Path(path).open("rb"))
                )
                fits = _copy(source, copy, max_bytes, name)
        except OSError as error:
            cause = error.strerror or first_line(error)
            raise HeadlongError(f"Cannot read {name}: {cause}.") from None
        if not fits:
            raise HeadlongError(f"{name} is larger than {max_bytes >> 20} MiB.")
        if version_of(path) != before:
            raise HeadlongError(f"{name} changed while it was read. Try again once it is complete.")
        yield copy


def max_unpacked_bytes(size: int) -> int:
    """What a compressed file of that size may hold. Real text shrinks far less."""
    return max(MAX_TEXT_BYTES, _MAX_EXPANSION * size)


def status_of(path: str | int) -> os.stat_result | None:
    """Of a path or a descriptor. None for all but an ordinary file."""
    with suppress(OSError, ValueError):
        status = os.stat(sys.stdin.fileno() if path == STANDARD_INPUT else path)  # noqa: PTH116
        return status if stat.S_ISREG(status.st_mode) else None
    return None


def version_of(path: str | int) -> tuple[int, ...] | None:
    """A value that changes whenever the file is written, replaced or removed."""
    status = status_of(path)
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else None


def _scratch_file() -> BinaryIO:
    return cast(BinaryIO, tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY))


def _copy(source: BinaryIO, copy: BinaryIO, max_bytes: int, name: str) -> bool:
    """Returns False as soon as there is too much."""
    while block := source.read(_BLOCK_BYTES):
        if copy.tell() + len(block) > max_bytes:
            return False
        try:
            copy.write(block)
            copy.flush()
        except OSError as error:
            # Closing tries that write again, and its error would hide this one.
            with suppress(OSError):
                copy.close()
            raise HeadlongError(
                f"Cannot keep a copy of {name} in {tempfile.gettempdir()}: {error.strerror}. Set "
                "TMPDIR to a folder with room for it."
            ) from None
    copy.seek(0)
    return True
