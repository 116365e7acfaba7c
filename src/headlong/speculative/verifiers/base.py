"""What a verifier must do, and what it may ask of the answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from headlong.core.batch import Floats, Scores
from headlong.core.draft import Distribution, Draft, DraftSampling
from headlong.core.method import Method, Role
from headlong.core.request import Request
from headlong.sampling.distributions import Rng
from headlong.speculative.drafter import DraftMethod


class GrowingAnswer(Protocol):
    @property
    def finished(self) -> bool: ...

    def choose(self, scores: Scores, row: int) -> int:
        """The token that plain decoding would add next, given that row's scores."""

    def logits(self, scores: Scores, row: int) -> Floats:
        """For the next token, after penalties. Banned and filtered tokens have minus infinity."""

    def distribution(
        self, scores: Scores, row: int, ahead: Sequence[int] = ()
    ) -> Distribution | None:
        """What `choose` draws from once `ahead` has been added. None if every token is banned."""

    def rng(self) -> Rng:
        """The verifier's random numbers for this pass. Ask once, before adding a token."""

    def append(self, token: int, scores: Scores, row: int, *, from_draft: bool) -> None: ...


@dataclass(frozen=True)
class Verifier(Method, ABC):
    role = Role.VERIFIER
    sampling: ClassVar[DraftSampling] = DraftSampling.ANY

    def check(self, request: Request, drafter: DraftMethod) -> None:
        """Refuses a request or a drafter that it cannot serve."""

    @abstractmethod
    def verify(self, draft: Draft, scores: Scores, answer: GrowingAnswer) -> list[int]:
        """Adds the accepted nodes' tokens to the answer, and one more unless it has finished.

        Row 0 of the scores follows the root, and row i + 1 follows node i. Returns the nodes.
        """
