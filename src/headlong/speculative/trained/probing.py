"""Parallel Prompt Decoding: the learned embeddings ride in the verification of the last draft."""

from collections.abc import Sequence
from itertools import islice

from headlong.core.batch import GIVEN, Steps
from headlong.core.draft import ROOT, Draft, Origin, Probes
from headlong.speculative.drafter import DraftContext
from headlong.speculative.nodes import DraftNode, reordered
from headlong.speculative.sizing import size_tree
from headlong.speculative.trained.lattice import DraftLattice
from headlong.speculative.trained.proposer import TrainedProposer
from headlong.speculative.trained.round import DraftRound

_MAX_NODES = 32
# The tokens that a node's first probe brings the next pass, and the next probe's share of that.
_FIRST_GAIN, _FALL = 0.6, 0.5


class PromptTokenProposer(TrainedProposer):
    def _write(self, current: DraftRound) -> Steps[int]:
        yield from ()
        if self._pass is not None and self._last_node is not None:
            draft, scores = self._pass
            current.read(scores, _probe_rows(draft, self._last_node))
        return 0

    def _draft_from(
        self, lattice: DraftLattice, current: DraftRound, context: DraftContext
    ) -> Draft:
        """Nodes and probes compete for the rows that this machine's passes have to spare."""
        context, masks = current.context, self._trained.masks
        assert masks is not None
        nodes = list(islice(lattice.tree(context.depth), _MAX_NODES))
        offered = [*nodes, *_probes(nodes, len(masks), context.depth)]
        # Nothing is likelier than its parent, and the sort is stable, so parents stay ahead.
        order = sorted(range(len(offered)), key=lambda row: -offered[row].chance)
        count = len(size_tree((offered[row] for row in order), context))
        rows = reordered(offered, sorted(order[:count]))
        count = sum(row.token != GIVEN for row in rows)
        self.stats.record([], [row.chance if at < count else 0 for at, row in enumerate(rows)])
        # A probe takes the mask after that of its parent.
        places: list[int] = []
        for row in rows[count:]:
            places.append(0 if row.parent < count else places[row.parent - count] + 1)
        parents = [row.parent for row in rows]
        return Draft(
            [row.token for row in rows[:count]],
            parents[:count],
            [Origin.MODEL] * count,
            [row.probability for row in rows[:count]],
            probes=Probes(parents[count:], masks[places]) if places else None,
        )


def _probes(nodes: Sequence[DraftNode], most: int, deepest: int) -> list[DraftNode]:
    """A chain under each node, worth what it brings times the chance that the pass ends there."""
    ending = {ROOT: 1.0} | {node: guess.chance for node, guess in enumerate(nodes)}
    depths = {ROOT: 0}
    for node, guess in enumerate(nodes):
        ending[guess.parent] -= guess.chance
        depths[node] = depths[guess.parent] + 1
    probes: list[DraftNode] = []
    for node, chance in ending.items():
        for place in range(min(most, deepest - depths[node])):
            parent = len(nodes) + len(probes) - 1 if place else node
            worth = max(chance, 0.0) * _FIRST_GAIN * _FALL**place
            probes.append(DraftNode(GIVEN, parent, Origin.MODEL, 0.0, worth))
    return probes


def _probe_rows(draft: Draft, node: int) -> list[int]:
    rows = []
    for probe, parent in enumerate(draft.probes.parents if draft.probes else (), len(draft)):
        if parent == node:
            rows.append(probe + 1)
            node = probe
    return rows
