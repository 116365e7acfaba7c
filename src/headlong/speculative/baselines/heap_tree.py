"""A tree that always grows where the target is likeliest to arrive."""

import heapq
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import count

from headlong.core.batch import Steps
from headlong.core.draft import ROOT, Draft, Origin
from headlong.core.method import count_option, text_option
from headlong.core.request import Request
from headlong.kvcache.sequence import CachedSequence
from headlong.speculative.draft_models.base import DraftModel, RoundStart
from headlong.speculative.draft_models.rounds import DraftModelState, DraftSampler
from headlong.speculative.draft_models.selection import MODEL_HELP, open_model, prepare_model
from headlong.speculative.drafter import MAX_DRAFT_TOKENS, DraftContext, DrafterState, DraftMethod
from headlong.speculative.nodes import DraftNode, as_draft
from headlong.speculative.target import Target


@dataclass(frozen=True)
class DySpec(DraftMethod):
    name = "dyspec"
    summary = (
        "A drafting model grows a tree of a fixed size, always adding the child or the sibling "
        "that the target is likeliest to reach."
    )
    paper = (
        "Xiong et al. (2024), DySpec: Faster Speculative Decoding with Dynamic Token Tree Structure"
    )

    model: str = text_option("int4", MODEL_HELP)
    length: int = count_option(16, 1, MAX_DRAFT_TOKENS, "The tokens in a draft.")

    def prepare(self, request: Request, target: Target) -> None:
        prepare_model(self.model, request, target)

    def start(self, request: Request, target: Target) -> DrafterState:
        return _DySpecState(request, open_model(self.model, request, target), self.length)


class _DySpecState(DraftModelState):
    def __init__(self, request: Request, model: DraftModel, nodes: int) -> None:
        super().__init__(request, model)
        self._nodes = nodes

    def grow(self, context: DraftContext, start: RoundStart) -> Steps[Draft]:
        return grow_tree(self.picker, start, self.answer, self._nodes, context.depth)


@dataclass
class _Fork:
    """A node, as the place where its children are drawn."""

    node: int
    chance: float
    path: list[int]
    # Until the model has scored this node, that of its parent.
    sequence: CachedSequence
    # The tokens that are left, in the order of drawing, with their probabilities.
    undrawn: list[tuple[int, float]] | None = None
    drawn_mass: float = 0.0


def grow_tree(
    picker: DraftSampler, start: RoundStart, answer: Sequence[int], size: int, depth: int
) -> Steps[Draft]:
    """The sequence is left having read what was unread, and no guess."""
    guesses: list[DraftNode] = []
    order = count()
    heap = [(-1.0, next(order), _Fork(ROOT, 1.0, [], start.sequence))]
    with ExitStack() as branches:
        while heap and len(guesses) < size:
            fork = heapq.heappop(heap)[-1]
            if fork.undrawn is None:
                if fork.path:
                    fork.sequence = branches.enter_context(closing(fork.sequence.branch()))
                scores = yield fork.sequence.rows(fork.path[-1:] or start.unread)
                fork.sequence.accept()
                before = [*answer, *fork.path]
                wanted = size - len(guesses) + len(picker.end_tokens)
                if not (favourites := picker.favourites(scores, 0, before, wanted)):
                    continue
                beliefs = picker.beliefs(scores, 0, before)
                fork.undrawn = [(token, float(beliefs[token])) for token, _ in favourites]
            token, probability = fork.undrawn.pop(0)
            if token not in picker.end_tokens:
                chance = fork.chance * probability
                child = _Fork(len(guesses), chance, [*fork.path, token], fork.sequence)
                guesses.append(DraftNode(token, fork.node, Origin.MODEL, probability, chance))
                if len(child.path) < depth:
                    heapq.heappush(heap, (-chance, next(order), child))
            # The next sibling is reached if all before it fail.
            fork.drawn_mass += probability
            if fork.undrawn:
                heapq.heappush(heap, (-fork.chance * (1 - fork.drawn_mass), next(order), fork))
    return as_draft(guesses)
