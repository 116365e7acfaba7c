"""The messages of a conversation, as they are typed or piped in."""

import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeAlias

from headlong.cli.terminal import report
from headlong.core.errors import HeadlongError
from headlong.files.encoding import MAX_TEXT_LENGTH, STANDARD_INPUT
from headlong.files.sources import read_text

# Shows a prompt where there is a terminal. At the end of the input it raises EOFError.
_ReadLine: TypeAlias = Callable[[str], str]

QUOTES = '"""'
_FIRST, _FURTHER = ">>> ", "... "


def messages(encoding: str | None) -> Iterator[str]:
    read = _from_terminal() if sys.stdin.isatty() else _from_pipe(encoding)
    while True:
        try:
            message = _message(read)
        except EOFError:
            return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            report("\nCtrl-D ends the conversation.")
            continue
        if message.strip():
            yield message


def _message(read: _ReadLine) -> str:
    lines = [read(_FIRST)]
    quoted = lines[0].startswith(QUOTES)
    lines[0] = lines[0].removeprefix(QUOTES)
    size = len(lines[0])
    with suppress(EOFError):
        while not lines[-1].rstrip().endswith(QUOTES) if quoted else lines[-1].endswith("\\"):
            if not quoted:
                lines[-1] = lines[-1][:-1]
            lines.append(read(_FURTHER))
            if (size := size + len(lines[-1]) + 1) > MAX_TEXT_LENGTH:
                raise _too_long()
    text = "\n".join(lines)
    return text.rstrip().removesuffix(QUOTES).strip("\n") if quoted else text


def _from_terminal() -> _ReadLine:
    with suppress(ImportError):
        import readline

        if "GNU" in (readline.__doc__ or ""):
            # Python turns this off, and then each line of a pasted text would be a message.
            readline.parse_and_bind("set enable-bracketed-paste on")

    def read(prompt: str) -> str:
        try:
            if sys.stdout.isatty():
                return input(prompt)
            print(prompt, end="", file=sys.stderr, flush=True)
            return input()
        except EOFError:
            report("")
            raise

    if isinstance(sys.stdin, io.TextIOWrapper):
        # The request refuses such a message, and the conversation goes on.
        sys.stdin.reconfigure(errors="surrogateescape")
    return read


def _from_pipe(encoding: str | None) -> _ReadLine:
    """A pipe's writer may wait for each answer, so only a file is read ahead for its encoding."""
    if stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode):
        text: io.TextIOBase = io.StringIO(read_text(STANDARD_INPUT, encoding))
    else:
        try:
            text = io.TextIOWrapper(sys.stdin.buffer, encoding or "utf-8")
        except LookupError:
            raise HeadlongError(f"There is no text encoding named {encoding!r}.") from None

    def read(prompt: str) -> str:
        try:
            line = text.readline(MAX_TEXT_LENGTH + 1)
        except UnicodeError:
            line = "\0"
        if "\0" in line:
            raise HeadlongError(
                f"Standard input is not text in {encoding or 'UTF-8'}. Name its encoding with "
                "--encoding."
            )
        if len(line) > MAX_TEXT_LENGTH:
            raise _too_long()
        if not line:
            raise EOFError
        return line.removeprefix("\N{BYTE ORDER MARK}").removesuffix("\n")

    return read


def _too_long() -> HeadlongError:
    return HeadlongError(f"A message has more than {MAX_TEXT_LENGTH} characters.")
