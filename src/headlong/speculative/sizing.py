"""How many of a draft's nodes deserve a row in the target's pass."""

from collections.abc import Iterator

from headlong.speculative.drafter import DraftContext
from headlong.speculative.nodes import DraftNode

# Even a row that the weights' streaming hides has its attention, its logits and its bookkeeping.
MIN_CHANCE = 0.03
_CLOSE = 0.6


def worth_their_rows(
    guesses: Iterator[DraftNode], context: DraftContext, spent: float = 0.0
) -> list[DraftNode]:
    """The guesses that give the most tokens a second, if the pass's other requests do likewise.

    `spent` is the seconds that making the guesses took.
    """
    costs, requests = context.costs, context.requests
    taken: list[DraftNode] = []
    tokens, smooth = 1.0, costs.smooth_seconds(requests)
    best_count, best_pace = 0, spent + costs.seconds(requests)
    for guess in guesses:
        rows = requests * (len(taken) + 2)
        longer = costs.smooth_seconds(rows)
        # Chances fall and the cost of a row rises, so after a guess that is far from paying, none
        # will. One that is close may still fill a tile.
        if guess.chance < MIN_CHANCE or guess.chance * best_pace < (longer - smooth) * _CLOSE:
            break
        taken.append(guess)
        tokens, smooth = tokens + guess.chance, longer
        if (pace := (spent + costs.seconds(rows)) / tokens) <= best_pace:
            best_count, best_pace = len(taken), pace
    del taken[best_count:]

    # Beside a prompt no row is free. A guess must save more, at the pace of the passes to come,
    # than its row costs now.
    while taken and context.prompt_rows:
        rows = requests * len(taken)
        without = costs.seconds(rows, context.prompt_rows)
        if (
            taken[-1].chance * best_pace
            >= costs.seconds(rows + requests, context.prompt_rows) - without
        ):
            break
        taken.pop()
    return taken
