"""From the answers to a document's pieces to the edited document."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

from headlong.core.errors import HeadlongError
from headlong.core.result import Stats
from headlong.editing.formats.base import Format, Splice, in_order, spliced
from headlong.editing.piece import MARKUP, Objection, Piece, PieceAnswer, Revision, UnusableError
from headlong.editing.result import Change, Edit, Skipped
from headlong.editing.selection import Selection
from headlong.editing.splices import Suggestion, between_anchors, suggestions
from headlong.editing.validation import harmless
from headlong.files.patch import unified_diff

# Whether to apply these splices.
Reviewer = Callable[[Format, Sequence[Splice]], bool]


@dataclass(frozen=True)
class EditPlan:
    selection: Selection
    pieces: Sequence[Piece]
    # Whether its changes are corrections, each of which stands by itself.
    by_word: bool = False

    @property
    def opened(self) -> Format:
        return self.selection.opened


def add_cost(stats: Stats, outcome: PieceAnswer | HeadlongError) -> None:
    if isinstance(outcome, PieceAnswer) and outcome.stats:
        for name in (field.name for field in fields(Stats)):
            setattr(stats, name, getattr(stats, name) + getattr(outcome.stats, name))


def revise(text: str, piece: Piece, outcome: PieceAnswer | HeadlongError) -> Revision:
    answer = ""
    try:
        if isinstance(outcome, HeadlongError):
            raise UnusableError(str(outcome))
        answer = outcome.text
        if outcome.cut_off:
            raise UnusableError("The answer was cut off at its token limit.")
        for char in "\0\N{REPLACEMENT CHARACTER}":
            if answer.count(char) > piece.shown.count(char):
                raise UnusableError("The answer has a broken character.")
        revision = piece.rewrite(answer)
        between_anchors(text, piece, revision.text)
    except UnusableError as error:
        return failed(text, piece, answer, str(error))
    return revision


def failed(text: str, piece: Piece, answer: str, reason: str) -> Revision:
    whole = Objection(piece.start, piece.end, answer, reason)
    return Revision(text[piece.start : piece.end], unanswered=(whole,))


def joined(
    text: str, whole: Piece, pieces: Sequence[Piece], revisions: Sequence[Revision]
) -> Revision:
    """The revision of a piece, from the revisions of the pieces within it."""
    pairs = zip(pieces, revisions, strict=True)
    splices = (Splice(piece.start, piece.end, revision.text) for piece, revision in pairs)
    return Revision(
        spliced(text, splices, whole.start, whole.end),
        tuple(change for revision in revisions for change in revision.dropped),
        tuple(part for revision in revisions for part in revision.unanswered),
    )


def assemble(
    plan: EditPlan,
    revisions: Sequence[Revision],
    stats: Stats,
    review: Reviewer | None = None,
    mark: str = "",
) -> Edit:
    """A `mark` is put before each piece that has no usable answer."""
    opened, selection = plan.opened, plan.selection
    taken, failures = _checked(plan, revisions)
    if review:
        chosen = [one for one in taken if review(opened, one.splices)]
        taken = taken if len(chosen) == len(taken) else harmless(opened, chosen)
    splices = in_order(splice for one in taken for splice in one.splices)
    marks = _marks(opened, taken, [piece for piece, _ in failures], mark)
    saved = opened.save([*marks, *splices], [piece.start for piece, _ in failures])
    document, ignored = opened.document, selection.ignored_words
    dropped = [
        change
        for revision in revisions
        for change in revision.dropped
        if selection.allows(change.start, change.end)
        and not (ignored and ignored.fullmatch(opened.text, change.start, change.end))
    ]
    is_text = document.archive is None
    return Edit(
        text=saved.text,
        original=opened.visible(opened.text),
        patch=unified_diff(document.path, document.content, saved.content) if is_text else b"",
        pieces=len(plan.pieces),
        skipped=[_reported(opened, one) for one in sorted(failure for _, failure in failures)],
        dropped=[_reported(opened, change) for change in sorted(dropped)],
        changes=[change_of(opened, splice) for splice in splices],
        content=saved.content,
        stats=stats,
    )


def _checked(
    plan: EditPlan, revisions: Sequence[Revision]
) -> tuple[list[Suggestion], list[tuple[Piece, Objection]]]:
    """What can be applied, and one objection for each piece that has failed."""
    opened, selection = plan.opened, plan.selection
    offered, failures = [], {}
    for piece, revision in zip(plan.pieces, revisions, strict=True):
        parts = [one for one in revision.unanswered if selection.touches(one.start, one.end)]
        if parts:
            failures[id(piece)] = piece, parts[0]._replace(end=parts[-1].end)
        offered += [
            one
            for one in suggestions(opened.text, piece, revision.text, plan.by_word)
            if selection.allows(one.splices[0].start, one.splices[-1].end)
        ]
    offered.sort(key=lambda one: one.splices[0].start)
    taken = harmless(opened, offered)
    kept = set(map(id, taken))
    for piece, splices in (one for one in offered if id(one) not in kept):
        answer = spliced(opened.text, splices, piece.start, piece.end)
        failures.setdefault(id(piece), (piece, Objection(piece.start, piece.end, answer, MARKUP)))
    return taken, list(failures.values())


def _marks(
    opened: Format, taken: Sequence[Suggestion], unfinished: Sequence[Piece], mark: str
) -> list[Splice]:
    if not (mark and unfinished) or opened.flags_unfinished:
        return []
    marks = [
        Suggestion(piece, [Splice(piece.start, piece.start, piece.block.syntax.escape(mark) + " ")])
        for piece in unfinished
        if piece.block
    ]
    kept = set(map(id, harmless(opened, [*taken, *marks])))
    return [one.splices[0] for one in marks if id(one) in kept]


def change_of(opened: Format, splice: Splice) -> Change:
    start, end = opened.position(splice.start), opened.position(splice.end)
    return Change(
        line=start.line,
        column=start.column,
        end_line=end.line,
        end_column=end.column,
        text=opened.visible(opened.text[splice.start : splice.end]),
        replacement=opened.visible(splice.text),
        part=start.part,
    )


def _reported(opened: Format, objection: Objection) -> Skipped:
    start, end, answer, reason = objection
    line, column, part = opened.position(start)
    text, answer = opened.visible(opened.text[start:end]), opened.visible(answer)
    return Skipped(line=line, text=text, answer=answer, reason=reason, column=column, part=part)
