"""Replaces a file so that, whatever happens, it has either its old content or its new one."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

UNFINISHED = ".part"


def replace_file(path: Path, content: bytes) -> None:
    """For files of our own. The next try takes over what a killed one left."""
    _replace(path, path.with_name(path.name + UNFINISHED), content)


def rewrite_file(path: Path, content: bytes) -> None:
    """For a user's file: links to it and its permissions stay, and no neighbour is touched."""
    real = path.resolve()
    unfinished = real.with_name(f".headlong-{secrets.token_hex(8)}{UNFINISHED}")
    _replace(real, unfinished, content, like=real if real.exists() else None)


def _replace(path: Path, unfinished: Path, content: bytes, like: Path | None = None) -> None:
    try:
        with unfinished.open("wb") as file:
            if like is not None:
                with suppress(PermissionError):
                    os.fchown(file.fileno(), like.stat().st_uid, like.stat().st_gid)
                shutil.copymode(like, unfinished)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except BaseException:
        unfinished.unlink(missing_ok=True)
        raise
