"""The interface of a drafter: a method's options, and its state for one request."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from headlong.core.batch import Scores, Steps
from headlong.core.checks import MAX_COUNT
from headlong.core.costs import CostCurve
from headlong.core.draft import Draft, DraftSampling
from headlong.core.errors import HeadlongError
from headlong.core.method import Guarantee, Method, Role
from headlong.core.request import Request
from headlong.kvcache.aux_scorer import AuxScorer
from headlong.kvcache.sequence import CachedSequence
from headlong.speculative.nodes import Retriever, as_draft
from headlong.speculative.target import Target

# No draft is larger. Far fewer rows already keep a processor busy.
MAX_DRAFT_TOKENS = 1024


@dataclass(slots=True)
class DraftContext:
    """The pass that a draft will join."""

    # A guess further ahead than this cannot be used.
    depth: int
    costs: CostCurve
    # The target's cache, for a cheaper form of the target to branch from.
    sequence: CachedSequence
    # Not yet in the target's KV cache: the end of the prompt, or the answer's last token.
    uncached: Sequence[int]
    # The requests that share the pass, this one included.
    requests: int = 1
    # How the verifier needs the draft tokens to be sampled.
    sampling: DraftSampling = DraftSampling.ANY
    # A tokenizer can have more tokens than its model, and no model may be given those.
    vocabulary_size: int = MAX_COUNT
    # The second models of the request's guides, by name.
    aux_scorers: Mapping[object, AuxScorer] = field(default_factory=dict)

    @property
    def prefill_rows(self) -> int:
        return len(self.uncached) - 1


class DrafterState(ABC):
    """A drafter's state for one request. Nothing it does can change the answer."""

    def attach(self, sequence: CachedSequence) -> None:  # noqa: B027
        """The target's sequence has any cached prefix, and its prefill is about to start."""

    @abstractmethod
    def propose(self, context: DraftContext) -> Draft | Steps[Draft]:
        """A drafter that runs a model is a generator: it yields rows, and returns its draft."""

    def observe(self, draft: Draft, scores: Scores) -> None:  # noqa: B027
        """The target's scores for what was sent: row 0 follows the root, row i + 1 node i."""

    def observe_other(self, draft: Draft, scores: Scores) -> None:  # noqa: B027
        """The same, for a pass whose draft was another drafter's."""

    @abstractmethod
    def advance(self, tokens: Sequence[int]) -> None:
        """The last pass added these tokens to the answer."""

    def close(self) -> None:  # noqa: B027
        """The request has ended, in whatever way."""


@dataclass(frozen=True)
class SearchSources:
    """What may draft for a search, which has many paths at once."""

    cheap: Callable[[], Retriever] | None = None
    # A form of the target that shares its cache.
    model: str | None = None
    # How far ahead to guess, or None for as far as pays.
    depth: int | None = None
    # Whether they rest while they take more time than they save.
    may_rest: bool = False


@dataclass(frozen=True)
class DraftMethod(Method, ABC):
    role = Role.DRAFTER
    guarantee = Guarantee.SAME_TOKENS

    @property
    def gives_distributions(self) -> bool:
        """Whether it samples its guesses when a verifier asks. Setting it in a subclass will do."""
        return False

    def prepare(self, request: Request, target: Target) -> None:
        """Refuses what it cannot serve, and loads what it needs.

        This runs in the caller's thread, while another may be running passes.
        """

    def sources(self, request: Request, target: Target) -> SearchSources:
        """After `prepare`, for a request that searches."""
        raise HeadlongError(
            f"The drafter {self.name} follows a single answer, and a search has many. Draft with "
            "auto, copy, model or none, or set num_beams to 1 if you did not ask for a search."
        )

    @abstractmethod
    def start(self, request: Request, target: Target) -> DrafterState: ...


class RetrieverState(DrafterState):
    """Drafts a fixed number of a retriever's likeliest nodes."""

    def __init__(self, retriever: Retriever, count: int) -> None:
        self._retriever = retriever
        self._count = count

    def propose(self, context: DraftContext) -> Draft:
        return as_draft(list(islice(self._retriever.guesses(context.depth), self._count)))

    def observe(self, draft: Draft, scores: Scores) -> None:
        self._retriever.observe(draft, scores)

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._retriever.advance(token)

    def close(self) -> None:
        self._retriever.close()
