"""What a search must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from headlong.core.batch import Steps
from headlong.core.method import Guarantee, Method, Role
from headlong.core.options import Options
from headlong.kvcache.token_tree import Path
from headlong.search.context import RequestContext
from headlong.search.scorer import PathScorer


class Found(NamedTuple):
    """A finished answer, and the search's score for it."""

    path: Path
    score: float


# Returns its answers, best first.
Searching: TypeAlias = Callable[[PathScorer], Steps[list[Found]]]


@dataclass(frozen=True)
class Search(Method, ABC):
    """It sees only the model's scores for the paths that it asks about, and never a draft."""

    role = Role.SEARCH
    guarantee = Guarantee.CHANGES_OUTPUT
    # True if it needs a temperature above 0, False if it needs 0, and None if it takes either.
    samples: ClassVar[bool | None] = False
    # False if its answers are not made token by token, so no guide or grammar can constrain them.
    steerable: ClassVar[bool] = True
    single_answer: ClassVar[bool] = False

    @abstractmethod
    def width(self, options: Options) -> int:
        """How many answers' worth of tokens it may hold in the KV cache at once."""

    def most_answers(self, options: Options) -> int:
        return 1 if self.single_answer else self.width(options)

    @abstractmethod
    def start(self, context: RequestContext) -> Searching:
        """Refuses what it cannot serve, and loads what it needs, in the caller's thread."""
