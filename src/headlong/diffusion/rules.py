"""The four kinds of part."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeAlias

from headlong.core.batch import Floats, Steps
from headlong.core.method import Guarantee, Method, Role
from headlong.core.result import Logprob
from headlong.kvcache.bidirectional import CacheView
from headlong.search.context import RequestContext

if TYPE_CHECKING:
    from headlong.diffusion.state import DenoisingState


class Proposal(NamedTuple):
    """What a pass would put at one position."""

    position: int
    token: int
    # The model's probability of that token, unless a score part has changed it.
    confidence: float
    # By how much the best logit leads the next.
    margin: float
    logprob: Logprob | None = None
    # After penalties and bans, for the rules that ask for them.
    logits: Floats | None = None


# By position.
Reading: TypeAlias = Mapping[int, Proposal]
Filling: TypeAlias = Callable[["DenoisingState"], Steps[None]]


@dataclass(frozen=True)
class UnmaskingRule(Method):
    guarantee = Guarantee.CHANGES_OUTPUT


@dataclass(frozen=True)
class CommitRule(UnmaskingRule, ABC):
    role = Role.COMMIT
    # Whether it makes passes of its own design, which no approximate cache can serve.
    needs_exact_keys: ClassVar[bool] = False
    # Whether a pass has several states, for which a view that follows one state will not do.
    has_branches: ClassVar[bool] = False
    reads_logits: ClassVar[bool] = False

    def states(self) -> int:
        """The most copies of the text in one pass."""
        return 1

    @abstractmethod
    def start(self, context: RequestContext) -> Filling:
        """Refuses what it cannot serve. The result fills a board until it is done."""


@dataclass(frozen=True)
class OnePassCommitRule(CommitRule, ABC):
    """Takes one pass a step, and commits some of its proposals."""

    @abstractmethod
    def choose(self, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
        """They come surest first. If it chooses none, that one is taken."""

    def start(self, context: RequestContext) -> Filling:
        def fill(denoising: "DenoisingState") -> Steps[None]:
            while not denoising.done:
                (reading,) = yield from denoising.look()
                proposals = denoising.ranked(reading)
                denoising.fill(self.choose(proposals) or proposals[:1], reading)

        return fill


@dataclass(frozen=True)
class ScoreRule(UnmaskingRule, ABC):
    role = Role.SCORE

    @abstractmethod
    def start(
        self, context: RequestContext
    ) -> Callable[["DenoisingState"], Callable[[int, float, int], float]]:
        """The result may prepare a board. It gives a function of a position, the confidence there
        and the number of masks that are left."""


@dataclass(frozen=True)
class CachePolicy(UnmaskingRule, ABC):
    role = Role.CACHE
    # Whether its view depends only on the block, once that has had its first pass.
    steady: ClassVar[bool] = True

    @abstractmethod
    def start(self, denoising: "DenoisingState") -> Callable[[], CacheView]:
        """The result is called once for each pass."""


@dataclass(frozen=True)
class StopRule(UnmaskingRule, ABC):
    role = Role.STOP
    # Whether it needs proposals for the masks beyond the block.
    reads_ahead: ClassVar[bool] = False

    @abstractmethod
    def start(self, denoising: "DenoisingState") -> Callable[[Reading], None]:
        """The result is called after each step with what it was based on, and may fill or cut."""
