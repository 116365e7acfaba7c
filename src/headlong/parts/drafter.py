"""What a drafter must do, and what it is told."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from headlong.core.costs import CostCurve
from headlong.core.draft import Draft
from headlong.core.request import Request
from headlong.core.rows import Steps
from headlong.parts.method import Guarantee, Method, Role

# No draft is larger. Far fewer rows already keep a processor busy.
MOST_DRAFT_TOKENS = 1024

Lesson = TypeVar("Lesson")


@dataclass(slots=True)
class Room:
    """The pass that a draft will join."""

    # A guess further ahead than this cannot be used.
    depth: int
    costs: CostCurve
    # The prompt's rows that ride along, and the requests that share the pass, this one included.
    prompt_rows: int = 0
    requests: int = 1


class Experience:
    """What the drafters of one model have learned from its earlier requests."""

    def __init__(self) -> None:
        self._lessons: dict[type, Any] = {}

    def of(self, kind: type[Lesson]) -> Lesson:
        if kind not in self._lessons:
            self._lessons[kind] = kind()
        lesson: Lesson = self._lessons[kind]
        return lesson


class Drafting(ABC):
    """A drafter's state for one request. Nothing it does can change the answer."""

    @abstractmethod
    def propose(self, room: Room) -> Draft | Steps[Draft]:
        """A drafter that runs a model is a generator: it yields rows, and returns its draft."""

    @abstractmethod
    def advance(self, tokens: Sequence[int]) -> None:
        """These tokens were added to the answer."""

    def fork(self) -> Self:
        """A copy that can go on differently. State that changes in place must override this."""
        return copy.copy(self)


@dataclass(frozen=True)
class Drafter(Method, ABC):
    role = Role.DRAFTER
    guarantee = Guarantee.SAME_TOKENS

    @abstractmethod
    def start(self, request: Request, experience: Experience) -> Drafting: ...
