"""Turns a file's bytes into text, however it was saved."""

import io
import re
import warnings
from functools import partial
from typing import BinaryIO

from headlong.core.errors import HeadlongError, HeadlongWarning

STANDARD_INPUT = "-"
MAX_TEXT_LENGTH = 2**24
# No encoding takes more than four bytes for a character, or for a byte order mark.
MAX_TEXT_BYTES = 4 * MAX_TEXT_LENGTH + 4
REMEDY = "name its encoding with --encoding"

_BLOCK_CHARACTERS = 2**20
_SAMPLE_BYTES, _PIECE_BYTES = 2**18, 512
# With less, short Western text is misread more often. With more, English outweighs other scripts.
_ASCII_SAMPLE_BYTES = 64
# ISO-2022 leaves ASCII by an escape.
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]|\x1b\$")
_PRINTABLE = re.compile(rb"[\t\r\n -~]*")
_MIN_CP949_BYTES = 8
# Windows-1252 is by far the commonest, so another encoding must lead it by this much confidence.
_MIN_LEAD = 0.02


def display_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def as_text(
    binary: BinaryIO, name: str, encoding: str | None, remedy: str = REMEDY
) -> io.TextIOWrapper:
    """A file that can be read more than once, with all line ends as "\\n".

    The whole of it has been checked, so reading cannot fail half-way on a bad byte. `remedy` is
    what to tell a user whose encoding is not recognised.
    """
    sample = b"" if encoding else _sample(binary)
    chosen = encoding or _detect(sample, name, remedy)
    binary.seek(0)
    try:
        text = io.TextIOWrapper(binary, chosen, "surrogateescape")
    except (LookupError, ValueError):
        raise HeadlongError(f"There is no text encoding named {chosen!r}.") from None
    shown = _shown(chosen)
    _check(text, name, shown, remedy)
    if encoding is None and not chosen.startswith("utf"):
        warnings.warn(
            f"{name} is not Unicode, and is read as {shown}. If that is wrong, {remedy}.",
            HeadlongWarning,
            stacklevel=4,
        )
    text.seek(0)
    return text


def _shown(encoding: str) -> str:
    return re.sub("^cp(?=125)", "Windows-", encoding)


def _detect(sample: bytes, name: str, remedy: str) -> str:
    import chardet

    # Python's codec for this one turns a backslash into a yen sign. cp932 reads the same files.
    excluded = ["shift_jis_2004"]
    # Its rare syllables fit a stray "°C". A few words of Korean are valid EUC-KR too.
    excluded += ["cp949"] * (len(_BEYOND_ASCII.findall(sample)) < _MIN_CP949_BYTES)
    # Italian's "è" is Russian's "и", but Russian also has words of several letters.
    excluded += ["cp1251"] * (not re.search(rb"[\x80-\xff]{2}", sample))
    best, *others = chardet.detect_all(
        sample,
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(sample) + 1,
        exclude_encodings=excluded,
        prefer_superset=True,
        compat_names=False,
    )
    if (chosen := best["encoding"]) is None:
        raise HeadlongError(f"{name} is not a text file. If it is one, {remedy}.")
    if chosen.startswith("utf"):
        return chosen
    _refuse_mixture(sample, name, remedy)
    floor = best["confidence"] - _MIN_LEAD
    close = any(one["encoding"] == "cp1252" and one["confidence"] > floor for one in others)
    if close and sample.decode("cp1252", "replace") != sample.decode(chosen, "replace"):
        raise HeadlongError(
            f"{name} could be in {_shown(chosen)} or in Windows-1252, which give different "
            f"letters. Save it as UTF-8, or {remedy}."
        )
    return chosen


def _sample(file: BinaryIO) -> bytes:
    """The lines that are not ASCII, from anywhere in the file, and a few that show its language.

    chardet copies all that it is given, even from an mmap, but scores only the first 16 KB. Given
    the file itself, it takes Russian or Chinese after some pages of English for Windows-1252.
    """
    file.seek(0)
    # UTF-16 and UTF-32 cannot be cut at the byte of a line end.
    if b"\0" in (start := file.read(_SAMPLE_BYTES)):
        return start
    file.seek(0)
    sample, ascii_left = bytearray(), _ASCII_SAMPLE_BYTES
    for piece in iter(partial(file.readline, _PIECE_BYTES), b""):
        # A piece of a long line may end in the middle of a character.
        if not (piece.isascii() and sample[-1:].isascii()) or b"\x1b$" in piece:
            sample += piece
            if len(sample) >= _SAMPLE_BYTES:
                break
        elif ascii_left > 0 and _PRINTABLE.fullmatch(piece):
            sample += piece[:ascii_left].rstrip() + b"\n"
            ascii_left -= len(piece)
    return bytes(sample) if _BEYOND_ASCII.search(sample) else b""


def _check(text: io.TextIOWrapper, name: str, encoding: str, remedy: str) -> None:
    line = 1
    try:
        while block := text.read(_BLOCK_CHARACTERS):
            if (place := block.find("\0")) >= 0:
                line += block.count("\n", 0, place)
                raise HeadlongError(f"{name} is not a text file: line {line} has a NUL character.")
            # A byte that could not be decoded has become a surrogate, which this refuses.
            block.encode()
            line += block.count("\n")
    except UnicodeEncodeError as error:
        line += block.count("\n", 0, error.start)
        raise HeadlongError(
            f"Line {line} of {name} is not text in {encoding}. Mend that line, or {remedy}."
        ) from None
    except UnicodeError:
        raise HeadlongError(f"{name} is not text in {encoding}. Mend it, or {remedy}.") from None


def _refuse_mixture(sample: bytes, name: str, remedy: str) -> None:
    """Any one encoding would garble a part of a file that was joined from files in two."""
    lines = [line for line in sample.splitlines() if not line.isascii()]
    others = [line for line in lines if line.decode(errors="ignore").encode() != line]
    # A short line in another encoding may be valid UTF-8 by chance, but not one line in four.
    if others and 4 * len(others) <= 3 * len(lines):
        raise HeadlongError(
            f"{name} is partly UTF-8, but the line {others[0][:60].decode(errors='replace')!r} is "
            f"not. Save all of it in one encoding, or {remedy}."
        )
