"""Retrieval from all its sources, as a proposer of `auto`."""

import copy
import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Self

from headlong.core.batch import Steps
from headlong.core.costs import CostCurve
from headlong.core.draft import Draft
from headlong.core.request import Request
from headlong.speculative.drafter import MAX_DRAFT_TOKENS, DraftContext
from headlong.speculative.nodes import DraftNode, Retriever, as_draft
from headlong.speculative.proposer import Estimate, Proposer, Verification
from headlong.speculative.proposer_stats import ProposerStats
from headlong.speculative.retrieval.cue import RetrievalCue, codes_of
from headlong.speculative.retrieval.retriever import CombinedRetriever
from headlong.speculative.retrieval.stores import SuffixIndexes
from headlong.speculative.retrieval.suffix_index import SUFFIXES
from headlong.speculative.sizing import size_tree
from headlong.speculative.target import Target

# Retrieval takes a tenth of a millisecond a token. A shorter pass does not repay that.
_MIN_STAGED_SECONDS = 0.003
# If it expects fewer of its tokens to be right, the draft model does better to grow a tree alone.
_MIN_STAGED_TOKENS = 0.5
# An answer that it never looked at is indexed in less time. Its matches still grow when followed.
_FEW_SUFFIXES = SUFFIXES[:2]


def start_retrieval(request: Request, target: Target) -> Retriever:
    return CombinedRetriever(request, target)


class RetrievalProposer(Proposer):
    def __init__(self, request: Request, target: Target, model: str = "") -> None:
        self.stats = ProposerStats()
        self._request, self._target = request, target
        self._retriever: Retriever | None = None
        self._cue = RetrievalCue(request, target)
        # While it is not asked for drafts, it only collects the answer, and counts what it missed.
        self._answer, self._missed = "", 0
        # The draft of its last estimate.
        self._nodes: list[DraftNode] | None = None
        self._is_stage = False

    @property
    def knows_answer(self) -> bool:
        return self._cue.shows(self._answer, self._missed)

    def _caught_up(self) -> Retriever:
        self._retriever = self._retriever or start_retrieval(self._request, self._target)
        missed, self._missed = self._missed, 0
        for code in self._answer[len(self._answer) - missed :]:
            self._retriever.advance(ord(code))
        return self._retriever

    def estimate(self, context: DraftContext, rivals: Sequence[Proposer]) -> Estimate:
        nodes = self._nodes = size_tree(self.free_nodes(context.depth), context)
        tokens = 1 + sum(node.chance for node in nodes)
        return Estimate(context.costs.seconds(context.requests * (len(nodes) + 1)) / tokens, tokens)

    def propose(self, context: DraftContext) -> Steps[Draft]:
        yield from ()
        if self._is_stage:
            self.estimate(context, ())
        return as_draft(self._nodes or ())

    def update(self, tokens: Sequence[int], verification: Verification | None) -> None:
        unasked, self._nodes = self._nodes is None and not self._is_stage, None
        self._answer += codes_of(tokens)
        if unasked or self._missed or self._retriever is None:
            self._missed += len(tokens)
            return
        # Only the target's scores may be recycled.
        if verification and not self._is_stage:
            self._retriever.observe(*verification)
        for token in tokens:
            self._retriever.advance(token)

    def close(self) -> None:
        if self._missed:
            lengths = SUFFIXES if self._retriever else _FEW_SUFFIXES
            SuffixIndexes(self._request, self._target).file(list(map(ord, self._answer)), lengths)
        elif self._retriever:
            self._retriever.close()

    def staged_tpot(self, costs: CostCurve, requests: int) -> float:
        """It promises no gain, and sizes its drafts so as to cost nothing."""
        seconds = costs.seconds(requests)
        idle = self._nodes is not None and sum(n.chance for n in self._nodes) < _MIN_STAGED_TOKENS
        return math.inf if idle or seconds < _MIN_STAGED_SECONDS else seconds

    def stage(self) -> Self:
        retriever, stage = self._caught_up().fork(), copy.copy(self)
        stage._retriever, stage._is_stage = retriever, True
        return stage

    @property
    def has_free_nodes(self) -> bool:
        return bool(self._nodes)

    def free_nodes(self, depth: int) -> Iterable[DraftNode]:
        return islice(self._caught_up().guesses(depth), MAX_DRAFT_TOKENS)
