"""Example prompts with a domain each, and stored results of searches on them. api/ loads both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headlong.core.errors import HeadlongError
from headlong.core.request import Request


class DomainExample(NamedTuple):
    domain: str
    request: Request


def _cannot_read(path: str) -> Sequence[DomainExample]:
    raise HeadlongError("Example prompts need a model from headlong.load. Choose another draft.")


@dataclass(frozen=True)
class DomainExamples:
    # Given a file's path, or nothing for the built-in examples.
    read: Callable[[str], Sequence[DomainExample]] = _cannot_read
    # Given a digest of all that a search depends on, and the search. It may have been run before.
    remembered: Callable[[str, Callable[[], list[int]]], list[int]] = lambda key, search: search()
