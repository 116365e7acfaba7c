"""A cheaper model writes a fixed number of paths of a fixed length, a token of each in a pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from headlong.core.batch import Scores, SequenceRows, Steps
from headlong.core.draft import (
    NO_DRAFT,
    ROOT,
    Distribution,
    Draft,
    DraftSampling,
    DraftShape,
    Origin,
)
from headlong.core.method import count_option, text_option
from headlong.core.request import Request
from headlong.sampling.distributions import Rng, RngStream, distribution_of
from headlong.sampling.selector import TokenSelector
from headlong.speculative.draft_models.base import DraftModel, RoundStart
from headlong.speculative.draft_models.rounds import DraftModelState
from headlong.speculative.draft_models.selection import open_model, prepare_model, sharing_cache
from headlong.speculative.drafter import DraftContext, DrafterState, DraftMethod, SearchSources
from headlong.speculative.merging import merged
from headlong.speculative.target import Target


@dataclass(frozen=True)
class FixedShape(DraftMethod):
    name = "model"
    summary = (
        "A cheaper model drafts paths of a fixed length. It guesses with the target's own noise, "
        "or samples in the way that the verifier asks for."
    )
    gives_distributions = True

    model: str = text_option("int4", "The drafting model.")
    length: int = count_option(4, 1, 32, "The tokens in a path.")
    width: int = count_option(1, 1, 8, "The paths, if the verifier takes more than one.")

    def prepare(self, request: Request, target: Target) -> None:
        prepare_model(self.model, request, target)

    def sources(self, request: Request, target: Target) -> SearchSources:
        return SearchSources(model=sharing_cache(self.model, target), depth=self.length)

    def start(self, request: Request, target: Target) -> DrafterState:
        width = self.width if target.backend.drafts is DraftShape.TREE else 1
        return FixedShapeState(request, open_model(self.model, request, target), self.length, width)


class FixedShapeState(DraftModelState):
    def __init__(self, request: Request, model: DraftModel, length: int, width: int) -> None:
        super().__init__(request, model)
        self._request = request
        self._length = length
        self._width = width

    def propose(self, context: DraftContext) -> Steps[Draft]:
        # Whether a model can draft beside the prompt depends on how much of it was cached. That
        # must not change the answer for a seed, as any change to a sampled draft would.
        if (
            context.sampling is not DraftSampling.ANY
            and not self.answer
            and len(self._request.prompt) > 1
        ):
            return NO_DRAFT
        return (yield from super().propose(context))

    def grow(self, context: DraftContext, start: RoundStart) -> Steps[Draft]:
        width = 1 if context.sampling is DraftSampling.CHAIN else self._width
        paths = _Paths(self._request, self.answer, width, context.sampling)
        length = min(self._length, context.depth)
        yield from (_alone if width == 1 else _abreast)(paths, start, length)
        return paths.draft()


class _Paths:
    """One round's guesses. Unless they are to be independent, their first tokens all differ."""

    def __init__(
        self, request: Request, answer: list[int], width: int, sampling: DraftSampling
    ) -> None:
        self.width = width
        self._answer = answer
        self._end_tokens = request.options.eos_token_id
        self._selector = TokenSelector(request)
        self._rng = None
        if sampling is not DraftSampling.ANY and self._selector.sampler is not None:
            self._rng = Rng(request.seed, RngStream.DRAFTER, len(answer))
        self._independent = sampling is DraftSampling.PATHS and self._rng is not None
        self._tokens: list[list[int]] = [[] for _ in range(width)]
        self._distributions: list[list[Distribution]] = [[] for _ in range(width)]
        self._growing = list(range(width))

    def extend(self, scores: Scores) -> bool:
        """Row i follows path i, or row 0 the root. Returns whether any path can go on."""
        # Paths that agree so far share a row, and so one distribution to the last digit.
        sharing: dict[tuple[int, ...], list[int]] = {}
        for path in self._growing:
            sharing.setdefault(tuple(self._tokens[path]), []).append(path)
        self._growing = []
        for prefix, paths in sharing.items():
            tokens = self._guesses(scores, paths, [*self._answer, *prefix])
            for path, token in zip(paths, tokens, strict=False):
                self._tokens[path].append(token)
                if token not in self._end_tokens:
                    self._growing.append(path)
        self._growing.sort()
        return bool(self._growing)

    def tips(self) -> list[int]:
        """A path that has ended keeps its row, whose scores nobody reads."""
        return [tokens[-1] if tokens else 0 for tokens in self._tokens]

    def draft(self) -> Draft:
        draft = merged(self._tokens, Origin.MODEL, self._distributions if self._rng else None)
        return replace(draft, paths=self.width) if self._independent else draft

    def _guesses(self, scores: Scores, paths: list[int], before: list[int]) -> list[int]:
        selector, rng, row = self._selector, self._rng, paths[0]
        if rng is None:
            return [token for token, _ in selector.favourites(scores, row, before, len(paths))]
        if (distribution := distribution_of(selector, scores, row, before)) is None:
            return []
        for path in paths:
            self._distributions[path].append(distribution)
        if self._independent:
            return [rng.draw(distribution) for _ in paths]
        return rng.draw_distinct(distribution, len(paths))


def _alone(paths: _Paths, start: RoundStart, length: int) -> Steps[None]:
    sequence, unread = start
    for _ in range(length):
        scores = yield sequence.rows(unread)
        sequence.accept()
        if not paths.extend(scores):
            break
        unread = paths.tips()


def _abreast(paths: _Paths, start: RoundStart, length: int) -> Steps[None]:
    """The shape is known before its tokens, so its rows are laid out once and run by levels."""
    sequence, unread = start
    nodes = paths.width * (length - 1)
    parents = [max(node - paths.width, ROOT) for node in range(nodes)]
    whole = sequence.rows(unread, Draft([0] * nodes, parents, [Origin.MODEL] * nodes))
    first, tokens = 0, unread
    for level in range(length):
        scores = yield _part(
            whole, first, sequence.own(tokens), outputs=paths.width if level else 1
        )
        if not paths.extend(scores):
            break
        first, tokens = first + len(tokens), paths.tips()
    sequence.accept()


def _part(whole: SequenceRows, first: int, tokens: Sequence[int], outputs: int) -> SequenceRows:
    rows = slice(first, first + len(tokens))
    later = len(whole.tokens) - rows.stop
    return replace(
        whole,
        tokens=tokens,
        positions=whole.positions[rows],
        slots=whole.slots[rows],
        table=whole.table[: len(whole.table) - later],
        prefixes=whole.prefixes[rows],
        extras=whole.extras[rows],
        outputs=outputs,
    )
