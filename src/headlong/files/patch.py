"""A unified diff that `git apply` and `patch -p1` take in the current folder."""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from headlong.files.matching import Matcher

_NEEDS_ESCAPE = re.compile(rb'[\x00-\x1f"\\\x7f]')


def unified_diff(path: str, old: bytes, new: bytes) -> bytes:
    """A file outside that folder is named from the top of its repository."""
    # Git patches no file through a link.
    real, here = Path(path).resolve(), Path.cwd()
    repositories = (folder for folder in real.parents if (folder / ".git").exists())
    base = here if real.is_relative_to(here) else next(repositories, Path(real.anchor))
    name = os.fsencode(real.relative_to(base))
    if old == new:
        return b""
    header = b"--- %s\n+++ %s\n" % (_quoted(b"a/" + name), _quoted(b"b/" + name))
    return header + b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
        for line in _hunks(io.BytesIO(old).readlines(), io.BytesIO(new).readlines())
    )


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    for hunk in Matcher(old, new).get_grouped_opcodes():
        (_, start, _, begin, _), (_, _, end, _, stop) = hunk[0], hunk[-1]
        yield b"@@ -%s +%s @@\n" % (_span(start, end), _span(begin, stop))
        for tag, start, end, begin, stop in hunk:
            if tag == "equal":
                yield from (b" " + line for line in old[start:end])
            else:
                yield from (b"-" + line for line in old[start:end])
                yield from (b"+" + line for line in new[begin:stop])


def _span(start: int, end: int) -> bytes:
    """An empty one is named by the line before it."""
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _quoted(name: bytes) -> bytes:
    if _NEEDS_ESCAPE.search(name):
        return b'"%s"' % _NEEDS_ESCAPE.sub(lambda found: b"\\%03o" % found[0][0], name)
    return name + b"\t" * (b" " in name)
