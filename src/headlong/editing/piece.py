"""A part of a document that one answer replaces."""

from collections.abc import Callable
from dataclasses import dataclass


class UnusableError(Exception):
    """An answer must not reach the file. The message says why."""


@dataclass(frozen=True)
class Piece:
    start: int
    end: int
    # The text as the model gets it, which is also the prediction.
    shown: str
    prompt: object
    # From the model's answer to the text that replaces the piece. It may raise UnusableError.
    rewrite: Callable[[str], str]
