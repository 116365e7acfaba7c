"""Prose in pieces: sentences for an encoder-decoder model, and paragraphs for a chat model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from headlong.editing import chatter
from headlong.editing.blocks import ProseBlock
from headlong.editing.briefs import Brief
from headlong.editing.changes import FACT
from headlong.editing.house_style import HouseStyle
from headlong.editing.passages import passages
from headlong.editing.piece import Objection, Piece, Revision
from headlong.editing.proofreading import proofread
from headlong.editing.protection import protected
from headlong.editing.rewriting import rewritten
from headlong.editing.stand_ins import StandIns, fresh_names
from headlong.editing.words import Word, as_shown, as_written, sentences
from headlong.files.document import Document
from headlong.tokenizer.base import Tokenizer

# Small models start to drop sentences from a longer text.
_MAX_TOKENS = 192
_CLAUSE_ENDS = frozenset(",;:")
_ENDS = tuple(".,;:!?\u3002\uff1a")


@dataclass(frozen=True)
class ProseCutter:
    tokenizer: Tokenizer
    stand_ins: StandIns
    brief: Brief
    is_chat_model: bool
    # The most tokens of a piece that fit the model's context.
    context: int

    def pieces(
        self, document: Document, blocks: Iterable[ProseBlock], span: tuple[int, int]
    ) -> Iterator[Piece]:
        """Those within `span`. The rest still shows how the document is written."""
        runs = [(block, run) for block in blocks for run in self._passages(document.text, block)]
        style = HouseStyle([run for _, run in runs], document)
        for block, run in runs:
            chosen = [word for word in run if span[0] <= word.start and word.end <= span[1]]
            for words, whole in self._cut(chosen):
                if _has_prose(words):
                    # The text may also go on in a formula, a list or a block of code.
                    cut_short = not whole or (words[-1] is chosen[-1] is not run[-1])
                    open_ended = block.fragment or cut_short or words[-1].text == ":"
                    yield self._piece(words, open_ended, style)

    def _passages(self, text: str, block: ProseBlock) -> Iterator[list[Word]]:
        """A quotation may run over several of them."""
        runs = [self.stand_ins.supply(passage) for passage in passages(text, block)]
        words = iter(protected([word for run in runs for word in run]))
        return (list(islice(words, len(run))) for run in runs)

    def _piece(self, words: list[Word], open_ended: bool, style: HouseStyle) -> Piece:
        shown = as_shown(words)
        prompt = self.brief.chat(shown) if self.is_chat_model else self.brief.prefixed(shown)
        rewrite = partial(self._rewrite, words, open_ended, style)
        split = partial(self._split, words, open_ended, style)
        return Piece(words[0].start, words[-1].end, shown, prompt, rewrite, split)

    def _split(self, words: list[Word], open_ended: bool, style: HouseStyle) -> list[Piece]:
        parts = [words[span.start : span.stop] for span in sentences(words)]
        return [
            self._piece(part, open_ended and part is parts[-1], style)
            for part in parts
            if len(parts) > 1 and _has_prose(part)
        ]

    def _rewrite(
        self, old: list[Word], open_ended: bool, style: HouseStyle, answer: str
    ) -> Revision:
        shown = as_shown(old)
        text = chatter.prose_of(answer, shown, self.brief)
        if open_ended and text.endswith(".") and not shown.endswith(".") and len(text) > 1:
            text = text[:-1] + shown[-1] * (shown[-1] in _CLAUSE_ENDS)
        # A colon leads to the code or the list that the model does not see.
        if shown.endswith(":") and not text.endswith(_ENDS):
            text += ":"
        if text == shown:
            return Revision(as_written(old))
        if self.brief.only_corrects:
            revision = proofread(old, text, style, open_ended)
            if revision.unanswered or revision.text != as_written(old):
                return revision
            # A small model that is busy respelling a unit may overlook the fault beside it.
            distracted = {change.reason for change in revision.dropped} == {FACT}
            if not distracted:
                return revision
            again = self._piece(_with_stand_ins(old, revision.dropped), open_ended, style)
            return replace(revision, second_try=again)
        return Revision(rewritten(old, text, style, self.brief))

    def _cut(self, words: list[Word]) -> Iterator[tuple[list[Word], bool]]:
        """Runs of words that fit, each with whether it ends where a sentence does."""
        limit = min(_MAX_TOKENS, self.context)
        run: list[Word] = []
        size = 0
        for sentence in (words[span.start : span.stop] for span in sentences(words)):
            tokens = self._count(sentence)
            if run and (not self.is_chat_model or size + tokens > limit):
                yield run, True
                run, size = [], 0
            if tokens <= limit:
                run, size = run + sentence, size + tokens
            else:
                yield from ((part, part[-1] is sentence[-1]) for part in self._halves(sentence))
        if run:
            yield run, True

    def _halves(self, words: list[Word]) -> Iterator[list[Word]]:
        if len(words) == 1 or self._count(words) <= min(_MAX_TOKENS, self.context):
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


def _with_stand_ins(words: list[Word], changes: Sequence[Objection]) -> list[Word]:
    """With stand-ins for the words of those changes. A unit shares one with its number."""
    names = fresh_names(as_shown(words))
    result: list[Word] = []
    for word in words:
        if not word.gap or not any(one.start <= word.start < one.end for one in changes):
            result.append(word)
        elif result and result[-1].gap and result[-1].text[-1].isdigit():
            number = result.pop()
            text = number.text + number.closing + word.gap + word.opening + word.text
            measure = replace(number, text=text, closing=word.closing)
            result.append(replace(measure, stand_in=next(names), protected=True))
        else:
            result.append(replace(word, stand_in=next(names), protected=True))
    return result


def _has_prose(words: list[Word]) -> bool:
    return any(not word.fixed and word.text[0].isalpha() for word in words)
