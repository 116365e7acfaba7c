"""Grows the quantized copy's trees, as `csrc/draft_loop.h` does: a few graphs for each step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from headlong.backends.packing import HIDDEN
from headlong.backends.quantized import EXTRA_CANDIDATES
from headlong.backends.triton.head import DeviceHead
from headlong.backends.triton.program import DeviceProgram
from headlong.core import _native
from headlong.core.batch import SequenceRows, TreeGrowth
from headlong.core.draft import ROOT

_CANDIDATES = _native.DraftTree.RANKS + EXTRA_CANDIDATES


class _GrowingTree:
    """The rows of one sequence's tree, pass by pass."""

    def __init__(self, root: SequenceRows, growth: TreeGrowth) -> None:
        self.rows, self.growth, self.nodes = root, growth, [ROOT]
        self._trunk = _native.SlotTable(root.table[:])
        # For each expanded node: its tokens and its row, both counted from after the root's.
        self._paths: dict[int, list[int]] = {ROOT: []}
        self._numbers, self._parents = {ROOT: ROOT}, list[int]()
        growth.tree.clear()
        growth.rows = []

    def answer_after(self, node: int) -> list[int]:
        return [*self.growth.answer, *self._paths[node]]

    def advance(self) -> bool:
        """Takes the rows of the nodes that are to be expanded next, if there are any."""
        growth, tree, first = self.growth, self.growth.tree, len(self._parents)
        growth.rows = [*growth.rows, len(self.nodes)]
        self.nodes = tree.next_to_expand(len(growth.slots) - first)
        for node in self.nodes:
            self._paths[node] = [*self._paths[tree.parent(node)], tree.token(node)]
            self._numbers[node] = len(self._parents)
            self._parents.append(self._numbers[tree.parent(node)])
        positions, prefixes, extras = self._trunk.lay_out(0, self._parents)
        slots = growth.slots[: len(self._parents)]
        self.rows = replace(
            self.rows,
            tokens=[*map(tree.token, self.nodes)],
            positions=positions[first:],
            slots=slots[first:],
            table=self._trunk.extended(slots),
            prefixes=prefixes[first:],
            extras=extras[first:],
            outputs=len(self.nodes),
        )
        return bool(self.nodes)


@dataclass(frozen=True)
class DeviceDraftLoop:
    program: DeviceProgram
    head: DeviceHead
    shortlist: Sequence[int]
    original_head: DeviceHead

    def __call__(self, batch: Sequence[SequenceRows]) -> None:
        trees = [_GrowingTree(rows, rows.growth) for rows in batch if rows.growth]
        while trees:
            hidden = self.program([tree.rows for tree in trees], None)[HIDDEN]
            self._expand([(tree, node) for tree in trees for node in tree.nodes], hidden)
            trees = [tree for tree in trees if tree.advance()]

    def _expand(self, nodes: Sequence[tuple[_GrowingTree, int]], hidden: torch.Tensor) -> None:
        finite = self.head.prepare(hidden)
        rough = [
            self._candidates(row, tree.growth, tree.answer_after(node)) if finite[row] else []
            for row, (tree, node) in enumerate(nodes)
        ]
        tokens = list({token for top in rough for token, _, _ in top})
        logits = self.original_head.chosen_logits(hidden, tokens).tolist()
        for (tree, node), top, row in zip(nodes, rough, logits, strict=True):
            original = dict(zip(tokens, row, strict=True))
            rescored = [(token, score + original[token] - logit) for token, score, logit in top]
            tree.growth.tree.expand(node, sorted(rescored, key=lambda one: (-one[1], one[0])))

    def _candidates(
        self, row: int, growth: TreeGrowth, answer: Sequence[int]
    ) -> list[tuple[int, float, float]]:
        """Tokens, each with its score after the processors and the noise, and its logit."""
        acting = growth.processors.act(len(answer))
        # The processors see only the best tokens, of which they may ban some.
        top = self.head.top(row, growth.sampler.drafted_from(_CANDIDATES * (1 + acting)))
        if self.shortlist:
            top = [(self.shortlist[at], logit) for at, logit in top]
        logits = dict(top)
        if acting:
            top = growth.processors.apply_to_top(top, answer)
        noisy = growth.sampler.with_noise(top, len(answer), _CANDIDATES)
        return [(token, score, logits[token]) for token, score in noisy]
