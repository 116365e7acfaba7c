"""Drafts from the tokens that the target ranked highest in earlier passes."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from headlong.core.batch import Scores
from headlong.core.draft import ROOT, Draft, Origin
from headlong.core.method import count_option
from headlong.core.request import Request
from headlong.speculative.drafter import MAX_DRAFT_TOKENS, DraftContext, DrafterState, DraftMethod
from headlong.speculative.retrieval.stores import kept
from headlong.speculative.target import Target
from headlong.speculative.trees import Branch, DraftTrie, likeliest_first

# How often each rank is right, roughly. It shapes the template, which goes deepest along the first.
_RANK_CHANCES = (0.6, 0.17, 0.08, 0.05, 0.03, 0.02, 0.015, 0.01)
MAX_TEMPLATE_DEPTH = 16


@dataclass(frozen=True)
class TokenRecycling(DraftMethod):
    name = "recycle"
    summary = (
        "Token Recycling. A table keeps the target's top eight tokens after each token, from every "
        "verified position, and fills a draft tree of a fixed shape, which is our own."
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


class RecyclingTable:
    """The target's top tokens after each token, as last seen."""

    def __init__(self) -> None:
        self._best: dict[int, tuple[int, ...]] = {}

    def learn(self, root: int, draft: Draft, scores: Scores) -> None:
        """From every row of a pass, accepted or not."""
        fresh: dict[int, tuple[int, ...]] = {}
        for row, token in enumerate((root, *draft.tokens)):
            # Of a token's several rows, the first has the likeliest context.
            if token not in fresh:
                fresh[token] = tuple(best for best, _ in scores.top(row, len(_RANK_CHANCES)))
        self._best.update(fresh)

    def fill(self, tree: DraftTrie, root: int, size: int, depth: int) -> None:
        """Adds the template's nodes, as far as the table knows them, up to `size` in all."""
        placed = {ROOT: (ROOT, root)}
        for place, (parent, rank) in enumerate(_template(depth)):
            if len(tree) >= size:
                return
            if parent in placed:
                node, token = placed[parent]
                if rank < len(best := self._best.get(token, ())):
                    placed[place] = tree.add(node, best[rank], Origin.MEMORY), best[rank]


@functools.lru_cache(MAX_TEMPLATE_DEPTH + 1)
def _template(depth: int) -> list[tuple[int, int]]:
    """The parent and the rank of each place, likeliest first."""

    def ranks(_: None) -> Iterator[Branch[None]]:
        return ((rank, chance, Origin.MEMORY, None) for rank, chance in enumerate(_RANK_CHANCES))

    places = islice(likeliest_first(ranks, depth, ()), MAX_DRAFT_TOKENS)
    return [(place.parent, place.token) for place in places]
