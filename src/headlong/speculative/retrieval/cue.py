"""A cheap sign that retrieval would help, for while it does not follow the answer."""

from collections.abc import Sequence

from headlong.core.request import Request
from headlong.speculative.retrieval.source import known_sources
from headlong.speculative.retrieval.stores import SuffixIndexes
from headlong.speculative.target import Target

# A shorter run is often a name or a number, which even a translation copies.
_MIN_RUN = 4
# Catching up takes time, so the run must be one token longer for each so many that were missed.
_MISSED_PER_TOKEN = 4
_MAX_RUN = 16


class RetrievalCue:
    def __init__(self, request: Request, target: Target) -> None:
        self._known = bool(request.predictions or SuffixIndexes(request, target).repeated())
        self._input = "".join(source.codes for source in request.index(known_sources))

    def shows(self, answer: str, missed: int) -> bool:
        """Whether there is a likely whole answer, or this one is copying its input or itself.

        It has a character for each token, and retrieval has not seen the last `missed`.
        """
        run = min(_MIN_RUN + missed // _MISSED_PER_TOKEN, _MAX_RUN)
        if self._known or len(answer) < run:
            return self._known
        return (tail := answer[-run:]) in self._input or answer.find(tail, 0, -1) >= 0


def codes_of(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
