"""The one draft type: a tree of draft tokens. A chain is a tree, and so is no draft at all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

# A probability for each token of the vocabulary.
Distribution: TypeAlias = npt.NDArray[np.float64]

# The parent of a draft's first tokens: the last token that is already certain.
ROOT = -1


class Origin(StrEnum):
    """Where a draft token came from."""

    INPUT = "input"
    PREDICTION = "prediction"
    OUTPUT = "output"
    MEMORY = "memory"
    MODEL = "model"
    GRAMMAR = "grammar"


class DraftSampling(StrEnum):
    """How a verifier would like the draft tokens to be chosen."""

    ANY = "any"
    # The others ask a drafter that can to sample its tokens, and to attach their distributions.
    CHAIN = "chain"
    # Siblings are drawn one after another, without replacement.
    DISTINCT = "distinct"
    # Whole paths are drawn independently, and merged where they agree.
    PATHS = "paths"


class DraftShape(StrEnum):
    """The drafts that a back end can take."""

    TREE = "tree"
    CHAIN = "chain"
    NONE = "none"


@dataclass(frozen=True, slots=True)
class Probes:
    """Rows that draft nothing: they bring embeddings, and only the drafter reads their scores.

    They are numbered on from the draft's nodes, and each hangs from a node or an earlier probe.
    """

    parents: Sequence[int]
    vectors: npt.NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Draft:
    """Node i proposes that `tokens[i]` follows node `parents[i]`, which comes before it.

    `probabilities[i]`, if given, is the drafter's probability for it, once its parent is accepted.

    A sampled draft has `distributions[i]`: the probabilities, over the target's vocabulary, from
    which node i and its siblings were drawn, in the order in which they stand. It must hold every
    token that was drawn, end tokens too, and whether a node has children may depend only on the
    way to it. To drop a node for what it turned out to be would bias the answer.
    """

    tokens: Sequence[int]
    parents: Sequence[int]
    origins: Sequence[Origin]
    probabilities: Sequence[float] | None = None
    distributions: Sequence[Distribution] | None = None
    # How many independent paths were merged into the tree.
    paths: int = 1
    # A draft that loses or moves a node loses these.
    probes: Probes | None = None

    @staticmethod
    def chain(tokens: Sequence[int], origin: Origin) -> "Draft":
        return Draft(tokens, range(ROOT, len(tokens) - 1), [origin] * len(tokens))

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int) -> int | None:
        for node in range(parent + 1, len(self.tokens)):
            if self.tokens[node] == token and self.parents[node] == parent:
                return node
        return None

    def children(self, parent: int) -> list[int]:
        return [node for node in range(parent + 1, len(self)) if self.parents[node] == parent]

    def depths(self) -> list[int]:
        """Each node's distance from the root."""
        depths: list[int] = []
        for parent in self.parents:
            depths.append(1 if parent == ROOT else depths[parent] + 1)
        return depths

    def within(self, depth: int, vocabulary_size: int) -> "Draft":
        """Without the nodes that are too deep or not in the vocabulary, and their descendants."""
        tokens = self.tokens
        if not tokens or (
            len(tokens) <= depth and 0 <= min(tokens) <= max(tokens) < vocabulary_size
        ):
            return self
        kept = {ROOT}
        for node, node_depth in enumerate(self.depths()):
            valid = node_depth <= depth and 0 <= tokens[node] < vocabulary_size
            if valid and self.parents[node] in kept:
                kept.add(node)
        return self if len(kept) > len(tokens) else self._select(sorted(kept - {ROOT}))

    def cut_to(self, shape: DraftShape) -> "Draft":
        """A tree's chain is that of its first children, which drafters make the likeliest."""
        if shape is DraftShape.TREE:
            return self
        chain = [ROOT]
        for node, parent in enumerate(self.parents if shape is DraftShape.CHAIN else ()):
            if parent == chain[-1]:
                chain.append(node)
        # Of independent paths, that leaves the first.
        return replace(self._select(chain[1:]), paths=1)

    def depth_first(self) -> "Draft":
        """The same tree with each branch in one piece, so that the first is a plain chain."""
        if all(parent == node - 1 for node, parent in enumerate(self.parents)):
            return self
        children: dict[int, list[int]] = {}
        for node, parent in enumerate(self.parents):
            children.setdefault(parent, []).append(node)
        order, unvisited = [], children[ROOT][::-1]
        while unvisited:
            order.append(unvisited.pop())
            unvisited += children.get(order[-1], [])[::-1]
        return self._select(order)

    def _select(self, nodes: Sequence[int]) -> "Draft":
        renumbered = {ROOT: ROOT} | {node: index for index, node in enumerate(nodes)}
        probabilities, distributions = self.probabilities, self.distributions
        return Draft(
            [self.tokens[node] for node in nodes],
            [renumbered[self.parents[node]] for node in nodes],
            [self.origins[node] for node in nodes],
            None if probabilities is None else [probabilities[node] for node in nodes],
            None if distributions is None else [distributions[node] for node in nodes],
            self.paths,
        )


NO_DRAFT = Draft((), (), ())
