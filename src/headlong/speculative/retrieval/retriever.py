"""One draft tree from the aligner, the suffix indexes and the successor table."""

import copy
from collections.abc import Iterator
from typing import NamedTuple, Self, TypeAlias

from headlong.core.batch import Scores
from headlong.core.draft import Draft, Origin
from headlong.core.request import Request
from headlong.speculative.nodes import DraftNode, Retriever
from headlong.speculative.retrieval import evidence as kinds
from headlong.speculative.retrieval.aligner import Aligner, Votes
from headlong.speculative.retrieval.evidence import (
    Evidence,
    count_grade,
    evidence_acceptance,
    length_grade,
    probability_grade,
)
from headlong.speculative.retrieval.recycler import Recycler
from headlong.speculative.retrieval.stores import SuffixIndexes, kept
from headlong.speculative.retrieval.successors import WIDTH, Shares, Successors
from headlong.speculative.retrieval.suffix_index import (
    BREAK,
    Suffix,
    SuffixMatch,
    extended,
    followed,
)
from headlong.speculative.target import Target
from headlong.speculative.trees import Branch, likeliest_first

# Beside a token that is this likely, others seldom earn a row, so nothing is looked up.
_SURE = 0.8
# A row's share counts as its odds, but a share of 1 is no certainty.
_WHOLE_SHARE = 1.3
# The aligner's probabilities can round to a sum of 1, whose odds have no value.
_MIN_UNCLAIMED = 1e-4


class _Candidates(NamedTuple):
    """What is expected after one context."""

    context: Suffix
    votes: Votes
    match: SuffixMatch | None
    sure: bool
    evidence: list[Evidence]
    # Empty where the aligner speaks alone.
    weights: dict[int, float]


# A node is its parent's candidates and its own token.
_Node: TypeAlias = tuple[_Candidates, int]


class CombinedRetriever(Retriever):
    """Every token of the answer shows how reliable its evidence was, drafted or not."""

    def __init__(self, request: Request, target: Target) -> None:
        sampled = request.options.temperature > 0
        self._aligner = Aligner(request, target)
        self._indexes = SuffixIndexes(request, target)
        self._successors = kept(Successors, target)
        self._acceptance = target.tenant_state.of(evidence_acceptance, sampled)
        self._recycler = Recycler(request, target, self._successors)
        self._end_tokens = request.options.eos_token_id
        # None in a fork that follows unverified tokens.
        self._answer: list[int] | None = []
        context, match = self._indexes.start()
        self._now = self._candidates(context, self._aligner.votes, match)

    def guesses(self, depth: int) -> Iterator[DraftNode]:
        return likeliest_first(self._branches, depth, self._end_tokens)

    def observe(self, draft: Draft, scores: Scores) -> None:
        self._recycler.observe(draft, scores)

    def advance(self, token: int) -> None:
        now = self._now
        if self._answer is not None:
            self._answer.append(token)
            self._acceptance.record_choice(now.evidence, now.weights, token)
            self._recycler.advance(now.context, token, now.sure)
        self._aligner.advance(token)
        self._now = self._candidates(
            extended(now.context, token), self._aligner.votes, followed(now.match, token)
        )

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._aligner, forked._answer = self._aligner.fork(), None
        forked._now = self._now._replace(votes=forked._aligner.votes)
        return forked

    def close(self) -> None:
        self._indexes.file(self._answer or ())
        self._answer = None

    def _branches(self, node: _Node | None) -> Iterator[Branch[_Node]]:
        if node is None:
            candidates = self._now
        else:
            (context, votes, match, _, _, _), token = node
            votes = self._aligner.votes_after(votes[token]) if token in votes else {}
            candidates = self._candidates(extended(context, token), votes, followed(match, token))
        votes, weights = candidates.votes, candidates.weights
        if not weights:
            for token, probability, origin, _ in self._aligner.branches(votes):
                yield token, probability, origin, (candidates, token)
            return
        total = 1 + sum(weights.values())
        for token, weight in weights.items():
            origin = votes[token][0][0].source.origin if token in votes else Origin.MEMORY
            yield token, weight / total, origin, (candidates, token)

    def _candidates(self, context: Suffix, votes: Votes, match: SuffixMatch | None) -> _Candidates:
        sure = self._aligner.confidence(votes) >= _SURE
        if sure and match is None:
            return _Candidates(context, votes, None, True, [], {})
        scale = self._acceptance.estimates
        evidence = self._copied(votes) if votes else []
        weights = {token: weight for _, token, weight in evidence}
        if not sure:
            match = self._indexes.longest(context, match)
        if match is not None and (token := match.archive.tokens[match.end]) != BREAK:
            kind = kinds.EARLIER if match.archive is self._indexes.history else kinds.IN_CORPUS
            kind += length_grade(match.length) + kinds.SECONDED_MATCH * (token in weights)
            weights[token] = weights.get(token, 0.0) + scale[kind]
            evidence.append((kind, token, scale[kind]))
            sure = sure or scale[kind] >= _SURE / (1 - _SURE)
        for source, (seen, shares) in () if sure else self._rows(context):
            graded = source + count_grade(seen)
            for token, share in shares:
                kind = graded + kinds.SECONDED_SHARE if token in weights else graded
                weight = scale[kind] * share / (_WHOLE_SHARE - share)
                weights[token] = weights.get(token, 0.0) + weight
                evidence.append((kind, token, weight))
        return _Candidates(context, votes, match, sure, evidence, weights)

    def _copied(self, votes: Votes) -> list[Evidence]:
        branches = list(self._aligner.branches(votes))
        unclaimed = max(1 - sum([branch[1] for branch in branches]), _MIN_UNCLAIMED)
        evidence, scale = [], self._acceptance.estimates
        for token, probability, _, _ in branches:
            kind = kinds.COPIED + probability_grade(probability)
            evidence.append((kind, token, scale[kind] * probability / unclaimed))
        return evidence

    def _rows(self, context: Suffix) -> Iterator[tuple[int, tuple[int, Shares]]]:
        rows = self._successors.rows
        if row := rows.get(context[-2:]):
            yield kinds.AFTER_PAIR, row
        if corpus := self._indexes.corpus:
            yield kinds.TRIGRAM, corpus.trigrams.after(context, WIDTH)
        if row := rows.get(context[-1:]):
            yield kinds.AFTER_TOKEN, row
