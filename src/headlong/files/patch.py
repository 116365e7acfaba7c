"""A unified diff that `git apply` and `patch -p1` take in the current folder."""

import difflib
import io
import os
import re
from pathlib import Path

_NEEDS_ESCAPE = re.compile(rb'[\x00-\x1f"\\\x7f]')


def unified_diff(path: str, old: bytes, new: bytes) -> bytes:
    """A file outside that folder is named from the top of its repository."""
    # Git patches no file through a link.
    real, here = Path(path).resolve(), Path.cwd()
    repositories = (folder for folder in real.parents if (folder / ".git").exists())
    base = here if real.is_relative_to(here) else next(repositories, Path(real.anchor))
    name = os.fsencode(real.relative_to(base))
    lines = difflib.diff_bytes(
        difflib.unified_diff,
        io.BytesIO(old).readlines(),
        io.BytesIO(new).readlines(),
        _quoted(b"a/" + name),
        _quoted(b"b/" + name),
    )
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
        for line in lines
    )


def _quoted(name: bytes) -> bytes:
    if _NEEDS_ESCAPE.search(name):
        return b'"%s"' % _NEEDS_ESCAPE.sub(lambda found: b"\\%03o" % found[0][0], name)
    return name + b"\t" * (b" " in name)
