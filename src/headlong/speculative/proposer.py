"""What a source of drafts must do to compete in `auto`."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self, TypeAlias

from headlong.core.batch import Scores, Steps
from headlong.core.costs import CostCurve
from headlong.core.draft import Draft
from headlong.kvcache.sequence import CachedSequence
from headlong.speculative.drafter import DraftContext, DrafterState
from headlong.speculative.nodes import DraftNode
from headlong.speculative.proposer_stats import ProposerStats, Work

# A draft, whoever made it, and the target's scores: row 0 follows the root, and row i + 1 node i.
Verification: TypeAlias = tuple[Draft, Scores]


class Estimate(NamedTuple):
    # Time per output token: the seconds for drafting and verification, over `tokens`.
    tpot: float
    tokens: float = 1.0
    # False while it would first have to pay for something, such as quantizing a model.
    ready: bool = True


class Proposer(ABC):
    """One request's use of a source of drafts."""

    # They outlive the request.
    stats: ProposerStats
    # The passes of its last round.
    work: Work = ()

    @property
    def knows_answer(self) -> bool:
        """Whether it likely knows how the answer goes on, and so is asked however it has fared."""
        return False

    def attach(self, sequence: CachedSequence) -> None:  # noqa: B027
        """See DrafterState."""

    @abstractmethod
    def estimate(self, context: DraftContext, rivals: "Sequence[Proposer]") -> Estimate | None:
        """None if it cannot draft now. Each of `rivals` has beaten those before it."""

    @abstractmethod
    def propose(self, context: DraftContext) -> Steps[Draft]:
        """Yields the rows of any model that it runs. `size_tree` says how many nodes to send."""

    @abstractmethod
    def update(self, tokens: Sequence[int], verification: Verification | None) -> None:
        """A pass added these tokens to the answer. It need not have verified this one's draft."""

    def note_missed(self, seconds: float) -> None:  # noqa: B027
        """It would have saved this much time in this round, had it been ready."""

    def close(self) -> None:  # noqa: B027
        """The request has ended, in whatever way."""

    # The rest is optional. It lets a proposer draft for a draft model, or join a later one's tree.

    def staged_tpot(self, costs: CostCurve, requests: int) -> float:
        """That of a draft model with these costs, if this drafts for it."""
        return math.inf

    def stage(self) -> Self:
        """A copy to follow the draft model's tokens, without changing this one. None closes it."""
        return copy.copy(self)

    @property
    def has_free_nodes(self) -> bool:
        """Whether its last estimate found any that are worth their rows."""
        return False

    def free_nodes(self, depth: int) -> Iterable[DraftNode]:
        """Those that it can draft without a pass, likeliest first."""
        return ()


class ProposerState(DrafterState):
    """Keeps proposers up to date, and drafts with the first."""

    def __init__(self, proposers: Sequence[Proposer]) -> None:
        self.proposers = proposers
        self._verification: Verification | None = None

    def attach(self, sequence: CachedSequence) -> None:
        for proposer in self.proposers:
            proposer.attach(sequence)

    def propose(self, context: DraftContext) -> Draft | Steps[Draft]:
        return self.proposers[0].propose(context)

    def observe(self, draft: Draft, scores: Scores) -> None:
        self._verification = draft, scores

    observe_other = observe

    def advance(self, tokens: Sequence[int]) -> None:
        verification, self._verification = self._verification, None
        for proposer in self.proposers:
            proposer.update(tokens, verification)

    def close(self) -> None:
        for proposer in self.proposers:
            proposer.close()
