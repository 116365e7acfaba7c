"""Translates a document sentence by sentence, each distinct one once."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from headlong.core.result import Result, Stats
from headlong.editing.assembly import EditPlan, add_cost, assemble, revise
from headlong.editing.earlier import EarlierTranslation
from headlong.editing.formats.base import Format
from headlong.editing.house_style import spelt_out
from headlong.editing.languages import Language, parse_language
from headlong.editing.lexicon import detect_lexicon, lexicon_for
from headlong.editing.passages import passages
from headlong.editing.projection import marked_phrases
from headlong.editing.result import Edit
from headlong.editing.segments import Segment, Segmenter
from headlong.editing.selection import Selection
from headlong.editing.stand_ins import StandIns
from headlong.editing.translating import TranslationTask, with_names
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
        self._outcomes: dict[str, Result | HeadlongError] = {}
        self._stats, self._tokenizer = Stats(), runner.builder.prompts.tokenizer
        self._task = TranslationTask(
            source, target, direction.brief, direction.is_chat_model, self._translation_of
        )
        frame = self._task.prompt("a")
        tokens = piece_tokens(runner, frame, with_own_beams(self._options, options))
        self._segmenter = Segmenter(self._tokenizer, StandIns(self._tokenizer), False, tokens)

    def translate(
        self, answerer: PieceAnswerer, mark: str, progress: Callable[[int], Callable[[], None]]
    ) -> Edit:
        """`progress` gets the number of requests, and returns what to call after each."""
        started, text = time.perf_counter(), self._opened.text
        segments = list(self._segmenter.segments(self._opened))
        places = [
            (block, sentence)
            for block, (_, own) in enumerate(groupby(segments, lambda one: id(one.block)))
            for sentence, _ in enumerate(own)
        ]
        wanted = self._wanted(segments, places)
        self._ask(answerer, wanted, progress(len(wanted)))
        pieces = list(map(self._task.piece, segments))
        revisions = [revise(text, piece, self._outcomes[piece.shown]) for piece in pieces]
        # What has lost a placeholder or a number often keeps a made-up name for it.
        again = {at: with_names(segments[at]) for at, one in enumerate(revisions) if one.unanswered}
        wanted = self._wanted(list(again.values()), [places[at] for at in again])
        self._ask(answerer, wanted, lambda: None)
        for at, segment in again.items():
            piece = self._task.piece(segment)
            if not (second := revise(text, piece, self._outcomes[piece.shown])).unanswered:
                revisions[at] = second
        done = assemble(
            EditPlan(Selection(self._opened), pieces), revisions, self._stats, mark=mark
        )
        self._stats.seconds = time.perf_counter() - started
        return done

    def _wanted(self, segments: Sequence[Segment], places: Sequence[tuple[int, int]]) -> _Wanted:
        wanted: _Wanted = {}
        for segment, place in zip(segments, places, strict=True):
            for text in (as_shown(segment.words), *marked_phrases(segment.words)):
                if text not in self._outcomes:
                    wanted.setdefault(text, place)
        return wanted

    def _ask(self, answerer: PieceAnswerer, wanted: _Wanted, advance: Callable[[], None]) -> None:
        with closing(answerer.answers(self._questions(wanted))) as outcomes:
            for (text, (block, _)), outcome in zip(wanted.items(), outcomes, strict=True):
                self._outcomes[text] = outcome
                add_cost(self._stats, outcome)
                if self._earlier and isinstance(outcome, Result):
                    self._earlier.observe(block, outcome.text)
                advance()

    def _questions(self, wanted: _Wanted) -> Iterator[Question]:
        for text, place in wanted.items():
            limit = _MAX_GROWTH * self._tokenizer.count(text) + SPARE_TOKENS
            options = with_terms_of([text], {"max_new_tokens": limit, **self._options})
            if not options.get("glossary"):
                # Only a sentence with a term pays for the search that enforces it.
                options |= {"glossary": None, "search": self._options.get("search")}
            if self._earlier:
                options["prediction"] = self._earlier.prediction(*place)
            given = {name: value for name, value in options.items() if value is not None}
            yield Question(self._task.prompt(text), with_own_beams(given, self._given), text)

    def _translation_of(self, phrase: str) -> str:
        outcome = self._outcomes.get(phrase)
        return (
            outcome.text.strip() if isinstance(outcome, Result) and outcome.text.strip() else phrase
        )


def _detected(opened: Format) -> Language:
    blocks = opened.blocks[:: len(opened.blocks) // _SAMPLE_BLOCKS + 1]
    runs = (run for block in blocks for run in passages(opened.text, block))
    words = [word for run in runs for word in spelt_out(run)]
    sample = words[:: len(words) // _SAMPLE_WORDS + 1]
    return parse_language(detect_lexicon(sample, lexicon_for("en")).language) or Language("en")
