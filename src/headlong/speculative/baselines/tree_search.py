"""Monte Carlo tree search through a table of trigrams."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from headlong.core.draft import ROOT, Draft, Origin
from headlong.core.method import count_option, number_option
from headlong.core.request import Request
from headlong.speculative.drafter import MAX_DRAFT_TOKENS, DraftContext, DrafterState, DraftMethod
from headlong.speculative.retrieval.ngrams import NGrams
from headlong.speculative.retrieval.stores import RetrievalSettings, kept
from headlong.speculative.retrieval.successors import Shares
from headlong.speculative.retrieval.suffix_index import Suffix
from headlong.speculative.target import Target
from headlong.speculative.trees import DraftTrie

_FOLLOWERS = 12
# However often the corpus has a pair, it counts no more often than this. So the table
# soon follows the model where the two differ.
_MAX_CORPUS_COUNT = 4


@dataclass(frozen=True)
class TrigramSearch(DraftMethod):
    name = "aded"
    summary = (
        "Adaptive draft-verification. A trigram table starts from the corpus and the input and "
        "learns from every answer, and Monte Carlo tree search picks a tree from it. The search's "
        "reward and constants are our own."
    )
    paper = (
        "Liu et al. (2024), Adaptive Draft-Verification for Efficient Large Language Model Decoding"
    )

    length: int = count_option(11, 1, MAX_DRAFT_TOKENS, "The most tokens in a draft.")
    depth: int = count_option(4, 1, 32, "The longest branch.")
    searches: int = count_option(48, 1, 4096, "The simulations for each draft.")
    exploration: float = number_option(4.0, 0, 100, "How much the search favours untried branches.")

    def prepare(self, request: Request, target: Target) -> None:
        request.index(_given_trigrams)

    def start(self, request: Request, target: Target) -> DrafterState:
        return _TrigramSearchState(self, request, target)


def _given_trigrams(request: Request) -> NGrams:
    trigrams = NGrams()
    for text in (*request.predictions[:1], request.input):
        for first, second, third in zip(text, text[1:], text[2:], strict=False):
            trigrams.count((first, second), third)
    return trigrams


class _Answers(NGrams):
    """The trigrams of earlier answers."""


@dataclass(slots=True)
class _MctsNode:
    # The last token is the node's own.
    context: Suffix
    probability: float = 1.0
    visits: int = 0
    rewards: float = 0.0
    children: "list[_MctsNode] | None" = None


class _TrigramSearchState(DrafterState):
    def __init__(self, options: TrigramSearch, request: Request, target: Target) -> None:
        self._options = options
        self._corpus = target.supplies.of(RetrievalSettings).corpus
        self._earlier = kept(_Answers, target)
        self._given, self._written = request.index(_given_trigrams), NGrams()
        self._context = tuple(request.prompt[-2:])

    def propose(self, context: DraftContext) -> Draft:
        options, root = self._options, _MctsNode(self._context)
        for _ in range(options.searches):
            _descend(root, min(options.depth, context.depth), options.exploration, self._followers)
        return _most_visited(root, options.length)

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._written.count(self._context, token)
            self._context = (self._context[-1], token)

    def close(self) -> None:
        self._earlier.absorb(self._written)
        self._written = NGrams()

    def _followers(self, context: Suffix) -> Shares:
        counts: dict[int, float] = {}
        seen = 0
        if self._corpus:
            seen, shares = self._corpus.trigrams.after(context, _FOLLOWERS)
            seen = min(seen, _MAX_CORPUS_COUNT)
            counts = {token: seen * share for token, share in shares}
        for table in (self._written, self._given, self._earlier):
            for token, times in table.after(context).items():
                counts[token] = counts.get(token, 0) + times
                seen += times
        commonest = sorted(counts, key=counts.__getitem__, reverse=True)[:_FOLLOWERS]
        return [(token, counts[token] / seen) for token in commonest]


def _descend(
    node: _MctsNode, depth: int, exploration: float, followers: Callable[[Suffix], Shares]
) -> float:
    """Takes one path by the PUCT rule. Returns the expected accepted tokens below the node."""
    node.visits += 1
    if depth and node.children is None:
        last = node.context[-1]
        node.children = [
            _MctsNode((last, token), share) for token, share in followers(node.context)
        ]
    if not depth or not node.children:
        return 0.0
    bonus = exploration * math.sqrt(node.visits)
    child = max(
        node.children,
        key=lambda c: c.rewards / max(c.visits, 1) + bonus * c.probability / (1 + c.visits),
    )
    reward = child.probability * (1 + _descend(child, depth - 1, exploration, followers))
    child.rewards += reward
    return reward


def _most_visited(root: _MctsNode, count: int) -> Draft:
    tree = DraftTrie()
    reachable = [(ROOT, child) for child in root.children or () if child.visits]
    while reachable and len(tree) < count:
        best = max(range(len(reachable)), key=lambda place: reachable[place][1].visits)
        parent, node = reachable.pop(best)
        number = tree.add(parent, node.context[-1], Origin.MEMORY)
        reachable += [(number, child) for child in node.children or () if child.visits]
    return tree.draft().depth_first()
