"""Drafts from the tokens that the target ranked highest in earlier passes."""

from collections.abc import Sequence
from dataclasses import dataclass

from headlong.core.batch import Scores
from headlong.core.draft import Draft
from headlong.core.method import count_option
from headlong.core.request import Request
from headlong.speculative.baselines.recycling_table import MAX_TEMPLATE_DEPTH, RecyclingTable
from headlong.speculative.drafter import MAX_DRAFT_TOKENS, DraftContext, DrafterState, DraftMethod
from headlong.speculative.retrieval.stores import kept
from headlong.speculative.target import Target
from headlong.speculative.trees import DraftTrie


@dataclass(frozen=True)
class TokenRecycling(DraftMethod):
    name = "recycle"
    summary = (
        "Token Recycling. A table keeps the target's eight best tokens after each token, from "
        "every row that it checked, and fills a tree of a fixed shape, which is our own."
    )
    paper = (
        "Luo et al. (2024), Turning Trash into Treasure: Accelerating Inference of Large Language "
        "Models with Token Recycling"
    )

    length: int = count_option(11, 1, MAX_DRAFT_TOKENS, "The tokens in a draft.")
    depth: int = count_option(6, 1, MAX_TEMPLATE_DEPTH, "The longest branch.")

    def start(self, request: Request, target: Target) -> DrafterState:
        return TokenRecyclingState(request, target, self.length, self.depth)


class TokenRecyclingState(DrafterState):
    def __init__(self, request: Request, target: Target, length: int, depth: int) -> None:
        self._table = kept(RecyclingTable, target)
        self._length, self._depth = length, depth
        self._last = request.prompt[-1]

    def propose(self, context: DraftContext) -> Draft:
        return self.filled(DraftTrie(), context)

    def observe(self, draft: Draft, scores: Scores) -> None:
        self._table.learn(self._last, draft, scores)

    def advance(self, tokens: Sequence[int]) -> None:
        if tokens:
            self._last = tokens[-1]

    def filled(self, tree: DraftTrie, context: DraftContext) -> Draft:
        self._table.fill(tree, self._last, self._length, min(self._depth, context.depth))
        return tree.draft().depth_first()
