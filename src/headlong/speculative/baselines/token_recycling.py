"""Drafts from the tokens that the target ranked highest in earlier passes."""

from collections.abc import Sequence
from dataclasses import dataclass

from headlong.core.batch import Scores
from headlong.core.draft import Draft
from headlong.core.method import count_option
from headlong.core.request import Request
from headlong.speculative.baselines.recycling_table import DEEPEST_TEMPLATE, Recycled
from headlong.speculative.drafter import MOST_DRAFT_TOKENS, Drafter, Drafting, Room
from headlong.speculative.retrieval.stores import kept
from headlong.speculative.target import Target
from headlong.speculative.trees import Tree


@dataclass(frozen=True)
class Recycle(Drafter):
    name = "recycle"
    summary = (
        "Token Recycling. A table keeps the target's eight best tokens after each token, from "
        "every row that it checked, and fills a tree of a fixed shape, which is our own."
    )
    paper = (
        "Luo et al. (2024), Turning Trash into Treasure: Accelerating Inference of Large Language "
        "Models with Token Recycling"
    )

    length: int = count_option(11, 1, MOST_DRAFT_TOKENS, "The tokens in a draft.")
    depth: int = count_option(6, 1, DEEPEST_TEMPLATE, "The longest branch.")

    def start(self, request: Request, target: Target) -> Drafting:
        return Recycling(request, target, self.length, self.depth)


class Recycling(Drafting):
    def __init__(self, request: Request, target: Target, length: int, depth: int) -> None:
        self._table = kept(Recycled, target)
        self._length, self._depth = length, depth
        self._last = request.prompt[-1]

    def propose(self, room: Room) -> Draft:
        return self.filled(Tree(), room)

    def observe(self, draft: Draft, scores: Scores) -> None:
        self._table.learn(self._last, draft, scores)

    def advance(self, tokens: Sequence[int]) -> None:
        if tokens:
            self._last = tokens[-1]

    def filled(self, tree: Tree, room: Room) -> Draft:
        self._table.fill(tree, self._last, self._length, min(self._depth, room.depth))
        return tree.draft().depth_first()
