"""Building trees: from a rule for a node's children, or node by node."""

import heapq
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

from headlong.core.draft import ROOT, Distribution, Draft, Origin
from headlong.speculative.nodes import DraftNode

State = TypeVar("State")
# A token, its probability once its parent is right, its origin, and what its children come from.
Branch: TypeAlias = tuple[int, float, Origin, State]
# The least probability that none of a node's children is right.
_MIN_DOUBT = 0.005


def likeliest_first(
    branches: Callable[[State | None], Iterable[Branch[State]]],
    depth: int,
    end_tokens: Container[int],
) -> Iterator[DraftNode]:
    """`branches` is given None for the root, and a node's state only once the node was taken."""
    heap: list[tuple[float, int, int, int, Branch[State]]] = []
    state: State | None = None
    node, level, chance, arrival = ROOT, 0, 1.0, 0
    while True:
        for branch in branches(state) if level < depth else ():
            # An end token needs no row: the row before it yields it.
            if branch[0] not in end_tokens:
                arrival += 1
                heapq.heappush(heap, (-chance * branch[1], arrival, node, level + 1, branch))
        if not heap:
            return
        negated, _, parent, level, (token, probability, origin, state) = heapq.heappop(heap)
        node, chance = node + 1, -negated
        yield DraftNode(token, parent, origin, probability, chance)


def pooled(trees: Sequence[Sequence[DraftNode]], depth: int) -> Iterator[DraftNode]:
    """One tree of all their nodes. Where several go on from a path, their odds add up."""
    children: list[dict[int, list[int]]] = [{} for _ in trees]
    for tree, below in zip(trees, children, strict=True):
        for number, node in enumerate(tree):
            below.setdefault(node.parent, []).append(number)

    def branches(places: dict[int, int] | None) -> Iterator[Branch[dict[int, int]]]:
        """`places` has the path's node in each tree that has it."""
        odds, origins, following = dict[int, float](), {}, dict[int, dict[int, int]]()
        for at, parent in (places or dict.fromkeys(range(len(trees)), ROOT)).items():
            nodes = {number: trees[at][number] for number in children[at].get(parent, ())}
            rest = max(1 - sum(node.probability for node in nodes.values()), _MIN_DOUBT)
            for number, (token, _, origin, probability, _) in nodes.items():
                odds[token], origins[token] = odds.get(token, 0) + probability / rest, origin
                following.setdefault(token, {})[at] = number
        total = 1 + sum(odds.values())
        return ((t, odds[t] / total, origins[t], following[t]) for t in odds)

    return likeliest_first(branches, depth, ())


class DraftTrie:
    """A draft as it is put together, in which no node has two equal children."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, int], int] = {}
        self._origins: list[Origin] = []

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, parent: int, token: int, origin: Origin) -> int:
        node = self._nodes.setdefault((parent, token), len(self._nodes))
        if node == len(self._origins):
            self._origins.append(origin)
        return node

    def add_path(self, tokens: Iterable[int], origin: Origin) -> int:
        node = ROOT
        for token in tokens:
            node = self.add(node, token, origin)
        return node

    def draft(self) -> Draft:
        """With the nodes in the order of their arrival."""
        tokens = [token for _, token in self._nodes]
        return Draft(tokens, [parent for parent, _ in self._nodes], self._origins)


def merged(
    paths: Sequence[Sequence[int]],
    origin: Origin,
    distributions: Sequence[Sequence[Distribution]] | None = None,
) -> Draft:
    """Paths share their nodes for as long as they agree, and siblings keep their paths' order.

    `distributions`, if given, has one for each token of each path.
    """
    trie, drawn_from = DraftTrie(), list[Distribution]()
    for number, path in enumerate(paths):
        node = ROOT
        for depth, token in enumerate(path):
            if (node := trie.add(node, token, origin)) == len(drawn_from) and distributions:
                drawn_from.append(distributions[number][depth])
    return replace(trie.draft(), distributions=None if distributions is None else drawn_from)
