"""A window of Jacobi iterates that yields n-grams, and a pool of them to draft from.

Level l of the window predicts, in column c, the token that is l + c places after the last
accepted one. Level 0 is the oldest and forms a chain, which starts with that token. Each column
hangs from its token of that chain, and with the target's next token it is an n-gram.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from headlong.core.batch import Scores
from headlong.core.draft import ROOT, Draft, DraftShape, Origin
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option
from headlong.core.request import Request
from headlong.speculative.drafter import DraftContext, DrafterState, DraftMethod
from headlong.speculative.target import Target
from headlong.speculative.trees import merged


@dataclass(frozen=True)
class Lookahead(DraftMethod):
    name = "lookahead"
    summary = (
        "Each pass advances a window of Jacobi iterates, collects their n-grams, and verifies "
        "those that start with the last token. Both are one tree, so window tokens can be accepted "
        "too."
    )
    paper = (
        "Fu et al. (2024), Break the Sequential Dependency of LLM Inference Using Lookahead "
        "Decoding"
    )

    window: int = count_option(5, 1, 32, "The columns of the window (W).")
    order: int = count_option(4, 2, 12, "The tokens in an n-gram (N).")
    guesses: int = count_option(5, 1, 32, "The n-grams that are kept for each first token (G).")

    def prepare(self, request: Request, target: Target) -> None:
        if target.backend.drafts is not DraftShape.TREE:
            raise HeadlongError(
                "lookahead needs a model that can verify a draft tree, and this one cannot. "
                "Choose another draft."
            )

    def start(self, request: Request, target: Target) -> DrafterState:
        return _LookaheadState(self, request)


class _LookaheadState(DrafterState):
    def __init__(self, options: Lookahead, request: Request) -> None:
        self._options = options
        self._last = request.prompt[-1]
        # The first iterates are tokens of the input, picked at random but always alike. Until the
        # window has all its levels it moves on by losing columns, so it starts with more.
        columns = options.window + options.order - 2
        self._levels = [random.Random(0).choices(request.input, k=columns)]
        # By first token, the rest of its latest n-grams, newest first.
        self._pool: dict[int, tuple[tuple[int, ...], ...]] = {}

    def propose(self, context: DraftContext) -> Draft:
        paths = [*self._pool.get(self._last, ()), *self._paths_to_columns()]
        return merged([path[: context.depth] for path in paths], Origin.MODEL)

    def observe(self, draft: Draft, scores: Scores) -> None:
        found = [_node_at(draft, path) for path in self._paths_to_columns()]
        ends = [node for node in found if node is not None]
        if len(ends) < len(found):
            return  # The answer's limit has cut the window short.
        # In the order of the rows, since logits are computed a block of rows at a time.
        best = {end: scores.best(end + 1) for end in sorted(ends)}
        newest = [best[end] for end in ends]
        levels = [[self._last, *self._levels[0][1:]], *self._levels[1:], newest]
        if len(levels) < self._options.order:
            self._levels = [level[1:] for level in levels]
            return
        for first, *rest in zip(*levels, strict=True):
            self._remember(first, tuple(rest))
        self._levels = levels[1:]

    def advance(self, tokens: Sequence[int]) -> None:
        if tokens:
            self._last = tokens[-1]

    def _paths_to_columns(self) -> Iterator[list[int]]:
        """From the root to the newest token of each column."""
        oldest, *newer = self._levels
        for column in range(len(oldest)):
            yield [*oldest[1 : column + 1], *(level[column] for level in newer)]

    def _remember(self, first: int, rest: tuple[int, ...]) -> None:
        others = [known for known in self._pool.get(first, ()) if known != rest]
        self._pool[first] = (rest, *others)[: self._options.guesses]


def _node_at(draft: Draft, path: Sequence[int]) -> int | None:
    node = ROOT
    for token in path:
        if (child := draft.child(node, token)) is None:
            return None
        node = child
    return node
