"""What the drafters that run a model need of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headlong.core.batch import ModelRunner, Scores, Steps
from headlong.core.costs import CostCurve, ExpertCosts
from headlong.core.draft import Draft
from headlong.kvcache.sequence import CachedSequence
from headlong.speculative.drafter import DraftContext
from headlong.speculative.target import Target


class RoundStart(NamedTuple):
    """Where a round of drafting starts: `sequence.rows(uncached)` scores the next token."""

    sequence: CachedSequence
    uncached: Sequence[int]


@dataclass
class _Measured:
    costs: CostCurve | None = None


class DraftModel(ABC):
    """One request's use of a draft model. Its scores are over the target's vocabulary."""

    def __init__(
        self,
        target: Target,
        model: object,
        bytes_share: float,
        row_share: float,
        experts: ExpertCosts | None = None,
        max_keys: float | None = None,
    ) -> None:
        """Until `model` has been timed, its costs are the target's, as CostCurve.scaled has it."""
        self._target, self._shares = target, (bytes_share, row_share, experts, max_keys)
        self._target_costs = target.curves[target.backend.decoder]
        self._measured = target.tenant_state.about(model).of(_Measured)
        self._timed: set[ModelRunner] = set()

    @property
    def costs(self) -> CostCurve:
        """Of its own passes."""
        return self._measured.costs or self._target_costs.scaled(*self._shares)

    def _time(self, runner: ModelRunner) -> ModelRunner:
        """Has the scheduler time this runner's passes."""
        self._target.curves[runner] = self._measured.costs = self.costs
        self._timed.add(runner)
        return runner

    @property
    def ready(self) -> bool:
        """False while a round would first have to pay for something, such as building the model."""
        return True

    @property
    def grows_trees(self) -> bool:
        """During a round: whether its rows may have a `growth`."""
        return False

    def note_missed(self, seconds: float) -> None:  # noqa: B027
        """It would have saved this much time in this round, had it been ready."""

    def observe(self, draft: Draft, scores: Scores) -> None:  # noqa: B027
        """The target's scores: see DrafterState."""

    def advance(self, tokens: Sequence[int]) -> None:  # noqa: B027
        """These tokens were added to the answer."""

    @abstractmethod
    def resume(self, context: DraftContext, answer: Sequence[int]) -> Steps[RoundStart | None]:
        """Starts a round after the answer so far, or returns None if it cannot draft now.

        The drafter may add any guesses to the sequence, and must call `pause` when it has done.
        """

    @abstractmethod
    def pause(self) -> None:
        """Ends a round, if one is open."""

    def close(self) -> None:
        self.pause()
        # A curve would keep its runner in memory after all others have let go of it.
        for runner in self._timed:
            self._target.curves.pop(runner, None)


class SelfDraftModel(DraftModel):
    """A cheaper form of the target. It attends to the target's KV cache, and needs no prefill."""

    _branch: CachedSequence | None = None

    @property
    @abstractmethod
    def runner(self) -> ModelRunner: ...

    def resume(self, context: DraftContext, answer: Sequence[int]) -> Steps[RoundStart | None]:
        yield from ()
        if context.prefill_rows:
            return None
        self._branch = context.sequence.branch(self.runner)
        return RoundStart(self._branch, context.uncached)

    def pause(self) -> None:
        if self._branch is not None:
            self._branch.close()
            self._branch = None
