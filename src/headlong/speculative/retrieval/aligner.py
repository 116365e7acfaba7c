"""Follows the answer through the texts it may copy, and guesses how it goes on."""

import copy
from collections.abc import Iterator
from typing import Self, TypeAlias

from headlong.core.draft import Origin
from headlong.core.request import Request
from headlong.speculative.nodes import DraftNode, Retriever
from headlong.speculative.retrieval.cursors import Cursor, after_edit, matches, starts
from headlong.speculative.retrieval.match_kinds import MatchKind, match_acceptance
from headlong.speculative.retrieval.source import CopySource, known_sources
from headlong.speculative.target import Target
from headlong.speculative.trees import Branch, likeliest_first

# After this many tokens in a row from one place, looking for other places is wasted time.
_SETTLED_RUN = 4
# A match anywhere becomes the place that the model copies from once it is this long.
_CONVINCING_RUN = 3
_MAX_PLACES = 8
# An introduction such as "Here is the corrected text:" ends in one of these.
_INTRODUCTION_ENDS = ("\n", ":", '"')

# The places that agree on the next token, likeliest first, each with its offset after that token.
Voters: TypeAlias = list[tuple[Cursor, int]]
Votes: TypeAlias = dict[int, Voters]


class Aligner(Retriever):
    """Keeps a few places in the sources, of which each predicts the next token.

    Every token of the answer shows which were right, whether or not their guesses were sent to
    the model. So the rates keep up to date at no cost while drafting is off.
    """

    def __init__(self, request: Request, target: Target) -> None:
        self._vocabulary = vocabulary = request.vocabulary
        self._acceptance = target.tenant_state.of(match_acceptance)
        self._end_tokens = request.options.eos_token_id
        self._known = request.index(known_sources)
        *predictions, given = self._known
        self._answer = CopySource(Origin.OUTPUT, (), vocabulary)

        self._starts = [Cursor(source, 0, MatchKind.BEGINNING, 0) for source in predictions]
        self._starts += starts(given, given.offsets[request.focus], vocabulary.starts_with_space)
        self.votes = self._vote(self._starts)
        # Where the model last copied, and how many tokens of the answer it had written by then.
        self._left = max(self._starts, key=self._probability)
        self._left_at = 0
        self._copying_began = False
        self._learning = True

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._answer = self._answer.fork()

        def moved(place: Cursor) -> Cursor:
            return place._replace(source=forked._answer) if place.source is self._answer else place

        forked._left = moved(self._left)
        forked.votes = {
            token: [(moved(place), after) for place, after in voters]
            for token, voters in self.votes.items()
        }
        return forked

    def imagine(self) -> Self:
        imagined = self.fork()
        imagined._learning = False
        return imagined

    def advance(self, token: int) -> None:
        for guess, voters in self.votes.items() if self._learning else ():
            # A guess counts only if all likelier ones were wrong, which is how guesses() uses it.
            self._acceptance.record(voters[0][0].kind, guess == token)
            if guess == token:
                break
        self._answer.append(token)
        spelling = self._vocabulary.spell(token)
        places = [
            place.after_match(place.offset + len(spelling))
            for voters in self.votes.values()
            for place, _ in voters
            if place.source.text.startswith(spelling, place.offset)
        ]
        followed = [p for p in places if p.clue is MatchKind.ALIGNED or p.run >= _CONVINCING_RUN]
        if followed:
            self._left = max(followed, key=self._probability)
            self._left_at = len(self._answer.codes)
            self._copying_began |= self._left.run >= _SETTLED_RUN
        if not followed or self._left.run < _SETTLED_RUN:
            places += self._new_places(spelling)
        self.votes = self._vote(places)

    def guesses(self, depth: int) -> Iterator[DraftNode]:
        def branches(voters: Voters | None) -> Iterator[Branch[Voters]]:
            return self.branches(self.votes if voters is None else self.votes_after(voters))

        return likeliest_first(branches, depth, self._end_tokens)

    def branches(self, votes: Votes) -> Iterator[Branch[Voters]]:
        unclaimed = 1.0
        for token, voters in votes.items():
            leader = voters[0][0]
            probability = unclaimed * self._probability(leader)
            unclaimed -= probability
            yield token, probability, leader.source.origin, voters

    def confidence(self, votes: Votes) -> float:
        """The probability of the first branch."""
        for voters in votes.values():
            return self._probability(voters[0][0])
        return 0.0

    def votes_after(self, voters: Voters) -> Votes:
        """Were their token written."""
        return self._vote([place.after_match(after) for place, after in voters])

    def _probability(self, place: Cursor) -> float:
        return self._acceptance.estimates[place.kind]

    def _new_places(self, spelling: str) -> Iterator[Cursor]:
        answer = self._answer
        if edit_tokens := len(answer.codes) - self._left_at:
            written = answer.text[answer.offsets[self._left_at] :]
            yield from after_edit(self._left, written, edit_tokens)
        for source in (*self._known, answer):
            yield from matches(source, answer, self._left)
        if not self._copying_began and spelling.endswith(_INTRODUCTION_ENDS):
            yield from (place._replace(grade=1) for place in self._starts)

    def _vote(self, places: list[Cursor]) -> Votes:
        if len(places) > 1:
            places = sorted(places, key=self._probability, reverse=True)
        votes: Votes = {}
        seen: set[tuple[CopySource, int]] = set()
        for place in places:
            spot = (place.source, place.offset)
            if spot not in seen and len(seen) < _MAX_PLACES:
                seen.add(spot)
                if step := place.source.token_at(place.offset):
                    votes.setdefault(step[0], []).append((place, step[1]))
        return votes
