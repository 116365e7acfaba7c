"""The target's best tokens after each token, as last seen, and trees of a fixed shape from them."""

import functools
from collections.abc import Iterator
from itertools import islice

from headlong.core.batch import Scores
from headlong.core.draft import ROOT, Draft, Origin
from headlong.speculative.drafter import MAX_DRAFT_TOKENS
from headlong.speculative.trees import Branch, DraftTrie, likeliest_first

# How often each rank is right, roughly. It shapes the template, which goes deepest along the first.
_RANK_CHANCES = (0.6, 0.17, 0.08, 0.05, 0.03, 0.02, 0.015, 0.01)
MAX_TEMPLATE_DEPTH = 16


class RecyclingTable:
    """At most one row for each token of the vocabulary."""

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
