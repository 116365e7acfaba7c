"""How many of a draft's nodes pay for their rows in the target's pass."""

from collections.abc import Iterable

from headlong.speculative.drafter import DraftContext
from headlong.speculative.nodes import DraftNode

# Even a row that hides behind the weights' streaming costs attention, logits and bookkeeping.
MIN_CHANCE = 0.03
# Kernels work in tiles of rows, so a node that earns this share of its row may still be free.
_NEARLY_PAYS = 0.6


def size_tree(
    nodes: Iterable[DraftNode], context: DraftContext, spent: float = 0.0, tpot: float = 0.0
) -> list[DraftNode]:
    """The first nodes, as far as they save time if the batch's other requests draft alike.

    `nodes` come likeliest first. An accepted token saves `tpot` seconds. By default that is the
    time per output token of this very round, whose drafting has taken `spent` seconds.
    """
    costs, requests = context.costs, context.requests
    taken: list[DraftNode] = []
    tokens, smooth = 1.0, costs.smooth_seconds(requests)
    best_count, best_tokens, best_seconds = 0, 1.0, spent + costs.seconds(requests)
    worth = tpot or best_seconds
    for node in nodes:
        rows = requests * (len(taken) + 2)
        longer = costs.smooth_seconds(rows)
        # Chances fall and rows get dearer, so after a node that is far from paying, none will.
        if node.chance < MIN_CHANCE or node.chance * worth < (longer - smooth) * _NEARLY_PAYS:
            break
        taken.append(node)
        tokens, smooth, seconds = tokens + node.chance, longer, spent + costs.seconds(rows)
        if (tokens - best_tokens) * worth >= seconds - best_seconds:
            best_count, best_tokens, best_seconds = len(taken), tokens, seconds
            worth = tpot or seconds / tokens
    del taken[best_count:]
    # Beside a prefill no row is free: a node must save later passes more than its row costs now.
    while taken and (prefill := context.prefill_rows):
        rows = requests * len(taken)
        cost = costs.seconds(rows + requests, prefill) - costs.seconds(rows, prefill)
        if taken[-1].chance * worth >= cost:
            break
        taken.pop()
    return taken


def row_seconds(context: DraftContext, nodes: int) -> float:
    """What one more node adds to the target's pass, if every request has so many."""
    rows, seconds = context.requests * (nodes + 1), context.costs.smooth_seconds
    return seconds(rows + context.requests) - seconds(rows)
