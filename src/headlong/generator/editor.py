"""Edits documents: the pieces of all of them share one batch."""

import time
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from itertools import accumulate

from headlong.core import checks
from headlong.core.errors import HeadlongError, unknown_name
from headlong.core.result import Result, Stats
from headlong.editing.blocks import markdown_blocks, plain_blocks
from headlong.editing.briefs import UNUSED_OPTIONS, Brief
from headlong.editing.kinds import KINDS, kind_of, language_of
from headlong.editing.piece import Piece, UnusableError
from headlong.editing.prose import ProseCutter
from headlong.editing.result import Edit, Skipped
from headlong.editing.source import source_piece
from headlong.editing.stand_ins import StandIns
from headlong.editing.words import split_lines
from headlong.files.document import Document
from headlong.files.encoding import display_name
from headlong.files.patch import unified_diff
from headlong.generator.runner import Runner, Task
from headlong.text.terms import with_terms_of

# A checkpoint's own defaults are for writing, and would keep it from copying.
_FAITHFUL = {
    "temperature": 0,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
}
# An answer may have twice the tokens of its piece, and this many more.
_SPARE_TOKENS = 48
_LEAST_ROOM = 8


@dataclass(frozen=True)
class Assignment:
    """A document, and which part of it is to be edited as what."""

    document: Document
    kind: str
    span: tuple[int, int]

    @staticmethod
    def of(document: Document, brief: Brief, kind: object, lines: object) -> "Assignment":
        name = display_name(document.path)
        kind = kind_of(document.path, document.text) if kind is None else kind
        if not isinstance(kind, str) or kind not in KINDS:
            raise unknown_name("kind", kind, KINDS)
        if kind == "source" and brief.for_prose_only:
            raise HeadlongError(
                f"{name} is taken for a source file, and the presets are for prose. Give an "
                "instruction, or set kind to text or markdown."
            )
        if lines is None:
            return Assignment(document, kind, (0, len(document.text)))
        if len(pair := checks.items("lines", lines, "a first and a last line")) != 2:
            raise checks.refuse("lines", "a first and a last line", lines)
        starts = _line_starts(document.text)
        first = checks.integer(f"The first line to edit in {name}", pair[0], 1, len(starts) - 1)
        last = checks.integer("The last line to edit", pair[1], low=first)
        return Assignment(document, kind, (starts[first - 1], starts[min(last, len(starts) - 1)]))


class Editor:
    def __init__(self, runner: Runner, brief: Brief, options: Mapping[str, object]) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() & UNUSED_OPTIONS:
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
        text, (first, last) = assignment.document.text, assignment.span
        blocks = (markdown_blocks if assignment.kind == "markdown" else plain_blocks)(text)
        chosen = (
            replace(block, lines=lines)
            for block in blocks
            if (lines := [line for line in block.lines if first <= line[0] < last])
        )
        return list(self._cutter().pieces(text, chosen))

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
                yield _assemble(document, pieces, outcomes, advance)

    def _cutter(self) -> ProseCutter:
        brief, prompts = self._brief, self._prompts
        if self._chats and not brief.examples and brief.instruction:
            brief = replace(brief, instruction=f"{brief.instruction} Reply with the text only.")
        frame = brief.chat("") if self._chats else brief.prefixed("")
        free = prompts.most_tokens - len(prompts.encode(frame, self._checked).tokens)
        room = (free - _SPARE_TOKENS) // 3
        if room < _LEAST_ROOM:
            raise HeadlongError(
                f"The instruction leaves no room for text in this model's {prompts.most_tokens} "
                "tokens. Shorten it."
            )
        return ProseCutter(prompts.tokenizer, self._stand_ins, brief, self._chats, room)

    def _source_pieces(self, assignment: Assignment) -> list[Piece]:
        document, (start, end) = assignment.document, assignment.span
        name, prompts = display_name(document.path), self._prompts
        if not self._stand_ins.can_write("a\n    b"):
            raise HeadlongError(
                f"{name} is taken for a source file, and this model's tokenizer drops line ends "
                "and indentation. Use a chat model, or set kind to text or markdown."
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
        limit = 2 * self._tokens(piece) + _SPARE_TOKENS * (1 + 4 * ("\n" in piece.shown))
        options = {"max_new_tokens": limit, **self._options, "prediction": piece.shown}
        try:
            return self._runner.prepare(piece.prompt, with_terms_of([piece.shown], options))
        except HeadlongError as error:
            return error


def _assemble(
    document: Document,
    pieces: list[Piece],
    outcomes: Iterator[Result | HeadlongError],
    advance: Callable[[], None],
) -> Edit:
    started, old = time.perf_counter(), document.text
    line_starts, stats = _line_starts(old), Stats()
    parts, skipped, end = [], [], 0
    for piece, outcome in zip(pieces, outcomes, strict=False):
        text = old[piece.start : piece.end]
        try:
            text = _new_text(piece, outcome, document)
        except UnusableError as error:
            line = bisect_right(line_starts, piece.start)
            answer = outcome.text if isinstance(outcome, Result) else ""
            skipped.append(Skipped(line=line, text=text, answer=answer, reason=str(error)))
        parts += [old[end : piece.start], text]
        end = piece.end
        if isinstance(outcome, Result):
            for name in (field.name for field in fields(Stats)):
                setattr(stats, name, getattr(stats, name) + getattr(outcome.stats, name))
        advance()
    new = "".join([*parts, old[end:]])
    patch = unified_diff(document.path, document.encoded(old), document.encoded(new))
    stats.seconds = time.perf_counter() - started
    return Edit(
        text=new, original=old, patch=patch, pieces=len(pieces), skipped=skipped, stats=stats
    )


def _new_text(piece: Piece, outcome: Result | HeadlongError, document: Document) -> str:
    if isinstance(outcome, HeadlongError):
        raise UnusableError(str(outcome))
    if outcome.finish_reason == "length":
        raise UnusableError("The answer was cut off at its token limit.")
    for sign in "\0\N{REPLACEMENT CHARACTER}":
        if outcome.text.count(sign) > piece.shown.count(sign):
            raise UnusableError("The answer has a broken character.")
    text = piece.rewrite(outcome.text)
    try:
        document.encoded(text)
    except UnicodeEncodeError as error:
        sign = error.object[error.start]
        raise UnusableError(f"The answer has {sign!r}, which {document.encoding} lacks.") from None
    return text


def _line_starts(text: str) -> list[int]:
    return list(accumulate(map(len, split_lines(text)), initial=0))
