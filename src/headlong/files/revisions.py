"""A file as it was at a revision of git."""

import subprocess
from pathlib import Path

from headlong.core import checks
from headlong.core.errors import HeadlongError, brief
from headlong.files.document import Document
from headlong.files.sources import MAX_PACKAGE_BYTES, ZIP_MAGIC


def document_at(document: Document, revision: object) -> Document | None:
    """None if the revision has no file of that name."""
    path, revision = Path(document.path).resolve(), checks.text("since", revision)
    if "\0" in revision or not path.is_file():
        raise HeadlongError("since is for a file in a git repository.")
    if _git(path, "rev-parse", "--git-dir") is None:
        raise HeadlongError("It is in no git repository, which since needs.")
    commit = _git(path, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    # Before the first commit, all is new.
    if commit is None and revision == "HEAD":
        return None
    if commit is None:
        raise HeadlongError(f"Its repository has no revision {brief(revision)}.")
    blob = f"{commit.decode().strip()}:./{path.name}"
    size = _git(path, "cat-file", "-s", blob)
    if size is None or int(size) > MAX_PACKAGE_BYTES:
        return None
    content = _git(path, "cat-file", "blob", blob) or b""
    if content.startswith(ZIP_MAGIC):
        return Document(document.path, "", archive=content)
    return Document(document.path, content.decode(document.encoding, "replace").lstrip("\ufeff"))


def _git(path: Path, *arguments: str) -> bytes | None:
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=path.parent, capture_output=True, check=False
        )
    except OSError as error:
        raise HeadlongError(f"since needs git, which cannot be run: {error.strerror}.") from None
    return None if done.returncode else done.stdout
