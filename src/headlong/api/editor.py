"""Edits documents: the pieces of all of them share one batch."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain

from headlong.api.answers import (
    SPARE_TOKENS,
    PieceAnswerer,
    Question,
    answer_cache,
    faithful_options,
    piece_tokens,
    with_own_beams,
)
from headlong.api.runner import RequestRunner
from headlong.api.terms import with_terms_of
from headlong.core.errors import HeadlongError
from headlong.core.result import Stats
from headlong.editing.assembly import EditPlan, Reviewer, add_cost, assemble, joined, revise
from headlong.editing.briefs import Brief
from headlong.editing.formats.base import Format, SourceFile
from headlong.editing.formats.kinds import language_of
from headlong.editing.house_style import check_encodable
from headlong.editing.piece import Piece, PieceAnswer, Revision
from headlong.editing.prose import ProseTask
from headlong.editing.result import Edit
from headlong.editing.segments import Segmenter
from headlong.editing.selection import Selection
from headlong.editing.source import source_piece
from headlong.editing.stand_ins import StandIns
from headlong.files.document import Document
from headlong.files.encoding import display_name

_OUT_OF_REACH = "The only prose is in code or front matter, and is not edited."


class Editor:
    def __init__(self, runner: RequestRunner, brief: Brief, options: Mapping[str, object]) -> None:
        self._runner, self._brief = runner, brief
        self._options = with_own_beams(faithful_options(options, "Editing"), options)
        self._prompts = prompts = runner.builder.prompts
        self._chats = prompts.tokenizer.chat_template is not None
        if not self._chats and not prompts.has_encoder:
            raise HeadlongError(
                "This model only continues text. Editing needs a chat model, or one such as T5."
            )
        self._stand_ins = StandIns(prompts.tokenizer)
        runner.builder.options(self._options)

    def plan(self, selection: Selection) -> EditPlan:
        """Refuses a document that the model cannot edit."""
        opened = selection.opened
        span = selection.span or (0, len(opened.text))
        if isinstance(opened, SourceFile):
            return EditPlan(selection, self._source_pieces(opened.document, span))
        segments = self._segmenter.segments(opened, span, selection.ignored_words)
        pieces = list(map(self._prose.piece, segments))
        if not pieces and (stray := opened.stray_prose(span)):
            pieces = [Piece(*stray, "", None, lambda _: Revision(opened.text[slice(*stray)]))]
        wanted = [piece for piece in pieces if selection.touches(piece.start, piece.end)]
        return EditPlan(selection, wanted, self._brief.only_corrects)

    def edit(
        self,
        plans: Sequence[EditPlan],
        batch_size: int,
        advance: Callable[[], None] = lambda: None,
        review: Reviewer | None = None,
    ) -> Generator[Edit, None, None]:
        """`advance` is called for each piece."""
        questions = (self._question(piece) for plan in plans for piece in plan.pieces)
        with answer_cache(self._runner) as store:
            answerer = PieceAnswerer(self._runner, batch_size, store)
            with closing(answerer.answers(questions)) as outcomes:
                for plan in plans:
                    started, stats, revisions = time.perf_counter(), Stats(), []
                    for piece, outcome in zip(plan.pieces, outcomes, strict=False):
                        revisions.append(_revised(plan.opened, stats, piece, outcome))
                        advance()
                    self._retry(plan, revisions, stats, answerer)
                    stats.seconds = time.perf_counter() - started
                    yield assemble(plan, revisions, stats, review)

    def _retry(
        self, plan: EditPlan, revisions: list[Revision], stats: Stats, answerer: PieceAnswerer
    ) -> None:
        """A small model that fails on a paragraph often manages it sentence by sentence."""
        pieces, revised = plan.pieces, partial(_revised, plan.opened, stats)
        failed = {at: pieces[at].split() for at, one in enumerate(revisions) if one.unanswered}
        retries = {at: one.second_try for at, one in enumerate(revisions) if one.second_try}
        questions = map(self._question, chain(retries.values(), *failed.values()))
        with closing(answerer.answers(questions)) as outcomes:
            for at, piece in retries.items():
                second = revised(piece, next(outcomes))
                if second.text != revisions[at].text and not second.unanswered:
                    revisions[at] = second
            for at, parts in failed.items():
                again = [revised(part, next(outcomes)) for part in parts]
                whole = joined(plan.opened.text, pieces[at], parts, again)
                answered = not all(one.unanswered for one in again)
                if answered and whole.unanswered_length < revisions[at].unanswered_length:
                    revisions[at] = whole

    @cached_property
    def _prose(self) -> ProseTask:
        brief = self._brief
        if self._chats and not brief.examples and brief.instruction:
            brief = replace(brief, instruction=f"{brief.instruction} Reply with the text only.")
        return ProseTask(brief, self._chats)

    @cached_property
    def _segmenter(self) -> Segmenter:
        brief = self._prose.brief
        frame = brief.chat("") if self._chats else brief.prefixed("")
        tokens = piece_tokens(self._runner, frame, self._options)
        return Segmenter(self._prompts.tokenizer, self._stand_ins, self._chats, tokens)

    def _source_pieces(self, document: Document, span: tuple[int, int]) -> list[Piece]:
        name, prompts = display_name(document.path), self._prompts
        if not self._stand_ins.can_write("a\n    b"):
            raise HeadlongError(
                f"{name} is taken for a source file, and this model's tokenizer drops line ends "
                "and indentation, so it can edit only prose."
            )
        too_long = HeadlongError(
            f"{name} and its answer do not fit in this model's {prompts.most_tokens} tokens. "
            "Choose a range of its lines."
        )
        if span[1] - span[0] > prompts.most_characters:
            raise too_long
        language = language_of(document.path)
        piece = source_piece(document.text, span, language, self._brief, self._stand_ins)
        if piece is None:
            return []
        if (2 - prompts.has_encoder) * self._tokens(piece) + SPARE_TOKENS > prompts.most_tokens:
            raise too_long
        return [piece]

    def _tokens(self, piece: Piece) -> int:
        return len(self._prompts.tokenizer.encode(piece.shown, special=False))

    def _question(self, piece: Piece) -> Question | HeadlongError:
        if piece.prompt is None:
            return HeadlongError(_OUT_OF_REACH)
        limit = 2 * self._tokens(piece) + SPARE_TOKENS * (1 + 4 * ("\n" in piece.shown))
        options = {"max_new_tokens": limit, **self._options, "prediction": piece.shown}
        try:
            return Question(piece.prompt, with_terms_of([piece.shown], options), piece.shown)
        except HeadlongError as error:
            return error


def _revised(
    opened: Format, stats: Stats, piece: Piece, outcome: PieceAnswer | HeadlongError
) -> Revision:
    def rewrite(answer: str) -> Revision:
        revision = piece.rewrite(answer)
        check_encodable(revision.text, opened.document)
        return revision

    add_cost(stats, outcome)
    return revise(opened.text, replace(piece, rewrite=rewrite), outcome)
