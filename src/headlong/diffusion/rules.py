"""The four roles in diffusion decoding: commit rule, score, cache policy and stop rule."""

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
    """The model's prediction for one masked position."""

    position: int
    token: int
    # The model's probability of that token, unless a score rule has changed it.
    confidence: float
    # By how much the best logit leads the next.
    margin: float
    logprob: Logprob | None = None
    # After penalties and bans, for the rules that ask for them.
    logits: Floats | None = None


# By position.
Proposals: TypeAlias = Mapping[int, Proposal]
# A new confidence, from a position, its confidence and the number of masks that are left.
Weigh: TypeAlias = Callable[[int, float, int], float]
Filling: TypeAlias = Callable[["DenoisingState"], Steps[None]]


@dataclass(frozen=True)
class UnmaskingRule(Method):
    guarantee = Guarantee.CHANGES_OUTPUT


@dataclass(frozen=True)
class CommitRule(UnmaskingRule, ABC):
    role = Role.COMMIT
    # Whether it builds its own forward passes, which no approximate cache can serve.
    needs_exact_keys: ClassVar[bool] = False
    # Whether a pass has several states, which needs a `steady` cache policy.
    has_branches: ClassVar[bool] = False
    needs_logits: ClassVar[bool] = False

    def states(self) -> int:
        """The most copies of the text in one pass."""
        return 1

    @abstractmethod
    def start(self, context: RequestContext) -> Filling:
        """Refuses what it cannot serve. The result fills the masks until it is done."""


@dataclass(frozen=True)
class OnePassCommitRule(CommitRule, ABC):
    """Takes one pass a step, and commits some of its proposals."""

    @abstractmethod
    def choose(self, proposals: Sequence[Proposal]) -> Sequence[Proposal]:
        """They come most confident first. If it chooses none, the first is committed."""

    def start(self, context: RequestContext) -> Filling:
        def fill(canvas: "DenoisingState") -> Steps[None]:
            while not canvas.done:
                (predicted,) = yield from canvas.look()
                proposals = canvas.ranked(predicted)
                canvas.fill(self.choose(proposals) or proposals[:1], predicted)

        return fill


@dataclass(frozen=True)
class ScoreRule(UnmaskingRule, ABC):
    role = Role.SCORE

    @abstractmethod
    def start(self, context: RequestContext) -> Callable[["DenoisingState"], Weigh]:
        """The result is called once before the first pass, and may write tokens."""


@dataclass(frozen=True)
class CachePolicy(UnmaskingRule, ABC):
    role = Role.CACHE
    # Whether its view depends only on the block, once that has had its first pass.
    steady: ClassVar[bool] = True

    @abstractmethod
    def start(self, canvas: "DenoisingState") -> Callable[[], CacheView]:
        """The result is called once for each pass."""


@dataclass(frozen=True)
class StopRule(UnmaskingRule, ABC):
    role = Role.STOP
    # Whether it needs proposals for the masks beyond the block.
    needs_all_masks: ClassVar[bool] = False

    @abstractmethod
    def start(self, canvas: "DenoisingState") -> Callable[[Proposals], None]:
        """The result is called after each step with its proposals, and may fill or cut the text."""
