"""Eviction among the answer's keys alone."""

from dataclasses import dataclass

from headlong.approximations.base import Approximation, CompressingPasses, StartPasses, distant_keys
from headlong.core import _native
from headlong.core.errors import HeadlongError
from headlong.core.method import choice_option, count_option
from headlong.core.request import Request
from headlong.kvcache.sequence import CachedSequence
from headlong.speculative.target import Target

_MAX_KEYS = 2**20


@dataclass(frozen=True)
class Scope(Approximation):
    name = "scope"
    summary = (
        "Keeps all of the prompt. Of the answer, each head keeps the latest keys, and the older "
        "ones that the current query attends to most. A pass that evicts takes no draft."
    )
    paper = (
        "Wu et al. (2025), SCOPE: Optimizing Key-Value Cache Compression in Long-context Generation"
    )

    policy: str = choice_option(
        ("slide", "adaptive", "discontinuous"),
        "slide has the whole budget at once. adaptive grows into it, and discontinuous does too, "
        "but evicts only when it grows.",
    )
    budget: int = count_option(1024, 1, _MAX_KEYS, "The most keys of the answer.")
    recent: int = count_option(256, 1, _MAX_KEYS, "How many of those are the latest.")
    delta: int = count_option(15, 1, _MAX_KEYS, "The steps in which the budget grows by one.")

    def prepare(self, request: Request, target: Target) -> StartPasses:
        if self.recent > self.budget:
            raise HeadlongError("scope's recent cannot be more than its budget.")
        maker = distant_keys(self.name, target.backend)
        return lambda sequence: _Evicting(sequence, maker.compressed(0, 0, ()), self)

    def older_keys(self, answered: int) -> int:
        """How many a head may keep beside the recent ones."""
        most = self.budget - self.recent
        return most if self.policy == "slide" else min(most, (answered - self.recent) // self.delta)

    def next_eviction(self, answered: int) -> int:
        """The first length of the answer, from this one on, whose pass evicts."""
        first = max(answered, 1 + (self.budget if self.policy == "slide" else self.recent))
        return first + (self.recent - first) % self.delta * (self.policy == "discontinuous")


class _Evicting(CompressingPasses):
    keeps_prompt = True

    def __init__(self, sequence: CachedSequence, store: _native.CompressedKV, scope: Scope) -> None:
        super().__init__(sequence, store)
        self._scope = scope
        self._kept: int | None = None

    def advance(self, answered: int) -> int:
        if (due := self._scope.next_eviction(answered)) > answered:
            return due - answered - 1
        # The answer's last token has no slot yet, and is one of the recent.
        prompt = len(self.sequence.tokens) - (answered - 1)
        older = answered - self._scope.recent - self.store.replaced
        self.sequence.move_out(self.store, prompt, older)
        self.store.weigh()
        self._kept = self._scope.older_keys(answered)
        return 0

    def end(self) -> None:
        if self._kept is not None:
            self.store.keep_heaviest(self._kept)
            self._kept = None
