"""Prose in pieces: sentences for a model behind an encoder, and paragraphs for a chat model."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

import sentencex

from headlong.editing import chatter
from headlong.editing.blocks import Block
from headlong.editing.briefs import Brief
from headlong.editing.inline import same_markup
from headlong.editing.merging import check_mere_correction, merge
from headlong.editing.passages import passages
from headlong.editing.piece import Piece, UnusableError
from headlong.editing.stand_ins import StandIns
from headlong.editing.words import Word, as_shown, as_written
from headlong.text.tokenizer import Tokenizer

# Small models start to drop sentences from a longer text.
_MOST_TOKENS = 192
_CLAUSE_ENDS = frozenset(",;:")
_ENDS = tuple(".,;:!?\u3002\uff1a")


@dataclass(frozen=True)
class ProseCutter:
    tokenizer: Tokenizer
    stand_ins: StandIns
    brief: Brief
    chats: bool
    # The longest piece that the model has room for.
    room: int

    def pieces(self, text: str, blocks: Iterable[Block]) -> Iterator[Piece]:
        for block in blocks:
            for passage in passages(text, block):
                for words, whole in self._cut(self.stand_ins.supply(passage)):
                    if any(not word.fixed and word.text[0].isalpha() for word in words):
                        # The text may also go on in a formula, a list or a block of code.
                        open_ended = block.fragment or not whole or words[-1].text == ":"
                        yield self._piece(words, open_ended)

    def _piece(self, words: list[Word], open_ended: bool) -> Piece:
        shown = as_shown(words)
        prompt = self.brief.chat(shown) if self.chats else self.brief.prefixed(shown)
        rewrite = partial(self._rewrite, words, open_ended)
        return Piece(words[0].start, words[-1].end, shown, prompt, rewrite)

    def _rewrite(self, old: list[Word], open_ended: bool, answer: str) -> str:
        shown = as_shown(old)
        text = chatter.prose_of(answer, shown, self.brief)
        if open_ended and text.endswith(".") and not shown.endswith(".") and len(text) > 1:
            text = text[:-1] + shown[-1] * (shown[-1] in _CLAUSE_ENDS)
        # A colon leads to the code or the list that the model does not see.
        if shown.endswith(":") and not text.endswith(_ENDS):
            text += ":"
        if text == shown:
            return as_written(old)
        new = merge(old, text)
        if self.brief.only_corrects:
            check_mere_correction(old, new)
        if not same_markup(old, new):
            raise UnusableError("The answer would change the markup.")
        return as_written([replace(new[0], gap=""), *new[1:]])

    def _cut(self, words: list[Word]) -> Iterator[tuple[list[Word], bool]]:
        """Runs of words that fit, each with whether it ends where a sentence does."""
        limit = min(_MOST_TOKENS, self.room)
        run: list[Word] = []
        size = 0
        for sentence in _sentences(words):
            tokens = self._count(sentence)
            if run and (not self.chats or size + tokens > limit):
                yield run, True
                run, size = [], 0
            if tokens <= limit:
                run, size = run + sentence, size + tokens
            else:
                yield from ((part, part[-1] is sentence[-1]) for part in self._halves(sentence))
        if run:
            yield run, True

    def _halves(self, words: list[Word]) -> Iterator[list[Word]]:
        if len(words) == 1 or self._count(words) <= min(_MOST_TOKENS, self.room):
            yield words
            return
        count = len(words)
        middle = max(
            range(max(1, count // 4), count - count // 4),
            key=lambda at: (
                bool(words[at].gap),
                words[at - 1].text in _CLAUSE_ENDS,
                -abs(2 * at - count),
            ),
        )
        yield from self._halves(words[:middle])
        yield from self._halves(words[middle:])

    def _count(self, words: list[Word]) -> int:
        return len(self.tokenizer.encode(as_shown(words), special=False))


def _sentences(words: list[Word]) -> Iterator[list[Word]]:
    # A full stop within code or a link ends no sentence.
    texts = [" " * bool(word.gap) + ("Z" if word.fixed else word.text) for word in words]
    ends = list(accumulate(map(len, texts)))
    cuts, offset = {0, len(words)}, 0
    for sentence in sentencex.segment("en", "".join(texts)):
        at = bisect_left(ends, offset + len(sentence.rstrip())) + 1
        offset += len(sentence)
        if at < len(words) and (words[at].gap or not words[at - 1].text.isascii()):
            cuts.add(at)
    return (words[start:end] for start, end in pairwise(sorted(cuts)))
