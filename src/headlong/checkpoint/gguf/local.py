"""GGUF files on disk."""

import os
from pathlib import Path

from headlong.checkpoint.gguf.choosing import choose, is_gguf, split_names
from headlong.checkpoint.gguf.header import MAGIC
from headlong.checkpoint.gguf.parts import GgufPart, LocalPart
from headlong.core.errors import HeadlongError


def is_gguf_file(path: Path) -> bool:
    """Ollama's blobs have no suffix."""
    if not os.path.isfile(path):  # noqa: PTH113 (it never raises)
        return False
    return is_gguf(path.name) or LocalPart(path).read(0, len(MAGIC)) == MAGIC


def gguf_names(folder: Path) -> list[str]:
    """Publishers give some quantizations a folder of their own."""
    paths = (
        path for pattern in ("*", "*/*") for path in folder.glob(f"{pattern}.[gG][gG][uU][fF]")
    )
    return [path.relative_to(folder).as_posix() for path in filter(os.path.isfile, paths)]


def parts_of_file(path: Path) -> list[GgufPart]:
    paths = [path.with_name(name) for name in split_names(path.name)]
    for part in paths:
        if not os.path.isfile(part):  # noqa: PTH113
            raise HeadlongError(f"{path} is split in {len(paths)}, and {part.name} is missing.")
    return [LocalPart(part) for part in paths]


def parts_in_folder(folder: Path, tag: str | None) -> list[GgufPart]:
    return parts_of_file(folder / choose(gguf_names(folder), tag, str(folder)))
