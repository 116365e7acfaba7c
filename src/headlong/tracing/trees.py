"""Lays a pass's draft out on a grid: a column for each position, and a row for each branch."""

from collections.abc import Sequence
from dataclasses import dataclass

from headlong.core.draft import ROOT
from headlong.core.trace import Pass

# Beside those that were accepted. Jacobi decoding has a thousand in each pass.
MAX_REJECTED = 64
OWN = "own"


@dataclass(frozen=True)
class Cell:
    token: int
    row: int
    column: int
    # How many rows above this one its parent stands.
    drop: int
    # Where the draft token came from, or OWN for a token that the model had to write itself.
    source: str
    accepted: bool
    probability: float | None = None
    # Its place in the answer, if it got there.
    place: int | None = None


def lay_out(step: Pass, answer: Sequence[int]) -> list[Cell]:
    """The first row is what the pass added to the answer."""
    if step.filled:
        return [
            Cell(token, 1, at + 1, 0, OWN, True, place=at if token in answer[at : at + 1] else None)
            for at, token in sorted(step.filled.items())
        ]
    draft, depths = step.draft, step.draft.depths()

    def cell(node: int, row: int, drop: int) -> Cell:
        probability = None if draft.probabilities is None else draft.probabilities[node]
        source = draft.origins[node]
        place = step.start + depths[node] - 1 if row == 1 else None
        token = draft.tokens[node]
        return Cell(token, row, depths[node], drop, source, row == 1, probability, place)

    cells = [cell(node, 1, 0) for node in step.accepted]
    for at in range(step.start + len(cells), step.end):
        cells.append(Cell(answer[at], 1, len(cells) + 1, 0, OWN, True, place=at))
    rows = dict.fromkeys([ROOT, *step.accepted], 1)
    children: dict[int, list[int]] = {}
    for node in [node for node in range(len(draft)) if node not in rows][:MAX_REJECTED]:
        children.setdefault(draft.parents[node], []).append(node)
    # The deepest branches go first, so that no line to a parent crosses a token.
    unplaced = [child for node in rows for child in reversed(children.get(node, []))]
    last_row = 1
    while unplaced:
        node = unplaced.pop()
        parent = draft.parents[node]
        goes_on = rows[parent] > 1 and children[parent][0] == node
        last_row += not goes_on
        rows[node] = last_row
        cells.append(cell(node, last_row, last_row - rows[parent]))
        unplaced += reversed(children.get(node, []))
    return cells
