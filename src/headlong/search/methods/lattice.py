"""Best-first search whose paths merge, so that few forward passes give very many answers."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from headlong.core.batch import Steps
from headlong.core.method import count_option
from headlong.core.options import Options
from headlong.kvcache.token_tree import Path
from headlong.search.base import Found, Search, Searching
from headlong.search.context import RequestContext
from headlong.search.methods.beam import normalised
from headlong.search.scorer import PathScorer

_MAX_ANSWERS = 10_000
# Paths through merges may be too long. So many are looked at for each that is wanted.
_TRIES = 16


@dataclass(eq=False)
class _LatticeNode:
    # The path by which it was first reached, which is the only one that the model has scored.
    path: Path
    logprob: float
    final: bool
    edges: list[tuple[int, float, "_LatticeNode"]] = field(default_factory=list)


@dataclass(frozen=True)
class LatticeSearch(Search):
    name = "lattice"
    summary = (
        "Best-first search that finishes each path greedily and merges paths with the same last "
        "tokens, which gives very many answers cheaply. Scores past a merge are estimates."
    )
    paper = "Xu et al. (2022), Massive-scale Decoding for Text Generation using Lattices"
    uses = ("length_penalty",)
    steerable = False

    budget: int = count_option(256, 1, 2**16, "The nodes to extend, beyond the greedy answer.")
    k: int = count_option(5, 2, 64, "The children of a node.")
    suffix: int = count_option(4, 1, 64, "The last tokens that merging nodes share.")
    slack: int = count_option(2, 0, 64, "By how much their lengths may differ.")

    def width(self, options: Options) -> int:
        return 2 + self.budget // (options.max_new_tokens or self.budget)

    def most_answers(self, options: Options) -> int:
        return _MAX_ANSWERS

    def start(self, context: RequestContext) -> Searching:
        return self._search

    def _search(self, scorer: PathScorer) -> Steps[list[Found]]:
        root, order = _LatticeNode((), 0.0, False), count()
        by_suffix: dict[Path, list[_LatticeNode]] = {}
        frontier: list[tuple[float, int, _LatticeNode, int, float]] = []
        node: _LatticeNode | None = root
        left, finished = self.budget, False
        while node is not None and (left > 0 or not finished):
            yield from scorer.score_chains([node.path])
            left -= finished
            for rank, (token, logprob) in enumerate(scorer.top(node.path, self.k)):
                mean = (node.logprob + logprob) / (len(node.path) + 1)
                # The greedy child jumps the queue.
                priority = -mean if rank else -float("inf")
                heapq.heappush(frontier, (priority, next(order), node, token, logprob))
            node = None
            while frontier and node is None:
                *_, parent, token, logprob = heapq.heappop(frontier)
                path = (*parent.path, token)
                child = _LatticeNode(path, parent.logprob + logprob, scorer.ended(path))
                alike = by_suffix.setdefault(path[-self.suffix :], [])
                twin = next((one for one in alike if self._merges(child, one, parent)), None)
                parent.edges.append((token, logprob, twin or child))
                finished |= child.final
                if twin is None and not child.final:
                    alike.append(node := child)
        return _answers(root, scorer)

    def _merges(self, new: _LatticeNode, old: _LatticeNode, parent: _LatticeNode) -> bool:
        close = abs(len(new.path) - len(old.path)) <= self.slack
        return close and not new.final and parent not in _below(old)


def _answers(root: _LatticeNode, scorer: PathScorer) -> list[Found]:
    options = scorer.request.options
    tried = islice(_likeliest(root), _TRIES * options.num_return_sequences)
    whole = (one for one in tried if _is_whole(one.path, scorer))
    # Those that the model wrote itself are always whole.
    logprobs = {node.path: node.logprob for node in _below(root) if node.final}
    logprobs |= dict(islice(whole, options.num_return_sequences))
    found = [Found(path, normalised(logprobs[path], len(path), options)) for path in logprobs]
    return sorted(found, key=lambda one: -one.score)


def _below(top: _LatticeNode) -> list[_LatticeNode]:
    """It and all that it leads to, each node after its children."""
    order, seen, stack = [], {top}, [(top, iter(top.edges))]
    while stack:
        child = next((child for _, _, child in stack[-1][1] if child not in seen), None)
        if child is None:
            order.append(stack.pop()[0])
        else:
            seen.add(child)
            stack.append((child, iter(child.edges)))
    return order


def _likeliest(root: _LatticeNode) -> Iterator[Found]:
    """The best score from each node on is known, so A* never strays."""
    to_go: dict[_LatticeNode, float] = {}
    for node in _below(root):
        ways = [logprob + to_go[child] for _, logprob, child in node.edges]
        to_go[node] = 0.0 if node.final else max(ways, default=-float("inf"))
    queue: list[tuple[float, Path, float, _LatticeNode]] = [(-to_go[root], (), 0.0, root)]
    while queue:
        cost, path, logprob, node = heapq.heappop(queue)
        if cost == float("inf"):
            return
        if node.final:
            yield Found(path, logprob)
        for token, step, child in node.edges:
            total = logprob + step
            heapq.heappush(queue, (-total - to_go[child], (*path, token), total, child))


def _is_whole(path: Path, scorer: PathScorer) -> bool:
    """A path through a merge may have become too long, or may break a ban."""
    request = scorer.request
    short = path[-1] in request.options.eos_token_id and len(path) <= request.min_new_tokens
    if short or len(path) > request.max_new_tokens or not scorer.ended(path):
        return False
    text, size = (*request.prompt, *path), request.options.no_repeat_ngram_size
    runs = Counter(text[at : at + size] for at in range(len(text) - size + 1) if size)
    return not any(
        runs[text[max(0, end - size) : end]] > 1
        or any(text[:end][-len(run) :] == run for run in request.options.bad_words_ids)
        for end in range(len(request.prompt) + 1, len(text) + 1)
    )
