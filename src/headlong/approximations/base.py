"""The interface of an approximation: a method's options, and its state for one request."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from headlong.backends.base import Backend
from headlong.backends.executor import DistantKeyMaker
from headlong.core import _native
from headlong.core.batch import SequenceRows, Steps
from headlong.core.checks import MAX_COUNT
from headlong.core.errors import HeadlongError
from headlong.core.method import Guarantee, Method, Role
from headlong.core.request import Request
from headlong.kvcache.sequence import CachedSequence
from headlong.models import operations as op
from headlong.speculative.target import Target


class ExactPasses:
    """The target's passes for one request, as they are without an approximation."""

    def begin(self, answered: int) -> Steps[int]:
        """Before the draft, with so many tokens answered. Returns how deep the draft may be."""
        yield from ()
        return MAX_COUNT

    def altered(self, rows: SequenceRows) -> SequenceRows:
        return rows

    def end(self) -> None:
        """The sequence has accepted the pass's tokens."""


# It is called before the prefill.
StartPasses: TypeAlias = Callable[[CachedSequence], ExactPasses]


class ApproximatePasses(ExactPasses, ABC):
    """The prompt's passes are exact.

    What a later row sees depends on its position alone, so no draft changes the answer. For that,
    a draft ends before the next position at which something changes.
    """

    def __init__(self, sequence: CachedSequence) -> None:
        self.sequence = sequence

    def begin(self, answered: int) -> Steps[int]:
        yield from ()
        if not answered:
            return 0
        self.sequence.reusable = False
        return self.advance(answered)

    @abstractmethod
    def advance(self, answered: int) -> int:
        """As `begin`, after the first token."""


class CompressingPasses(ApproximatePasses, ABC):
    # If not, the prefix cache must not get the prompt: it would keep the very slots to be freed.
    keeps_prompt = False

    def __init__(self, sequence: CachedSequence, store: _native.CompressedKV) -> None:
        super().__init__(sequence)
        self.store = store
        sequence.reusable, sequence.serves_feature_drafters = self.keeps_prompt, False


@dataclass(frozen=True)
class Approximation(Method, ABC):
    role = Role.APPROXIMATION
    guarantee = Guarantee.CHANGES_OUTPUT

    @abstractmethod
    def prepare(self, request: Request, target: Target) -> StartPasses:
        """Refuses what it cannot serve, in the caller's thread."""


def distant_keys(name: str, backend: Backend, frees_slots: bool = True) -> DistantKeyMaker:
    decoder = backend.variants and backend.variants.decoder
    if not decoder or backend.encoder or decoder.cache.distant is None:
        raise HeadlongError(
            f"{name} needs a decoder-only model on the native back end, without recurrent layers "
            "or LongRoPE. Leave out approximation."
        )
    operations = (step.operation for step in decoder.program.steps)
    if frees_slots and any(isinstance(one, op.Attend) and one.window for one in operations):
        raise HeadlongError(
            f"{name} does not take a model with sliding windows. Leave out approximation."
        )
    return decoder.cache.distant
