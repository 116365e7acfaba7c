"""A segment of prose as a piece to edit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from headlong.editing import chatter
from headlong.editing.briefs import Brief
from headlong.editing.changes import FACT
from headlong.editing.piece import Objection, Piece, Revision
from headlong.editing.proofreading import proofread
from headlong.editing.rewriting import rewritten
from headlong.editing.segments import Segment, has_prose
from headlong.editing.stand_ins import fresh_names
from headlong.editing.words import Word, as_shown, as_written, sentences


@dataclass(frozen=True)
class ProseTask:
    brief: Brief
    is_chat_model: bool

    def piece(self, segment: Segment) -> Piece:
        words, shown = segment.words, as_shown(segment.words)
        prompt = self.brief.chat(shown) if self.is_chat_model else self.brief.prefixed(shown)
        rewrite, split = partial(self._rewrite, segment), partial(self._split, segment)
        place = words[0].start, words[-1].end
        return Piece(*place, shown, prompt, rewrite, split, segment.block, segment.anchors)

    def _split(self, segment: Segment) -> list[Piece]:
        parts = [segment.words[span.start : span.stop] for span in sentences(segment.words)]
        return [
            self.piece(
                segment._replace(words=part, open_ended=segment.open_ended and part is parts[-1])
            )
            for part in parts
            if len(parts) > 1 and has_prose(part)
        ]

    def _rewrite(self, segment: Segment, answer: str) -> Revision:
        old, open_ended, style, _ = segment
        shown = as_shown(old)
        if answer.strip() == shown:
            return Revision(as_written(old))
        text = segment.with_own_ending(chatter.prose_of(answer, shown, self.brief))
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
            again = self.piece(segment._replace(words=_with_stand_ins(old, revision.dropped)))
            return replace(revision, second_try=again)
        return Revision(rewritten(old, text, style, self.brief))


def _with_stand_ins(words: list[Word], changes: Sequence[Objection]) -> list[Word]:
    """With stand-ins for the words of those changes. A unit shares one with its number."""
    names = fresh_names(as_shown(words))
    result: list[Word] = []
    for word in words:
        if not word.gap or not any(one.start <= word.start < one.end for one in changes):
            result.append(word)
        elif result and result[-1].gap and result[-1].text[-1].isdigit():
            measure = result.pop().fused(word)
            result.append(replace(measure, stand_in=next(names), protected=True))
        else:
            result.append(replace(word, stand_in=next(names), protected=True))
    return result
