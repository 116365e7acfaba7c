"""A GGUF file, or one part of a split one, which may still be on the hub."""

import errno
import mmap
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

from headlong.core.errors import HeadlongError


class GgufPart(ABC):
    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size

    @abstractmethod
    def read(self, start: int, stop: int) -> bytes:
        """Fetches no more than these bytes."""

    @abstractmethod
    def fetch(self) -> Path:
        """A local path to the whole file."""

    @cached_property
    def mapping(self) -> mmap.mmap:
        try:
            with self.fetch().open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except ValueError:  # An empty file cannot be mapped.
            raise self.damaged("it has changed since it was opened") from None
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError from None
            raise _unreadable(self.name, error) from None
        if len(mapping) != self.size:
            raise self.damaged("it has changed since it was opened")
        return mapping

    def damaged(self, cause: str) -> HeadlongError:
        return HeadlongError(
            f"Cannot read {self.name}: {cause}. If the file is damaged or incomplete, delete it "
            "and download it again."
        )


class LocalPart(GgufPart):
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        try:
            super().__init__(str(path), path.stat().st_size)
        except OSError as error:
            raise _unreadable(str(path), error) from None

    def read(self, start: int, stop: int) -> bytes:
        try:
            with self._path.open("rb") as file:
                file.seek(start)
                return file.read(stop - start)
        except OSError as error:
            raise _unreadable(self.name, error) from None

    def fetch(self) -> Path:
        return self._path


def _unreadable(name: str, error: OSError) -> HeadlongError:
    return HeadlongError(f"Cannot read {name}: {error.strerror}.")
