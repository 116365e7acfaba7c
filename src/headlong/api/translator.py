"""Translates a document sentence by sentence, each distinct one once."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import groupby

from headlong.api.answers import (
    SPARE_TOKENS,
    PieceAnswerer,
    Question,
    faithful_options,
    piece_tokens,
    with_own_beams,
)
from headlong.api.assignments import naming
from headlong.api.directions import direction_of
from headlong.api.runner import RequestRunner
from headlong.api.terms import with_terms_of
from headlong.core.errors import HeadlongError
from headlong.core.result import Stats
from headlong.editing.assembly import EditPlan, add_cost, assemble
from headlong.editing.earlier import EarlierTranslation
from headlong.editing.formats.base import Format
from headlong.editing.house_style import spelt_out
from headlong.editing.languages import Language, parse_language
from headlong.editing.lexicon import detect_lexicon, lexicon_for
from headlong.editing.passages import passages
from headlong.editing.piece import Piece, PieceAnswer, Revision
from headlong.editing.projection import marked_phrases
from headlong.editing.result import Edit
from headlong.editing.segments import Segmenter
from headlong.editing.selection import Selection
from headlong.editing.stand_ins import StandIns
from headlong.editing.translating import TranslationTask
from headlong.editing.words import as_shown

# The source language is judged by about this many blocks, from all over the document.
_SAMPLE_BLOCKS, _SAMPLE_WORDS = 40, 400
# Other scripts can take several tokens for each of the source's.
_MAX_GROWTH = 3
# Each text to translate, with the numbers of its block and of its sentence in that.
_Wanted = dict[str, tuple[int, int]]


class Translator:
    def __init__(
        self,
        runner: RequestRunner,
        opened: Format,
        languages: tuple[Language | None, Language],
        options: Mapping[str, object],
        earlier: EarlierTranslation | None = None,
    ) -> None:
        """Refuses a document that the model cannot translate."""
        given, target = languages
        direction_of(runner, given, target)
        source = given or _detected(opened)
        with naming(opened.document):
            advice = f" If it is not in {source.name}, give source_language." * (not given)
            if (source.code, source.likely_script) == (target.code, target.likely_script):
                raise HeadlongError(f"It is in {target.name} already.{advice}")
            try:
                direction = direction_of(runner, source, target)
            except HeadlongError as error:
                raise HeadlongError(f"{error}{advice}") from None
        self._opened, self._earlier, self._given = opened, earlier, options
        self._options = faithful_options(options, "Translating") | dict(direction.options)
        self._outcomes: dict[str, PieceAnswer | HeadlongError] = {}
        self._stats, self._tokenizer = Stats(), runner.builder.prompts.tokenizer
        stand_ins = StandIns(self._tokenizer)
        self._task = TranslationTask(
            source,
            target,
            direction.brief,
            direction.is_chat_model,
            self._translation_of,
            stand_ins.can_write,
        )
        tokens = piece_tokens(
            runner, self._task.prompt("a"), with_own_beams(self._options, options)
        )
        self._segmenter = Segmenter(self._tokenizer, stand_ins, False, tokens)

    def translate(
        self, answerer: PieceAnswerer, mark: str, progress: Callable[[int], Callable[[], None]]
    ) -> Edit:
        """`progress` gets the number of requests, and returns what to call after each."""
        started, segments = time.perf_counter(), list(self._segmenter.segments(self._opened))
        pieces = list(map(self._task.piece, segments))
        wanted: _Wanted = {}
        for block, (_, own) in enumerate(groupby(segments, lambda one: id(one.block))):
            for sentence, segment in enumerate(own):
                for text in (as_shown(segment.words), *marked_phrases(segment.words)):
                    wanted.setdefault(text, (block, sentence))
        self._ask(answerer, wanted, progress(len(wanted)))
        revisions = list(map(self._revision, pieces))
        others = {
            at: self._task.other_pieces(segments[at])
            for at, revision in enumerate(revisions)
            if revision.unanswered
        }
        while again := {at: piece for at, rest in others.items() if (piece := next(rest, None))}:
            new = {one.shown: wanted[pieces[at].shown] for at, one in again.items()}
            self._ask(
                answerer,
                {text: new[text] for text in new if text not in self._outcomes},
                lambda: None,
            )
            for at, piece in again.items():
                if not (revision := self._revision(piece)).unanswered:
                    revisions[at] = revision
                    del others[at]
        plan = EditPlan(Selection(self._opened), pieces)
        done = assemble(plan, revisions, self._stats, mark=mark)
        self._stats.seconds = time.perf_counter() - started
        return done

    def _revision(self, piece: Piece) -> Revision:
        return self._task.revision(self._opened.text, piece, self._outcomes[piece.shown])

    def _ask(self, answerer: PieceAnswerer, wanted: _Wanted, advance: Callable[[], None]) -> None:
        with closing(answerer.answers(self._questions(wanted))) as outcomes:
            for (text, (block, _)), outcome in zip(wanted.items(), outcomes, strict=True):
                self._outcomes[text] = outcome
                add_cost(self._stats, outcome)
                if self._earlier and isinstance(outcome, PieceAnswer):
                    self._earlier.observe(block, outcome.text)
                advance()

    def _questions(self, wanted: _Wanted) -> Iterator[Question]:
        for text, place in wanted.items():
            limit = _MAX_GROWTH * self._tokenizer.count(text) + SPARE_TOKENS
            options = with_terms_of([text], {"max_new_tokens": limit, **self._options})
            if options.get("glossary") or options.get("required_words"):
                # A term that is forced on the model is unlikely, and no sign of an invention.
                options["logprobs"] = None
            else:
                # Only a sentence with a term pays for the search that enforces it.
                options |= {"glossary": None, "search": self._options.get("search")}
            if self._earlier:
                options["prediction"] = self._earlier.prediction(*place)
            given = {name: value for name, value in options.items() if value is not None}
            yield Question(self._task.prompt(text), with_own_beams(given, self._given), text)

    def _translation_of(self, phrase: str) -> str:
        outcome = self._outcomes.get(phrase)
        return (
            outcome.text.strip()
            if isinstance(outcome, PieceAnswer) and outcome.text.strip()
            else phrase
        )


def _detected(opened: Format) -> Language:
    blocks = opened.blocks[:: len(opened.blocks) // _SAMPLE_BLOCKS + 1]
    runs = (run for block in blocks for run in passages(opened.text, block))
    words = [word for run in runs for word in spelt_out(run)]
    sample = words[:: len(words) // _SAMPLE_WORDS + 1]
    return parse_language(detect_lexicon(sample, lexicon_for("en")).language) or Language("en")
