"""What the proposers of all trained drafters share: their estimate, and the size of a draft."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from headlong.core.draft import Draft
from headlong.core.request import Request
from headlong.sampling.selector import TokenSelector
from headlong.speculative.draft_models.layer_skip import VariantModel
from headlong.speculative.drafter import DraftContext
from headlong.speculative.nodes import DraftNode, as_draft
from headlong.speculative.proposer import Estimate, Proposer
from headlong.speculative.proposer_stats import ProposerStats
from headlong.speculative.sizing import MIN_CHANCE, paying_count, size_tree
from headlong.speculative.target import Target
from headlong.speculative.trained.growing import TimedHead, TreeGrowing, tree_acceptance
from headlong.speculative.trained.loaded import LoadedDrafter
from headlong.speculative.trained.stopping import LengthRule
from headlong.speculative.trees import pooled

# Of each of two trees that are pooled.
_MAX_POOLED = 24


@dataclass(frozen=True)
class TrainedOptions:
    """See the options of the drafter `trained`."""

    chain: bool = False
    length: int = 16
    ngram_weight: float = 0.4
    rule: LengthRule | None = None
    # A chain of DSpark's ends before the first token whose confidence is lower.
    min_confidence: float = 0.0
    # Whether an autoregressive drafter's chain gets the leaves of CaPE.
    cape: bool = False


class NetworkProposer(Proposer):
    def __init__(
        self, trained: LoadedDrafter, request: Request, target: Target, options: TrainedOptions
    ) -> None:
        self._options, self._selector = options, TokenSelector(request)
        self._heads = trained.runners
        self._networks = {name: VariantModel(one, target) for name, one in trained.runners.items()}
        self._kept = target.tenant_state.about(trained)
        self._sampled = request.options.temperature > 0
        self.stats = self._kept.of(ProposerStats, self._sampled)
        self._answer: list[int] = []
        # Of the last estimate: a proposer whose nodes cost nothing, and are worth their rows.
        self._rival: Proposer | None = None

    @abstractmethod
    def _can_draft(self, context: DraftContext) -> bool: ...

    def estimate(self, context: DraftContext, rivals: Sequence[Proposer]) -> Estimate | None:
        if not self._can_draft(context):
            return None
        self._rival = next((one for one in rivals if one.has_free_nodes), None)
        # Only rounds can show its speed, so it gets the first few.
        tpot = self.stats.tpot(context.costs, context.requests) if self.stats.measured else 0.0
        return Estimate(tpot, self.stats.tokens)

    def _tpot(self, context: DraftContext) -> float:
        return self.stats.tpot(context.costs, context.requests)

    def _growing(self, first: str, step: str) -> TreeGrowing:
        return TreeGrowing(
            TimedHead(self._heads[first], self._networks[first]),
            TimedHead(self._heads[step], self._networks[step]),
            selector=self._selector,
            acceptance=self._kept.of(tree_acceptance, self._sampled),
            chain=self._options.chain,
            cape=self._options.cape,
        )

    def _draft_of(self, growing: TreeGrowing, context: DraftContext) -> Draft:
        self.work, chances = growing.work, growing.chances()
        if self._options.chain:
            return as_draft(growing.nodes(len(chances)))
        if self._rival:
            count = sum(chance >= MIN_CHANCE for chance in chances[:_MAX_POOLED])
            return self._sized(growing.nodes(count), context)
        count = paying_count(chances, context, tpot=self._tpot(context))
        self.stats.record(self.work, chances[:count])
        return as_draft(growing.nodes(count))

    def _sized(self, nodes: Iterable[DraftNode], context: DraftContext) -> Draft:
        """They must come likeliest first, unless there is a rival. Its nodes then join them."""
        if rival := self._rival:
            theirs = takewhile(
                lambda one: one.chance >= MIN_CHANCE, rival.free_nodes(context.depth)
            )
            trees = [list(islice(tree, _MAX_POOLED)) for tree in (nodes, theirs)]
            nodes = pooled(trees, context.depth)
        sent = size_tree(nodes, context, tpot=self._tpot(context))
        self.stats.record(self.work, [node.chance for node in sent])
        return as_draft(sent)

    def close(self) -> None:
        for network in self._networks.values():
            network.close()
