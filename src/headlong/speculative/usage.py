"""What `auto` keeps about each drafting model and trained drafter, to choose among them."""

import math
from dataclasses import dataclass, field

from headlong.speculative.draft_models.agreement import Agreement
from headlong.speculative.proposer_stats import ProposerStats

# The width of the confidence bound, and the share of its evidence that outlasts a round.
_OPTIMISM = 0.12
_KEPT = 0.998
_STEADY_ROUNDS, _STEADY_SHARE = 40, 0.97
_CHALLENGED_ONE_IN = 8


@dataclass
class Usage:
    agreement: Agreement = field(default_factory=Agreement)
    form: ProposerStats = field(default_factory=ProposerStats)
    rounds: float = 1.0
    tried: float = 1.0
    ever_tried: bool = False
    requests: int = 0

    def optimism(self) -> float:
        """An upper confidence bound on its speed: left unused, it could never show a gain."""
        return 1 + _OPTIMISM * math.sqrt(math.log(self.rounds) / self.tried)

    def count(self, tried: bool) -> None:
        self.rounds = self.rounds * _KEPT + 1
        self.tried = max(1.0, self.tried * _KEPT + tried)
        self.ever_tried |= tried

    def goes_unchallenged(self) -> bool:
        """For a new request: whether it has won so steadily that its rivals need not be asked."""
        self.requests += 1
        steady = self.rounds > _STEADY_ROUNDS and self.tried > _STEADY_SHARE * self.rounds
        return steady and self.requests % _CHALLENGED_ONE_IN > 0


class Usages(dict[str, Usage]):
    pass
