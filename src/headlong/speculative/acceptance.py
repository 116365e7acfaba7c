"""How often each kind of draft token is accepted: a prior, corrected by the answers so far."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, TypeVar

Kind = TypeVar("Kind", bound=Hashable)


class AcceptanceModel(Generic[Kind]):
    """A proposer sorts its draft tokens into kinds, such as by the length of a match.

    The prior counts as `confidence` observations, and observations fade past `memory`, to follow
    a change of task. It holds no text, so nothing of one request shows in another's drafts.
    """

    def __init__(self, priors: Mapping[Kind, float], confidence: float, memory: float) -> None:
        self.estimates = dict(priors)
        self._observed = dict.fromkeys(priors, confidence)
        self._memory = memory

    def record(self, kind: Kind, accepted: bool, claimed: float = 1.0) -> None:
        """The estimate is the acceptance rate, over the probability that the drafter `claimed`."""
        observed = self._observed[kind] = min(self._observed[kind] + claimed, self._memory)
        self.estimates[kind] += (accepted - claimed * self.estimates[kind]) / observed

    def record_choice(
        self, evidence: Iterable[tuple[Kind, int, float]], odds: Mapping[int, float], chosen: int
    ) -> None:
        """For estimates that scale odds, where several kinds can speak for one token.

        Each piece of evidence is a kind, a token, and its share of that token's `odds` against
        all unlisted tokens. This is a Newton step on the likelihood of the token that was chosen.
        """
        total = 1 + sum(odds.values())
        for kind, token, share in evidence:
            expected = share / total
            credit = share / odds[token] if token == chosen and share else 0.0
            # An observation tells as much as the variance of its outcome.
            if (observed := self._observed[kind]) < self._memory:
                self._observed[kind] = observed + expected * (1 - expected)
            self.estimates[kind] *= math.exp((credit - expected) / observed)
