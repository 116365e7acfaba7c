"""Cuts prose into what one request holds: a sentence, or a paragraph of whole sentences."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from headlong.editing.blocks import ProseBlock
from headlong.editing.formats.base import Format
from headlong.editing.house_style import HouseStyle, Usage
from headlong.editing.passages import passages
from headlong.editing.protection import protected
from headlong.editing.stand_ins import StandIns
from headlong.editing.words import Word, as_shown, sentences
from headlong.tokenizer.base import Tokenizer

# Small models start to drop sentences from a longer text.
MAX_SEGMENT_TOKENS = 192
CLAUSE_ENDS = frozenset(",;:")
_ENDS = tuple(".,;:!?\u3002\uff1a")


class Segment(NamedTuple):
    words: list[Word]
    # Whether it may do without a full stop.
    open_ended: bool
    style: HouseStyle
    block: ProseBlock

    @property
    def anchors(self) -> list[tuple[int, int]]:
        start, end = self.words[0].start, self.words[-1].end
        return self.block.anchors_within(start, end)

    def with_own_ending(self, answer: str) -> str:
        shown = self.words[-1].shown
        if self.open_ended and answer.endswith(".") and not shown.endswith(".") and len(answer) > 1:
            answer = answer[:-1] + shown[-1] * (shown[-1] in CLAUSE_ENDS)
        # A colon leads to the code or the list that the model does not see.
        return answer + ":" * (shown.endswith(":") and not answer.endswith(_ENDS))


@dataclass(frozen=True)
class Segmenter:
    tokenizer: Tokenizer
    stand_ins: StandIns
    joins_sentences: bool
    max_tokens: int

    def segments(
        self,
        opened: Format,
        span: tuple[int, int] | None = None,
        ignored: re.Pattern[str] | None = None,
    ) -> Iterator[Segment]:
        """Those within `span`. The rest still shows how the document is written."""
        first, last = span or (0, len(opened.text))
        runs = [
            (block, run)
            for block in opened.blocks
            for run in self._passages(opened.text, block, ignored)
        ]
        usage = Usage([run for _, run in runs])
        for block, run in runs:
            style = HouseStyle(usage, block.syntax, opened.document)
            whole_run = first <= run[0].start and run[-1].end <= last
            chosen = run if whole_run else [w for w in run if first <= w.start and w.end <= last]
            for words, whole in self._cut(chosen):
                if has_prose(words):
                    # The text may also go on in a formula, a list or a block of code.
                    cut_short = not whole or (words[-1] is chosen[-1] is not run[-1])
                    open_ended = block.fragment or cut_short or words[-1].text == ":"
                    yield Segment(words, open_ended, style, block)

    def _passages(
        self, text: str, block: ProseBlock, ignored: re.Pattern[str] | None
    ) -> Iterator[list[Word]]:
        """A quotation may run over several of them."""
        runs = [self.stand_ins.supply(passage) for passage in passages(text, block, ignored)]
        words = iter(protected([word for run in runs for word in run]))
        return (list(islice(words, len(run))) for run in runs)

    def _cut(self, words: list[Word]) -> Iterator[tuple[list[Word], bool]]:
        """Runs of words that fit, each with whether it ends where a sentence does."""
        run: list[Word] = []
        size = 0
        for sentence in (words[span.start : span.stop] for span in sentences(words)):
            tokens = self._count(sentence)
            if run and (not self.joins_sentences or size + tokens > self.max_tokens):
                yield run, True
                run, size = [], 0
            if tokens <= self.max_tokens:
                run, size = run + sentence, size + tokens
            else:
                yield from ((part, part[-1] is sentence[-1]) for part in self._halves(sentence))
        if run:
            yield run, True

    def _halves(self, words: list[Word]) -> Iterator[list[Word]]:
        # A word has at least one token, so a long run needs no counting.
        fits = len(words) <= self.max_tokens and self._count(words) <= self.max_tokens
        if fits or len(words) == 1:
            yield words
            return
        count = len(words)
        middle = max(
            range(max(1, count // 4), count - count // 4),
            key=lambda at: (
                bool(words[at].gap),
                words[at - 1].text in CLAUSE_ENDS,
                -abs(2 * at - count),
            ),
        )
        yield from self._halves(words[:middle])
        yield from self._halves(words[middle:])

    def _count(self, words: list[Word]) -> int:
        return len(self.tokenizer.encode(as_shown(words), special=False))


def has_prose(words: list[Word]) -> bool:
    return any(not word.fixed and word.text[0].isalpha() for word in words)
