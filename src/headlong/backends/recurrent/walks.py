"""Lays a forest of rows out as `Walks`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from headlong.backends.executor import FORK, NONE, Walks


@dataclass(eq=False, slots=True)
class WalkNode:
    """One step: a row of the pass, or the replay of a record."""

    row: int
    record: int
    # The snapshot to leave after it.
    snapshot: int = NONE
    children: list["WalkNode"] = field(default_factory=list)


def lay_out(roots: Sequence[tuple[int, WalkNode]]) -> Walks:
    """Each root comes with the state that it loads. No node with a snapshot may be a fork.

    A walk goes depth first and takes the largest branch last, when the fork is free for others. So
    n rows need at most log2(n) forks at a time.
    """
    steps: list[tuple[int, int, int, int]] = []
    starts, forks = [0], 0
    for start, root in roots:
        sizes: dict[WalkNode, int] = {}
        ahead = [(root, start, 0)]
        while ahead:
            node, load, level = ahead.pop()
            if len(node.children) < 2:
                steps.append((node.row, node.record, load, node.snapshot))
                ahead += [(child, NONE, level) for child in node.children]
                continue
            sizes = sizes or _sizes(node)
            steps.append((node.row, node.record, load, FORK - level))
            forks = max(forks, level + 1)
            first, *others, last = sorted(node.children, key=sizes.__getitem__)
            ahead.append((last, FORK - level, level))
            ahead += [(child, FORK - level, level + 1) for child in others]
            ahead.append((first, NONE, level + 1))
        starts.append(len(steps))
    return Walks(np.array(steps, np.int32).reshape(-1, 4), starts, forks)


def _sizes(root: WalkNode) -> dict[WalkNode, int]:
    nodes, sizes = [root], dict[WalkNode, int]()
    for node in nodes:
        nodes += node.children
    for node in reversed(nodes):
        sizes[node] = 1 + sum(sizes[child] for child in node.children)
    return sizes
