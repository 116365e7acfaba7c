"""Follows the answer through the texts it may copy, and guesses how it goes on."""

import copy
import math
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

# After this many tokens in a row from one cursor, looking for others is wasted time.
_SETTLED_RUN = 4
# A match anywhere becomes the cursor that the model copies from once it is this long.
_CONVINCING_RUN = 3
_MAX_CURSORS = 8
# An introduction such as "Here is the corrected text:" ends in one of these.
_INTRODUCTION_ENDS = ("\n", ":", '"')

# The cursors that agree on the next token, likeliest first, each with its offset after that token.
Voters: TypeAlias = list[tuple[Cursor, int]]
Votes: TypeAlias = dict[int, Voters]


class Aligner(Retriever):
    """Keeps a few cursors in the sources, of which each predicts the next token.

    Every token of the answer shows which were right, whether or not their guesses were sent to
    the model. So the rates keep up to date at no cost while drafting is off.
    """

    def __init__(self, request: Request, target: Target) -> None:
        self._vocabulary = vocabulary = request.vocabulary
        self._acceptance = target.tenant_state.of(match_acceptance)
        self._end_tokens = request.options.eos_token_id
        self._first_timestamp = request.timestamps.first if request.timestamps else math.inf
        self._known = request.index(known_sources)
        predictions, given = self._known[: len(request.predictions)], self._known[-1]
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
        forked._answer, forked._learning = self._answer.fork(), False

        def moved(cursor: Cursor) -> Cursor:
            in_answer = cursor.source is self._answer
            return cursor._replace(source=forked._answer) if in_answer else cursor

        forked._left = moved(self._left)
        forked.votes = {
            token: [(moved(cursor), after) for cursor, after in voters]
            for token, voters in self.votes.items()
        }
        return forked

    def advance(self, token: int) -> None:
        # No source has timestamps, and copying goes on after them.
        if token >= self._first_timestamp:
            return
        for guess, voters in self.votes.items() if self._learning else ():
            # A token counts only if all likelier ones were wrong, as `branches` assumes.
            self._acceptance.record(voters[0][0].kind, guess == token)
            if guess == token:
                break
        self._answer.append(token)
        spelling = self._vocabulary.spell(token)
        cursors = [
            cursor.after_match(cursor.offset + len(spelling))
            for voters in self.votes.values()
            for cursor, _ in voters
            if cursor.source.text.startswith(spelling, cursor.offset)
        ]
        followed = [p for p in cursors if p.match is MatchKind.ALIGNED or p.run >= _CONVINCING_RUN]
        if followed:
            self._left = max(followed, key=self._probability)
            self._left_at = len(self._answer.codes)
            self._copying_began |= self._left.run >= _SETTLED_RUN
        if not followed or self._left.run < _SETTLED_RUN:
            cursors += self._new_cursors(spelling)
        self.votes = self._vote(cursors)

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
        """The votes after their token, if it is accepted."""
        return self._vote([cursor.after_match(after) for cursor, after in voters])

    def _probability(self, cursor: Cursor) -> float:
        return self._acceptance.estimates[cursor.kind]

    def _new_cursors(self, spelling: str) -> Iterator[Cursor]:
        answer = self._answer
        if edit_tokens := len(answer.codes) - self._left_at:
            written = answer.text[answer.offsets[self._left_at] :]
            yield from after_edit(self._left, written, edit_tokens)
        for source in (*self._known, answer):
            yield from matches(source, answer, self._left)
        if not self._copying_began and spelling.endswith(_INTRODUCTION_ENDS):
            yield from (cursor._replace(grade=1) for cursor in self._starts)

    def _vote(self, cursors: list[Cursor]) -> Votes:
        if len(cursors) > 1:
            cursors = sorted(cursors, key=self._probability, reverse=True)
        votes: Votes = {}
        seen: set[tuple[CopySource, int]] = set()
        for cursor in cursors:
            spot = (cursor.source, cursor.offset)
            if spot not in seen and len(seen) < _MAX_CURSORS:
                seen.add(spot)
                if step := cursor.source.token_at(cursor.offset):
                    votes.setdefault(step[0], []).append((cursor, step[1]))
        return votes
