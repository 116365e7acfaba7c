"""A file that is to be written again exactly as it was saved, but for its changes."""

import codecs
import io
import os
from dataclasses import dataclass
from pathlib import Path

from headlong.core import checks
from headlong.core.atomic import rewrite_file
from headlong.core.errors import HeadlongError
from headlong.files.compression import codec_of
from headlong.files.encoding import MAX_TEXT_BYTES, MAX_TEXT_LENGTH, as_text, display_name
from headlong.files.sources import MAX_PACKAGE_BYTES, OLE_MAGIC, ZIP_MAGIC, open_binary

_BOM = "\N{BYTE ORDER MARK}"
# These codecs would write a byte order mark of their own choosing.
_WITHOUT_BOM = {
    "utf-8-sig": ["utf-8"],
    "utf-16": ["utf-16-le", "utf-16-be"],
    "utf-32": ["utf-32-le", "utf-32-be"],
}


@dataclass(frozen=True)
class Document:
    path: str
    # With its own line ends, and without a byte order mark.
    text: str
    encoding: str = "utf-8"
    bom: str = ""
    # An office document has this in place of a text.
    archive: bytes | None = None

    @property
    def content(self) -> bytes:
        return self.encoded(self.text) if self.archive is None else self.archive

    def encoded(self, text: str) -> bytes:
        return (self.bom + text).encode(self.encoding)

    def check_writable(self) -> None:
        real = Path(self.path).resolve()
        if not real.is_file():
            raise HeadlongError(f"Cannot write {self.path}: it is not an ordinary file.")
        if not (os.access(real, os.W_OK) and os.access(real.parent, os.W_OK)):
            raise HeadlongError(f"Cannot write {self.path}: it or its folder is read-only.")

    def write(self, content: bytes) -> None:
        try:
            if Path(self.path).read_bytes() != self.content:
                raise HeadlongError(f"{self.path} has changed meanwhile, so it is left alone.")
            rewrite_file(Path(self.path), content)
        except OSError as error:
            raise HeadlongError(f"Cannot write {self.path}: {error.strerror}.") from None


def document_of(given: object, encoding: str | None, to_write: bool = False) -> Document:
    """A string is the text itself, which is taken for Markdown."""
    if isinstance(given, os.PathLike):
        document = read_document(str(Path(given).absolute()), encoding)
        if to_write:
            document.check_writable()
        return document
    if not isinstance(given, str):
        raise checks.refuse("The document", "a text or a pathlib.Path", given)
    if to_write or encoding is not None:
        raise HeadlongError("write and encoding are for a file. Give its path as a pathlib.Path.")
    checks.integer("The length of the document", len(given), high=MAX_TEXT_LENGTH)
    if "\0" in checks.text("The document", given):
        raise HeadlongError("The document is not text: it holds NUL characters.")
    return _without_bom("text.md", given, "utf-8")


def read_document(path: str, encoding: str | None = None) -> Document:
    name = display_name(path)
    with open_binary(path, MAX_PACKAGE_BYTES) as file:
        if file.read(len(ZIP_MAGIC)) in (ZIP_MAGIC, OLE_MAGIC):
            file.seek(0)
            return Document(path, "", archive=file.read())
        if file.seek(0, os.SEEK_END) > MAX_TEXT_BYTES:
            raise HeadlongError(f"{name} is larger than {MAX_TEXT_BYTES >> 20} MiB.")
        file.seek(0)
        content = file.read()
    if codec_of(content):
        raise HeadlongError(f"{name} is compressed. Unpack it first.")
    codec = codecs.lookup(as_text(io.BytesIO(content), name, encoding).encoding).name
    choices = _WITHOUT_BOM.get(codec, [codec])
    marked = (one for one in choices if content.startswith(_BOM.encode(one, "ignore")))
    codec = next(marked, choices[0])
    text = content.decode(codec)
    if len(text) > MAX_TEXT_LENGTH:
        raise HeadlongError(f"{name} has more than {MAX_TEXT_LENGTH} characters.")
    if text.encode(codec, "replace") != content:
        raise HeadlongError(f"{name} could not be written in {codec} as it is. Save it as UTF-8.")
    return _without_bom(path, text, codec)


def _without_bom(path: str, text: str, codec: str) -> Document:
    return Document(path, text.removeprefix(_BOM), codec, _BOM * text.startswith(_BOM))
