"""The tree of an autoregressive drafter, grown by its calibrated probabilities as in EAGLE-2."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from headlong.backends.draft_heads import DraftHead
from headlong.core import _native
from headlong.core.batch import Floats, Scores, SequenceRows, Steps, TreeGrowth
from headlong.core.draft import ROOT, Origin
from headlong.kvcache.sequence import CachedSequence
from headlong.sampling.selector import TokenSelector
from headlong.speculative.acceptance import AcceptanceModel
from headlong.speculative.draft_models.layer_skip import VariantModel
from headlong.speculative.drafter import DraftContext
from headlong.speculative.nodes import DraftNode
from headlong.speculative.proposer_stats import Work
from headlong.speculative.trained.lattice import BUCKETS, likeliest_options

# The most nodes that are expanded.
_MAX_NODES = 48
# That a node's best child is accepted, before anything is known of the drafter.
_USUAL_CHANCE = 0.7
# The tokens that CaPE offers at a position, by the top probability there.
_CAPE_BOUNDS, _CAPE_WIDTHS = (0.3, 0.6, 0.8), (8, 6, 4, 2)


def tree_acceptance() -> AcceptanceModel[int]:
    """The kinds are numbered as a DraftTree numbers its rates."""
    priors = [*[1.0] * (len(BUCKETS) + 1), _USUAL_CHANCE]
    return AcceptanceModel(dict(enumerate(priors)), confidence=3, memory=200)


@dataclass(frozen=True)
class TimedHead:
    head: DraftHead
    model: VariantModel


@dataclass(eq=False)
class TreeGrowing:
    """One request's rounds. `first` runs the rows up to the root, and `step` those of nodes."""

    first: TimedHead
    step: TimedHead
    selector: TokenSelector
    acceptance: AcceptanceModel[int]
    # Whether it is to draft one chain to the full depth, whatever that costs.
    chain: bool = False
    # Whether that chain has leaves: the more, the less sure the drafter is.
    cape: bool = False
    # Whether a step leaves keys. If not, each stands where the root does.
    has_cache: bool = True
    # Turns a pass's scores into those of tokens.
    rescored: Callable[[DraftHead, Scores], Scores] | None = None
    work: Work = ()
    _tree: _native.DraftTree | None = None

    def grow(
        self,
        context: DraftContext,
        sequence: CachedSequence,
        rows: SequenceRows,
        answer: Sequence[int],
        tpot: float,
    ) -> Steps[None]:
        """`sequence` lends the slots. An accepted token saves `tpot` seconds."""
        selector, requests = self.selector, context.requests
        at_once = self.first.head.grow and selector.is_native and not (self.chain or self.rescored)
        # Asking for the runner has its passes timed. Before that, its costs are only a prior.
        self._tree, rows.runner = None, self.first.model.runner
        costs = (self.first if at_once else self.step).model.costs
        tree = _native.DraftTree(
            BUCKETS,
            list(self.acceptance.estimates.values()),
            selector.end_tokens,
            context.depth,
            tpot,
            costs.terms(requests, _MAX_NODES),
            context.costs.terms(requests, _MAX_NODES),
            by_probability=True,
        )
        slots = sequence.take_pending(min(2 * context.depth, _MAX_NODES))
        if at_once:
            rows.growth = TreeGrowth(
                tree, slots, answer, selector.native_sampler, selector.processors
            )
            yield rows
            self.work = [(costs, count) for count in rows.growth.rows]
        else:
            yield from self._grow_in_steps(tree, rows, slots, answer)
        self._tree = tree

    def _grow_in_steps(
        self, tree: _native.DraftTree, root: SequenceRows, slots: list[int], answer: Sequence[int]
    ) -> Steps[None]:
        rows, nodes, timed = root, [ROOT], self.first
        paths, feedback = {ROOT: list(answer)}, dict[int, Floats]()
        # Each expanded node's row, and each row's parent.
        numbers, parents, work = {ROOT: ROOT}, list[int](), []
        while nodes:
            scores = yield rows
            work.append((timed.model.costs, len(nodes)))
            if (states := timed.head.feedback(scores)) is not None:
                feedback.update(zip(nodes, states, strict=True))
            scores = self.rescored(timed.head, scores) if self.rescored else scores
            for row, node in enumerate(nodes):
                best = self._expand(tree, node, scores, row, paths[node])
            nodes = tree.next_to_expand(len(slots) - len(parents))
            if self.chain:
                nodes = [best] if best >= 0 and len(parents) < len(slots) else []
            for node in nodes:
                paths[node] = [*paths[tree.parent(node)], tree.token(node)]
                numbers[node] = len(parents)
                parents.append(numbers[tree.parent(node)])
            if nodes:
                timed, rows = self.step, self._rows(root, tree, nodes, parents, slots)
                given = [feedback[tree.parent(node)] for node in nodes] if feedback else None
                rows.vectors = None if given is None else np.array(given)
        self.work = work

    def _expand(
        self, tree: _native.DraftTree, node: int, scores: Scores, row: int, answer: Sequence[int]
    ) -> int:
        limits = (max(_CAPE_WIDTHS), 0.0) if self.cape else ()
        options = likeliest_options(self.selector, scores, row, answer, *limits)
        children = options[:1] if self.chain else options
        best = tree.expand(node, [(token, math.log(p)) for token, p in children])
        if self.cape and options:
            for token, p in options[1 : _CAPE_WIDTHS[bisect_right(_CAPE_BOUNDS, options[0][1])]]:
                tree.add(token, node, p)
        return best

    def _rows(
        self,
        root: SequenceRows,
        tree: _native.DraftTree,
        nodes: Sequence[int],
        parents: Sequence[int],
        slots: Sequence[int],
    ) -> SequenceRows:
        """The nodes are the last of the tree that `parents` describes."""
        count, used = len(nodes), slots[: len(parents)]
        rows = replace(
            root,
            runner=self.step.model.runner,
            tokens=[*map(tree.token, nodes)],
            slots=used[-count:],
            outputs=count,
            positions=[root.positions[-1]] * count,
            prefixes=[root.prefixes[-1]] * count,
            extras=[()] * count,
        )
        if self.has_cache:
            table = _native.SlotTable(root.table[:])
            layout = table.first(len(table) - 1).lay_out(1, parents)
            skipped = root.positions[-1] + 1 - len(table)
            rows.positions = [position + skipped for position in layout[0][-count:]]
            rows.table = table.extended(used)
            rows.prefixes, rows.extras = layout[1][-count:], layout[2][-count:]
        return rows

    def chances(self) -> list[float]:
        """Of the last tree's nodes, likeliest first."""
        return self._tree.chances() if self._tree else []

    def nodes(self, count: int) -> list[DraftNode]:
        """So many of the likeliest, each branch in one piece."""
        if not (tree := self._tree):
            return []
        return [
            DraftNode(token, parent, Origin.MODEL, probability, tree.chance(node))
            for node, token, parent, probability in zip(*tree.likeliest(count), strict=True)
        ]

    def follow(self, tokens: Sequence[int]) -> None:
        for kind, accepted, claimed in self._tree.follow(tokens) if self._tree else ():
            self.acceptance.record(kind, accepted, claimed)

    def forget(self) -> None:
        self._tree, self.work = None, ()
