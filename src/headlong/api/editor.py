"""Edits documents: the pieces of all of them share one batch."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain

from headlong.api.runner import RequestRunner, Task
from headlong.api.terms import with_terms_of
from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.core.options import FIELDS, NO_EDIT, tagged
from headlong.core.result import Stats
from headlong.editing.assembly import assemble, joined, revise
from headlong.editing.blocks import markdown_blocks, plain_blocks, stray_prose
from headlong.editing.briefs import Brief
from headlong.editing.kinds import KINDS, kind_of, language_of
from headlong.editing.piece import Piece, Revision
from headlong.editing.prose import ProseCutter
from headlong.editing.result import Edit
from headlong.editing.source import source_piece
from headlong.editing.stand_ins import StandIns
from headlong.editing.words import line_starts
from headlong.files.document import Document
from headlong.files.encoding import display_name

# A checkpoint's defaults are for free generation, and would keep it from copying its input.
_FAITHFUL = {
    "temperature": 0,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "chat_template_kwargs": {"enable_thinking": False},
}
# An answer may have twice the tokens of its piece, and this many more.
_SPARE_TOKENS = 48
_MIN_PIECE_TOKENS = 8
_OUT_OF_REACH = "The only prose is in HTML, a link, code or front matter, and is not edited."


@dataclass(frozen=True)
class Assignment:
    """A document, and which part of it is to be edited as what."""

    document: Document
    kind: str
    span: tuple[int, int]

    @staticmethod
    def of(document: Document, brief: Brief, kind: str | None, lines: object) -> "Assignment":
        name = display_name(document.path)
        named = kind_of(document.path, document.text) if kind is None else kind
        kind = checks.choice("kind", named, KINDS)
        if kind == "source" and brief.for_prose_only:
            raise HeadlongError(
                f"{name} is neither Markdown nor plain text, and presets are for prose in those."
            )
        if lines is None:
            return Assignment(document, kind, (0, len(document.text)))
        if len(pair := checks.items("lines", lines, "a first and a last line")) != 2:
            raise checks.refuse("lines", "a first and a last line", lines)
        starts = line_starts(document.text)
        first = checks.integer(f"The first line to edit in {name}", pair[0], 1, len(starts) - 1)
        last = checks.integer("The last line to edit", pair[1], low=first)
        return Assignment(document, kind, (starts[first - 1], starts[min(last, len(starts) - 1)]))


class Editor:
    def __init__(self, runner: RequestRunner, brief: Brief, options: Mapping[str, object]) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() & tagged(FIELDS, NO_EDIT):
            raise HeadlongError(f"Editing has no use for {name}: leave it out.")
        self._runner, self._brief, self._options = runner, brief, _FAITHFUL | given
        if given.keys() & {"search", "required_words", "glossary"} and "num_beams" not in given:
            del self._options["num_beams"]
        self._prompts = prompts = runner.builder.prompts
        self._chats = prompts.tokenizer.chat_template is not None
        if not self._chats and not prompts.has_encoder:
            raise HeadlongError(
                "This model only continues text. Editing needs a chat model, or one such as T5."
            )
        self._stand_ins = StandIns(prompts.tokenizer)
        self._checked = runner.builder.options(self._options)

    def plan(self, assignment: Assignment) -> list[Piece]:
        """Refuses a document that the model cannot edit."""
        if assignment.kind == "source":
            return self._source_pieces(assignment)
        document, span, cutter = assignment.document, assignment.span, self._cutter()
        blocks = markdown_blocks if assignment.kind == "markdown" else plain_blocks
        try:
            pieces = list(cutter.pieces(document, blocks(document.text), span))
        except HeadlongError as error:
            raise HeadlongError(f"{display_name(document.path)}: {error}") from None
        if not pieces and (stray := stray_prose(document.text, span)):
            return [Piece(*stray, "", None, lambda _: Revision(""))]
        return pieces

    def edit(
        self,
        plans: Sequence[tuple[Document, list[Piece]]],
        batch_size: int,
        advance: Callable[[], None] = lambda: None,
    ) -> Generator[Edit, None, None]:
        """`advance` is called for each piece."""
        tasks = (self._task(piece) for _, pieces in plans for piece in pieces)
        with closing(self._runner.in_order(tasks, batch_size)) as outcomes:
            for document, pieces in plans:
                started, stats, revisions = time.perf_counter(), Stats(), []
                for piece, outcome in zip(pieces, outcomes, strict=False):
                    revisions.append(revise(document, piece, outcome, stats))
                    advance()
                self._retry(document, pieces, revisions, stats, batch_size)
                stats.seconds = time.perf_counter() - started
                yield assemble(document, pieces, revisions, stats)

    def _retry(
        self,
        document: Document,
        pieces: list[Piece],
        revisions: list[Revision],
        stats: Stats,
        batch_size: int,
    ) -> None:
        """A small model that fails on a paragraph often manages it sentence by sentence."""
        failed = {at: pieces[at].split() for at, one in enumerate(revisions) if one.unanswered}
        retries = {at: one.second_try for at, one in enumerate(revisions) if one.second_try}
        tasks = map(self._task, chain(retries.values(), *failed.values()))
        with closing(self._runner.in_order(tasks, batch_size)) as outcomes:
            for at, piece in retries.items():
                second = revise(document, piece, next(outcomes), stats)
                if second.text != revisions[at].text and not second.unanswered:
                    revisions[at] = second
            for at, parts in failed.items():
                again = [revise(document, part, next(outcomes), stats) for part in parts]
                whole = joined(document.text, pieces[at].start, pieces[at].end, parts, again)
                answered = not all(one.unanswered for one in again)
                if answered and whole.unanswered_length < revisions[at].unanswered_length:
                    revisions[at] = whole

    def _cutter(self) -> ProseCutter:
        brief, prompts = self._brief, self._prompts
        if self._chats and not brief.examples and brief.instruction:
            brief = replace(brief, instruction=f"{brief.instruction} Reply with the text only.")
        frame = brief.chat("") if self._chats else brief.prefixed("")
        free = prompts.most_tokens - len(prompts.encode(frame, self._checked).tokens)
        piece_tokens = (free - _SPARE_TOKENS) // 3
        if piece_tokens < _MIN_PIECE_TOKENS:
            raise HeadlongError(
                f"The instruction leaves no room for text in this model's {prompts.most_tokens} "
                "tokens. Shorten it."
            )
        return ProseCutter(prompts.tokenizer, self._stand_ins, brief, self._chats, piece_tokens)

    def _source_pieces(self, assignment: Assignment) -> list[Piece]:
        document, (start, end) = assignment.document, assignment.span
        name, prompts = display_name(document.path), self._prompts
        if not self._stand_ins.can_write("a\n    b"):
            raise HeadlongError(
                f"{name} is taken for a source file, and this model's tokenizer drops line ends "
                "and indentation, so it can edit only Markdown and plain text."
            )
        too_long = HeadlongError(
            f"{name} and its answer do not fit in this model's {prompts.most_tokens} tokens. "
            "Choose a range of its lines."
        )
        if end - start > prompts.most_characters:
            raise too_long
        language = language_of(document.path)
        piece = source_piece(document.text, (start, end), language, self._brief, self._stand_ins)
        if piece is None:
            return []
        if (2 - prompts.has_encoder) * self._tokens(piece) + _SPARE_TOKENS > prompts.most_tokens:
            raise too_long
        return [piece]

    def _tokens(self, piece: Piece) -> int:
        return len(self._prompts.tokenizer.encode(piece.shown, special=False))

    def _task(self, piece: Piece) -> Task | HeadlongError:
        if piece.prompt is None:
            return HeadlongError(_OUT_OF_REACH)
        limit = 2 * self._tokens(piece) + _SPARE_TOKENS * (1 + 4 * ("\n" in piece.shown))
        options = {"max_new_tokens": limit, **self._options, "prediction": piece.shown}
        try:
            return self._runner.prepare(piece.prompt, with_terms_of([piece.shown], options))
        except HeadlongError as error:
            return error
