"""A run's output file, with a bookmark (NAME.resume) beside it while the run is unfinished.

The bookmark says how much of the file is synced to disk. The rest is cut off, and answered again.
"""

import fcntl
import hashlib
import io
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from headlong.checkpoint.config import Config
from headlong.core import checks
from headlong.core.atomic import is_at_path, replace_file
from headlong.core.errors import HeadlongError
from headlong.core.result import Result
from headlong.files.compression import DAMAGE
from headlong.files.records import Record
from headlong.files.results import Ending, ResultLayout
from headlong.files.sources import version_of

FORMAT, FORMAT_VERSION = "headlong-run", 2
_SYNC_SECONDS = 1.0
_BLOCK_BYTES = 2**20
_OPENING_BYTES = 256


@dataclass(frozen=True)
class RowCounts:
    rows: int = 0
    failed: int = 0
    cut_off: int = 0

    def plus(self, ending: Ending) -> "RowCounts":
        return RowCounts(self.rows + 1, self.failed + ending.failed, self.cut_off + ending.cut_off)


class _ChangedError(HeadlongError):
    """Another program has written, replaced or removed the output."""


def bookmark_of(output: Path) -> Path:
    """Beside the file itself, if `output` is a link such as /dev/stdout."""
    return Path(f"{os.path.realpath(output)}.resume")


def _backup_of(output: Path) -> Path:
    """Where the rows go if another program replaces or removes the output."""
    return Path(f"{bookmark_of(output)}.rows")


class ResumableOutput:
    def __init__(
        self, path: Path, file: BinaryIO, run: Mapping[str, object], layout: ResultLayout
    ) -> None:
        self._path, self._file, self._run, self._layout = path, file, run, layout
        self.tally = RowCounts()
        # Rows compress badly one by one, so they wait for the next sync.
        self._waiting = bytearray()
        # The file's rows, size and hash. They are one value, so that Ctrl-C cannot part them.
        self._stored = RowCounts(), 0, hashlib.sha256()
        # The file's first bytes, noted before they are written. They tell it from another file
        # while none of it is synced.
        self._opening = b""
        self._version = version_of(str(path))
        self._synced_at = 0.0

    def write(self, record: Record, outcome: Result | HeadlongError) -> None:
        self._waiting += self._layout.row(record, outcome, not self.tally.rows)
        self.tally = self.tally.plus(Ending.of(outcome))
        due = time.monotonic() > self._synced_at + _SYNC_SECONDS
        if due or self._layout.codec is None:
            self._store()
        if due:
            self.sync()

    def finish(self) -> None:
        self._store()
        os.fsync(self._file.fileno())
        self._check_unchanged()

    def stop(self, changed: bool) -> None:
        """Leaves all that the next try needs."""
        with suppress(OSError, _ChangedError):
            self._store()
        moved = not is_at_path(self._file, self._path)
        self.sync(changed or moved)
        if moved:
            mode = os.fstat(self._file.fileno()).st_mode & 0o777
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with os.fdopen(os.open(_backup_of(self._path), flags, mode), "wb") as backup:
                self._file.seek(0)
                shutil.copyfileobj(self._file, backup)

    def sync(self, changed: bool = False) -> None:
        os.fsync(self._file.fileno())
        tally, size, digest = self._stored
        bookmark = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "run": self._run,
            "rows": tally.rows,
            "failed": tally.failed,
            "bytes": size,
            "sha256": digest.hexdigest(),
            "opening": self._opening.hex(),
            "changed": changed,
        }
        replace_file(bookmark_of(self._path), json.dumps(bookmark, indent=2).encode())
        self._synced_at = time.monotonic()

    def resume(self, bookmark: Config, records: Iterator[Record]) -> bool:
        """Returns False if the file does not hold this run's rows."""
        # What the user saved while the run went on is theirs, and nothing of it is cut off.
        if bookmark.values.get("changed") is not True and not self._cut_to(bookmark):
            return False
        tally, last = RowCounts(), ""

        def lines() -> Iterator[str]:
            nonlocal last
            for line in self._lines():
                yield (last := line)

        try:
            for line, ending in self._layout.read_back(lines()):
                if (record := next(records, None)) is None or record.line != line:
                    return False
                tally = tally.plus(ending)
        except (ValueError, RecursionError, *DAMAGE):
            return False
        size = self._file.seek(0, os.SEEK_END) if tally.rows else self._file.truncate(0)
        # Some editors drop the last line end.
        self._waiting += b"\n" * (tally.rows > 0 and not last.endswith(("\r", "\n")))
        self.tally, self._stored = tally, (tally, size, self._hash(size))
        self._opening = os.pread(self._file.fileno(), _OPENING_BYTES, 0)
        self._version = version_of(str(self._path))
        self._store()
        return True

    def _cut_to(self, bookmark: Config) -> bool:
        size = checks.integer(
            f"bytes in {bookmark.where}", bookmark.values.get("bytes"), high=2**63
        )
        opening = os.pread(self._file.fileno(), _OPENING_BYTES, 0).hex()
        noted = bookmark.text("opening")
        starts_alike = noted.startswith(opening) or (noted and opening.startswith(noted))
        if self._hash(size).hexdigest() != bookmark.text("sha256") or not starts_alike:
            return False
        self._file.truncate(size)
        return True

    def _lines(self) -> Iterator[str]:
        if not self._file.seek(0, os.SEEK_END):
            return
        self._file.seek(0)
        with os.fdopen(self._file.fileno(), "rb", closefd=False) as file:
            plain = self._layout.codec.open(file, "rb") if self._layout.codec else file
            yield from io.TextIOWrapper(plain, "utf-8-sig", newline="")

    def _store(self) -> None:
        if not self._waiting:
            return
        if version_of(str(self._path)) != self._version:
            self._check_unchanged()
        codec, (_, size, digest) = self._layout.codec, self._stored
        # Taken first, so that after an interrupt no row is written twice.
        content, self._waiting = bytes(self._waiting), bytearray()
        content = codec.compress(content) if codec else content
        if not size:
            self._opening = content[:_OPENING_BYTES]
            self.sync()
        self._file.seek(size)
        view = memoryview(content)
        while view:
            view = view[self._file.write(view) :]
        (digest := digest.copy()).update(content)
        self._stored = self.tally, size + len(content), digest
        # That of our own file, so that one which has just taken its place is noticed next time.
        self._version = version_of(self._file.fileno())

    def _check_unchanged(self) -> None:
        _, size, digest = self._stored
        if (
            not is_at_path(self._file, self._path)
            or self._hash(size + 1).digest() != digest.digest()
        ):
            raise _ChangedError(
                f"Another program changed {self._path} during the run. Close the file there, and "
                "repeat the command to resume."
            )

    def _hash(self, size: int) -> "hashlib._Hash":
        self._file.seek(0)
        digest = hashlib.sha256()
        while block := self._file.read(min(size, _BLOCK_BYTES)):
            digest.update(block)
            size -= len(block)
        return digest


def read_bookmark(output: Path, run: Mapping[str, object], overwrite: bool) -> Config | None:
    """That of an unfinished try at the same run, which is resumed even with `overwrite`."""
    if not (path := bookmark_of(output)).exists():
        return None
    try:
        bookmark = Config.read(path)
    except HeadlongError:
        bookmark = Config({}, str(path))
    if bookmark.values.get("format") != FORMAT:
        raise HeadlongError(f"The run needs the name {path} for itself. Name another output.")
    earlier = bookmark.section("run").values
    changed = [name for name in {**earlier, **run} if earlier.get(name) != run.get(name)]
    later = bookmark.size("format_version") > FORMAT_VERSION
    if not output.is_file():
        return bookmark if _backup_of(output).is_file() and not (later or changed) else None
    if overwrite and (later or changed):
        return None
    if later:
        raise HeadlongError(f"A later release of Headlong started the run in {output}.")
    if changed:
        raise HeadlongError(
            f"{output} is from an unfinished run that differs in: {', '.join(changed)}. Repeat its "
            "command to resume it, name another file, or pass --overwrite."
        )
    return bookmark


@contextmanager
def open_output(
    path: Path,
    run: Mapping[str, object],
    overwrite: bool,
    layout: ResultLayout,
    records: Callable[[], Iterator[Record]],
) -> Iterator[ResumableOutput]:
    """`run` holds, as JSON would, all that must be the same for a run to be resumed."""
    bookmark, backup = read_bookmark(path, run, overwrite), _backup_of(path)
    was_unfinished = bookmark_of(path).exists()
    if bookmark and not path.exists():
        backup.replace(os.path.realpath(path))
    # Version 1 wrote plain JSON Lines under a name such as out.csv.gz. Such a run ends as it began.
    if bookmark and bookmark.text("opening").startswith(b"{".hex()):
        layout = ResultLayout(layout.columns)
    flags = os.O_RDWR | os.O_CREAT | (0 if overwrite or bookmark else os.O_EXCL)
    # Unbuffered, so that after a failure nothing is left to be written at the wrong place.
    with os.fdopen(os.open(path, flags, 0o666), "r+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HeadlongError(f"Another run is writing {path}.") from None
        output = ResumableOutput(path, file, run, layout)
        if bookmark is None or not output.resume(bookmark, records()):
            if bookmark and not overwrite:
                way = "Move it away to resume" if backup.is_file() else "Name another file"
                raise HeadlongError(
                    f"{path} has changed since its run stopped. {way}, or pass --overwrite."
                )
            file.truncate(0)
        output.sync()
        if was_unfinished:
            backup.unlink(missing_ok=True)
        try:
            yield output
            output.finish()
        except BaseException as error:
            with suppress(OSError):
                output.stop(isinstance(error, _ChangedError))
            raise
        bookmark_of(path).unlink(missing_ok=True)
