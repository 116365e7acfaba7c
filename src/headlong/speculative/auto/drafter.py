"""The default: the cheap sources, a trained drafter or a cheaper model, whichever is fastest."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Self

from headlong.core.batch import Scores, Steps
from headlong.core.draft import NO_DRAFT, Draft
from headlong.core.method import text_option
from headlong.core.request import Request
from headlong.speculative.auto.tree_builder import Grower
from headlong.speculative.constrained import Constrained
from headlong.speculative.draft_models.base import DraftModel
from headlong.speculative.draft_models.selection import (
    find_copy,
    names_trained,
    open_model,
    prepare_model,
    sharing_cache,
)
from headlong.speculative.drafter import MOST_DRAFT_TOKENS, Drafter, Drafting, Room, Sources
from headlong.speculative.nodes import Guess, Guesser, as_draft
from headlong.speculative.retrieval.combined import cheap_sources
from headlong.speculative.retrieval.source import known_sources
from headlong.speculative.sizing import worth_their_rows
from headlong.speculative.target import Target
from headlong.speculative.trained.drafter import foresee
from headlong.speculative.trained.loaded import Trained
from headlong.speculative.trained.proposer import Foresight, Manner
from headlong.speculative.usage import Record, Records

_OWN_COPY, _NO_MODEL = "auto", "none"
# Once one more row costs this share of a whole token, no draft repays the time to think of it.
_CROWDED = 0.88


@dataclass(frozen=True)
class Auto(Drafter):
    name = "auto"
    summary = (
        "The default. Copies, recalls, and runs a cheaper model, each where it is expected to be "
        "fastest, and sizes each tree from the measured cost of a pass and the acceptance so far."
    )

    model: str = text_option(
        _OWN_COPY,
        "A drafting model; auto is the target's int4 copy where it has one; or none. A trained "
        "drafter joins that copy.",
    )

    def prepare(self, request: Request, target: Target) -> None:
        request.index(known_sources)
        if self.model not in (_OWN_COPY, _NO_MODEL) and self._trained(target) is None:
            prepare_model(self.model, request, target)

    def sources(self, request: Request, target: Target) -> Sources:
        cheap = partial(cheap_sources, request, target)
        if self.model in (_OWN_COPY, _NO_MODEL):
            has_copy = self.model == _OWN_COPY and find_copy("int4", target)
            return Sources(cheap, "int4" if has_copy else None)
        return Sources(cheap, sharing_cache(self.model, target))

    def start(self, request: Request, target: Target) -> Drafting:
        name, records = self.model, target.experience.of(Records)
        foresight, foresight_record = None, records.setdefault(name, Record())
        if trained := self._trained(target):
            name, foresight = _OWN_COPY, foresee(trained, request, target, Manner())
        if name == _OWN_COPY:
            name = "int4" if find_copy("int4", target) else _NO_MODEL
        record = records.setdefault(name, Record())
        grower = None
        if name != _NO_MODEL:
            grower = Grower(
                request, open_model(name, request, target), record.agreement, record.form
            )
        start_cheap = partial(cheap_sources, request, target)
        alone = bool(foresight and not request.predictions and foresight_record.goes_unchallenged())
        choosing = _Choosing(start_cheap, grower, record, foresight, foresight_record, alone)
        return Constrained(choosing, request.constraint) if request.constraint else choosing

    def _trained(self, target: Target) -> Trained | None:
        return None if self.model in (_OWN_COPY, _NO_MODEL) else names_trained(self.model, target)


def _crowded(room: Room) -> bool:
    seconds, requests = room.costs.smooth_seconds, room.requests
    return requests > 1 and seconds(2 * requests) > (1 + _CROWDED) * seconds(requests)


class _Choosing(Drafting):
    def __init__(
        self,
        start_cheap: Callable[[], Guesser],
        grower: Grower | None,
        record: Record,
        foresight: Foresight | None,
        foresight_record: Record,
        unchallenged: bool,
    ) -> None:
        self._start_cheap = start_cheap
        self._cheap: Guesser | None = None
        # The tokens that the cheap sources have missed, while they rest.
        self._backlog: list[int] | None = []
        self._grower = grower
        self._record = record
        self._foresight, self._foresight_record = foresight, foresight_record
        # Merely following the answer, the cheap sources would take a twentieth of its time.
        self._unchallenged = unchallenged

    def _awake(self) -> Guesser:
        cheap = self._cheap = self._cheap or self._start_cheap()
        for token in self._backlog or ():
            cheap.advance(token)
        self._backlog = None
        return cheap

    def propose(self, room: Room) -> Draft | Steps[Draft]:
        if _crowded(room):
            self._backlog = self._backlog or []
            return NO_DRAFT
        if self._unchallenged and (foresight := self._foresight):
            if foresight.form.pace(room.costs, room.requests) < room.costs.seconds(room.requests):
                return foresight.propose(room)
            self._unchallenged = False
        guesses = worth_their_rows(
            islice(self._awake().guesses(room.depth), MOST_DRAFT_TOKENS), room
        )
        if room.prompt_rows or not room.depth:
            return as_draft(guesses)
        tokens = 1 + sum(guess.chance for guess in guesses)
        best_pace = room.costs.seconds(room.requests * (len(guesses) + 1)) / tokens
        if foresight := self._promising_foresight(room, best_pace):
            tokens = foresight.form.tokens
            best_pace = min(best_pace, foresight.form.pace(room.costs, room.requests))
        if (grower := self._grower) and (foresight is None or foresight.form.known):
            pace = grower.expected_pace(room, foresight)
            # That estimate knows nothing of answers that end. Like is compared with like.
            form = self._record.form
            shown = form.pace(room.costs, room.requests) if foresight and form.known else pace
            if self._model_promises(grower.model, shown, best_pace, tokens):
                return self._grown(grower.grow(room, self._awake(), pace, foresight), guesses)
        return foresight.propose(room) if foresight else as_draft(guesses)

    def _promising_foresight(self, room: Room, rival_pace: float) -> Foresight | None:
        foresight, record = self._foresight, self._foresight_record
        if foresight is None or not foresight.can_draft(room):
            return None
        hoped = foresight.form.pace(room.costs, room.requests) / record.optimism()
        promising = hoped < rival_pace or not foresight.form.known
        record.count(promising)
        return foresight if promising else None

    def _model_promises(
        self, model: DraftModel, pace: float, rival_pace: float, rival_tokens: float
    ) -> bool:
        hoped = pace / self._record.optimism()
        if hoped < rival_pace and not model.ready:
            # A model that has never run is not paid for on hope alone.
            saving = rival_pace - (hoped if self._record.ever_tried else pace)
            model.note_missed(max(0.0, saving) * rival_tokens)
        promising = hoped < rival_pace and model.ready
        self._record.count(promising)
        return promising

    def _grown(self, growing: Steps[list[Guess] | None], cheap: list[Guess]) -> Steps[Draft]:
        grown = yield from growing
        return as_draft(cheap if grown is None else grown)

    def observe(self, draft: Draft, scores: Scores) -> None:
        if self._backlog is None:
            self._awake().observe(draft, scores)
        if self._grower:
            self._grower.model.observe(draft, scores)
        self.overhear(draft, scores)

    def overhear(self, draft: Draft, scores: Scores) -> None:
        if self._foresight:
            self._foresight.observe(draft, scores)

    def advance(self, tokens: Sequence[int]) -> None:
        if self._cheap is None or self._backlog is not None:
            self._backlog = [*(self._backlog or ()), *tokens]
        else:
            for token in tokens:
                self._cheap.advance(token)
        if self._grower:
            self._grower.advance(tokens)
        if self._foresight:
            self._foresight.advance(tokens)

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._cheap = self._cheap and self._cheap.fork()
        forked._grower = self._grower and self._grower.fork()
        forked._foresight = self._foresight and self._foresight.fork()
        return forked

    def close(self) -> None:
        if self._cheap:
            self._cheap.close()
        if self._grower:
            self._grower.model.close()
        if self._foresight:
            self._foresight.close()
