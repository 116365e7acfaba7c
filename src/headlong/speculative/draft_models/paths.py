"""The paths that a draft model writes in one round, greedily or by sampling."""

from collections.abc import Sequence
from dataclasses import replace

from headlong.core.batch import Scores
from headlong.core.draft import (
    Distribution,
    Draft,
    DraftSampling,
    Origin,
)
from headlong.core.request import Request
from headlong.sampling.distributions import Rng, RngStream, distribution_of
from headlong.sampling.selector import TokenSelector
from headlong.speculative.trees import merged


class DraftPaths:
    """Unless the verifier wants them independent, their first tokens all differ."""

    def __init__(
        self, request: Request, answer: Sequence[int], sampling: DraftSampling, width: int = 1
    ) -> None:
        self.width = width
        self._answer = answer
        self._end_tokens = request.options.eos_token_id
        self._selector = TokenSelector(request)
        self._rng = None
        if sampling is not DraftSampling.ANY and self._selector.sampler is not None:
            self._rng = Rng(request.seed, RngStream.DRAFTER, len(answer))
        self._independent = sampling is DraftSampling.PATHS and self._rng is not None
        self.tokens: list[list[int]] = [[] for _ in range(width)]
        self._distributions: list[list[Distribution]] = [[] for _ in range(width)]
        self._growing = list(range(width))

    def extend(self, scores: Scores, row: int = 0) -> bool:
        """That row follows the first path, and so on. Returns whether any path can go on."""
        # Paths that agree so far share a row, and so one distribution to the last digit.
        sharing: dict[tuple[int, ...], list[int]] = {}
        for path in self._growing:
            sharing.setdefault(tuple(self.tokens[path]), []).append(path)
        self._growing = []
        for prefix, paths in sharing.items():
            tokens = self._next(scores, row + paths[0], paths, [*self._answer, *prefix])
            for path, token in zip(paths, tokens, strict=False):
                self.tokens[path].append(token)
                if token not in self._end_tokens:
                    self._growing.append(path)
        self._growing.sort()
        return bool(self._growing)

    def tips(self) -> list[int]:
        """A path that has ended keeps its row, whose scores nobody reads."""
        return [tokens[-1] if tokens else 0 for tokens in self.tokens]

    def draft(self) -> Draft:
        draft = merged(self.tokens, Origin.MODEL, self._distributions if self._rng else None)
        return replace(draft, paths=self.width) if self._independent else draft

    def _next(self, scores: Scores, row: int, paths: list[int], before: list[int]) -> list[int]:
        selector, rng = self._selector, self._rng
        if rng is None:
            return [token for token, _ in selector.top_choices(scores, row, before, len(paths))]
        if (distribution := distribution_of(selector, scores, row, before)) is None:
            return []
        for path in paths:
            self._distributions[path].append(distribution)
        if self._independent:
            return [rng.draw(distribution) for _ in paths]
        return rng.draw_distinct(distribution, len(paths))
