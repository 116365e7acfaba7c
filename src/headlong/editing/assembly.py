"""From the answers to a document's pieces to the edited document."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import fields

from headlong.core.errors import HeadlongError
from headlong.core.result import Result, Stats
from headlong.editing.house_style import check_encodable
from headlong.editing.piece import Objection, Piece, Revision, UnusableError
from headlong.editing.result import Edit, Skipped
from headlong.editing.words import line_starts
from headlong.files.document import Document
from headlong.files.patch import unified_diff


def revise(
    document: Document, piece: Piece, outcome: Result | HeadlongError, stats: Stats
) -> Revision:
    """Adds the cost of the answer to `stats`."""
    answer = ""
    try:
        if isinstance(outcome, HeadlongError):
            raise UnusableError(str(outcome))
        answer = outcome.text
        for name in (field.name for field in fields(Stats)):
            setattr(stats, name, getattr(stats, name) + getattr(outcome.stats, name))
        if outcome.finish_reason == "length":
            raise UnusableError("The answer was cut off at its token limit.")
        for char in "\0\N{REPLACEMENT CHARACTER}":
            if answer.count(char) > piece.shown.count(char):
                raise UnusableError("The answer has a broken character.")
        revision = piece.rewrite(answer)
        check_encodable(revision.text, document)
    except UnusableError as error:
        whole = Objection(piece.start, piece.end, answer, str(error))
        return Revision(document.text[piece.start : piece.end], unanswered=(whole,))
    return revision


def joined(
    text: str, start: int, end: int, pieces: Sequence[Piece], revisions: Sequence[Revision]
) -> Revision:
    """The revision of text[start:end], from the revisions of the pieces within it."""
    parts = []
    for piece, revision in zip(pieces, revisions, strict=True):
        parts += [text[start : piece.start], revision.text]
        start = piece.end
    return Revision(
        "".join([*parts, text[start:end]]),
        tuple(change for revision in revisions for change in revision.dropped),
        tuple(part for revision in revisions for part in revision.unanswered),
    )


def assemble(
    document: Document, pieces: Sequence[Piece], revisions: Sequence[Revision], stats: Stats
) -> Edit:
    old, starts = document.text, line_starts(document.text)

    def reported(objection: Objection) -> Skipped:
        start, end, answer, reason = objection
        line = bisect_right(starts, start)
        return Skipped(line=line, text=old[start:end], answer=answer, reason=reason)

    whole = joined(old, 0, len(old), pieces, revisions)
    failures = (revision.unanswered for revision in revisions if revision.unanswered)
    return Edit(
        text=whole.text,
        original=old,
        patch=unified_diff(document.path, document.encoded(old), document.encoded(whole.text)),
        pieces=len(pieces),
        skipped=[reported(parts[0]._replace(end=parts[-1].end)) for parts in failures],
        dropped=list(map(reported, whole.dropped)),
        stats=stats,
    )
