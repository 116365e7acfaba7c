"""Writing text that came from a file or a model, and that must not command the terminal."""

import re
import sys
from typing import TextIO

_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def harmless(text: str, stream: TextIO) -> str:
    """A pipe or a file gets the text as it is."""
    if not stream.isatty():
        return text
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def report(message: str) -> None:
    print(harmless(message, sys.stderr), file=sys.stderr, flush=True)


def speed(tokens: int, seconds: float, passes: int) -> str:
    return (
        f"{tokens} tokens in {seconds:.2f} s ({tokens / max(seconds, 1e-9):.1f} a second), "
        f"{tokens / max(passes, 1):.1f} tokens a pass"
    )
