"""Retrieval for each of the many paths of a search."""

from collections.abc import Callable, Iterator, Sequence

from headlong.core.request import shared_length
from headlong.kvcache.token_tree import Path
from headlong.speculative.nodes import DraftNode, Retriever


class PathRetrievers:
    """One retriever follows what all paths share, and learns from it. Its forks follow the rest."""

    def __init__(self, start: Callable[[], Retriever]) -> None:
        self._start = start
        self._shared: Path = ()
        self._leader: Retriever | None = None
        self._led = 0
        self._imagined: dict[Path, Retriever] = {}

    def guesses(self, path: Path, depth: int) -> Iterator[DraftNode]:
        return self._after(path).guesses(depth)

    def keep(self, paths: Sequence[Path]) -> None:
        if paths:
            first, last = min(paths), max(paths)
            self._shared = first[: shared_length(first, last)]

    def tidy(self, paths: Sequence[Path]) -> None:
        """Drops the retrievers that lie behind all of these."""
        shortest = min(map(len, paths))
        self._imagined = {p: one for p, one in self._imagined.items() if len(p) >= shortest}

    def close(self) -> None:
        if self._leader:
            self._lead().close()

    def _lead(self) -> Retriever:
        leader = self._leader = self._leader or self._start()
        for token in self._shared[self._led :]:
            leader.advance(token)
        self._led = len(self._shared)
        return leader

    def _after(self, path: Path) -> Retriever:
        if path in self._imagined:
            return self._imagined[path]
        leader, length = self._lead(), len(path)
        while length > self._led and path[:length] not in self._imagined:
            length -= 1
        retriever = (self._imagined[path[:length]] if length > self._led else leader).fork()
        for token in path[length:]:
            retriever.advance(token)
        self._imagined[path] = retriever
        return retriever
