"""The tables of text that outlive a request. All are got here, so that `remember` governs them."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from headlong.core.request import Request
from headlong.speculative.retrieval.ngrams import Trigrams
from headlong.speculative.retrieval.suffix_index import (
    BREAK,
    SUFFIXES,
    Suffix,
    SuffixIndex,
    SuffixMatch,
)
from headlong.speculative.target import Target

Table = TypeVar("Table")

_HISTORY_TOKENS = 2**17
# Only the end of a longer input is kept, so that a few of them cannot push out all answers.
_INPUT_TOKENS = 1024


class IndexedCorpus:
    def __init__(self, texts: Iterable[Sequence[int]]) -> None:
        joined = [token for text in texts for token in (BREAK, *text)]
        self.archive = SuffixIndex(len(joined) + 1)
        self.archive.add(joined)
        self.trigrams = Trigrams(joined)


@dataclass(frozen=True)
class RetrievalSettings:
    """The user's load options, among a target's supplies."""

    corpus: IndexedCorpus | None = None
    remember: bool = True


def kept(kind: Callable[[], Table], target: Target) -> Table:
    """The target's table of this kind or, if it must not remember, one for this request alone."""
    remember = target.supplies.of(RetrievalSettings).remember
    return target.tenant_state.of(kind) if remember else kind()


class _HistoryIndex(SuffixIndex):
    def __init__(self) -> None:
        super().__init__(_HISTORY_TOKENS)


def _audio_code(request: Request) -> int:
    """Stands for the recording, since all have one prompt. No token is below BREAK."""
    assert request.audio is not None
    return BREAK - 1 - zlib.crc32(request.audio.frames.data) // 4


class SuffixIndexes:
    """One request's view of the earlier requests and the corpus."""

    def __init__(self, request: Request, target: Target) -> None:
        settings = target.supplies.of(RetrievalSettings)
        self.history = target.tenant_state.of(_HistoryIndex) if settings.remember else None
        self.corpus = settings.corpus
        found = (self.history, self.corpus and self.corpus.archive)
        self._indexes = [index for index in found if index]
        self._opening = (*request.input[request.focus :][-_INPUT_TOKENS:], BREAK)
        if request.audio:
            self._opening = (request.index(_audio_code), BREAK)
        if request.continues_prompt:
            self._opening = self._opening[:-1]

    def start(self) -> tuple[Suffix, SuffixMatch | None]:
        """Before the answer's first token."""
        context = self._opening[-SUFFIXES[-1] :]
        return context, self.longest(context, self.repeated())

    def repeated(self) -> SuffixMatch | None:
        """Where the answer to the same input starts, if there was one."""
        return self.history.after_opening(self._opening) if self.history else None

    def longest(self, context: Suffix, match: SuffixMatch | None) -> SuffixMatch | None:
        for index in self._indexes:
            match = index.longer(context, match)
        return match

    def file(self, answer: Sequence[int], lengths: Sequence[int] = SUFFIXES) -> None:
        if self.history and answer:
            self.history.add([*self._opening, *answer], len(self._opening), lengths)
