"""The four roles in diffusion decoding: commit rule, score, cache policy and stop rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from headlong.core.batch import Steps
from headlong.core.method import Guarantee, Method, Role
from headlong.diffusion.state import DenoisingState, Proposal, Proposals, Weigh
from headlong.kvcache.bidirectional import CacheView
from headlong.search.context import RequestContext

Filling: TypeAlias = Callable[[DenoisingState], Steps[None]]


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
        def fill(canvas: DenoisingState) -> Steps[None]:
            while not canvas.done:
                (predicted,) = yield from canvas.look()
                proposals = canvas.ranked(predicted)
                canvas.fill(self.choose(proposals) or proposals[:1], predicted)

        return fill


@dataclass(frozen=True)
class ScoreRule(UnmaskingRule, ABC):
    role = Role.SCORE

    @abstractmethod
    def start(self, context: RequestContext) -> Callable[[DenoisingState], Weigh]:
        """The result is called once before the first pass, and may write tokens."""


@dataclass(frozen=True)
class CachePolicy(UnmaskingRule, ABC):
    role = Role.CACHE
    # Whether its view depends only on the block, once that has had its first pass.
    steady: ClassVar[bool] = True

    @abstractmethod
    def start(self, canvas: DenoisingState) -> Callable[[], CacheView]:
        """The result is called once for each pass."""


@dataclass(frozen=True)
class StopRule(UnmaskingRule, ABC):
    role = Role.STOP
    # Whether it needs proposals for the masks beyond the block.
    needs_all_masks: ClassVar[bool] = False

    @abstractmethod
    def start(self, canvas: DenoisingState) -> Callable[[Proposals], None]:
        """The result is called after each step with its proposals, and may fill or cut the text."""


@dataclass(frozen=True)
class UnmaskingRules:
    commit: CommitRule
    score: ScoreRule | None = None
    cache: CachePolicy | None = None
    stops: Sequence[StopRule] = ()

    def start(self, context: RequestContext) -> Filling:
        """Refuses at once what it cannot serve. The result sets the canvas's hooks and fills it."""
        prepare, commit = self.score and self.score.start(context), self.commit.start(context)

        def fill(canvas: DenoisingState) -> Steps[None]:
            canvas.needs_logits = self.commit.needs_logits
            canvas.needs_all_masks = any(stop.needs_all_masks for stop in self.stops)
            canvas.cache_policy = self.cache.start(canvas) if self.cache else None
            canvas.stops = [stop.start(canvas) for stop in self.stops]
            canvas.weigh = prepare(canvas) if prepare else None
            canvas.publish()
            yield from commit(canvas)

        return fill
