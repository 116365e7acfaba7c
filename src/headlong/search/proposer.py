"""Guesses which paths a search will ask about next."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Protocol, TypeAlias, TypeVar

from headlong.core.batch import Scores, Steps
from headlong.core.draft import NO_DRAFT, ROOT
from headlong.core.errors import NotFiniteError
from headlong.kvcache.token_tree import Path, TokenTree
from headlong.sampling.selector import TokenSelector, Top
from headlong.search.context import RequestContext
from headlong.search.lookahead_stats import LookaheadStats, LookaheadStatsBySource
from headlong.search.path_retrievers import PathRetrievers
from headlong.speculative.draft_models.base import SelfDraftModel
from headlong.speculative.draft_models.selection import open_model
from headlong.speculative.drafter import DraftContext, SearchSources
from headlong.speculative.nodes import DraftNode
from headlong.speculative.payoff import Payoff
from headlong.speculative.retrieval.cue import RetrievalCue, codes_of
from headlong.speculative.sizing import size_tree

_RETRIEVAL = ""
_USUAL_RATES = {False: 0.9, True: 0.65}
# Below this, a retrieved token is no ground for running a search ahead.
_CONFIDENT = 0.5
_MAX_CHAIN_LENGTH = 48
_EXPLORES_ONE_IN = 8
# A small model's passes are quicker while no copy competes for the processor's cache, which timings
# taken between drafts do not show.
_MIN_SMALL_GAIN, _SMALL_PASS_BYTES = 1.2, 128 * 2**20


class HasPath(Protocol):
    @property
    def path(self) -> Path: ...


Beam = TypeVar("Beam", bound=HasPath)
# One step of a search, from its beams and their best tokens to the beams that may come next.
Stepper: TypeAlias = Callable[[Sequence[Beam], Sequence[Top]], Sequence[Beam]]


class SearchProposer:
    def __init__(
        self, context: RequestContext, sources: SearchSources, requests: Callable[[], int]
    ) -> None:
        self._request, self._target = request, target = context.request, context.target
        self._sources, self._requests = sources, requests
        self._costs = target.curves[target.backend.decoder]
        self._retrievers = sources.cheap and PathRetrievers(sources.cheap)
        model = sources.model and open_model(sources.model, request, target)
        self._model = model if isinstance(model, SelfDraftModel) else None
        self._selector = TokenSelector(request)
        self._all = target.tenant_state.of(LookaheadStatsBySource)
        # Once it has started, retrieval takes time for the rest of the request.
        self._all.requests += 1
        self._explores = bool(request.predictions) or self._all.requests % _EXPLORES_ONE_IN == 0
        # The last round: its source, its depth, and the length of its beams.
        self._round: tuple[LookaheadStats, int, int] | None = None
        self._cue = RetrievalCue(request, target) if sources.may_rest else None
        # The last call of `beams`, if it is timed: when, the length of its beams, and whether it
        # went without drafts to time a plain pass.
        self._lap: tuple[float, int, bool] | None = None

    @staticmethod
    def idle(context: RequestContext) -> "SearchProposer":
        return SearchProposer(context, SearchSources(), lambda: 1)

    def keep(self, paths: Sequence[Path]) -> None:
        if self._retrievers:
            self._retrievers.keep(paths)

    def observe(self, scores: Scores, needed: Sequence[Path]) -> None:
        if self._model:
            with suppress(NotFiniteError):
                self._model.observe(NO_DRAFT, scores)
            self._model.advance([path[-1] for path in needed if path])

    def close(self) -> None:
        if self._retrievers:
            self._retrievers.close()

    def chains(self, paths: Sequence[Path]) -> list[Path]:
        """Each path, followed by the guesses at how it goes on."""
        rows = []
        for path in paths:
            rows += [path, *self._continuations(path, self._requests() * len(paths))]
        if self._retrievers:
            self._retrievers.tidy(paths)
        return rows

    def _continuations(self, path: Path, rivals: int) -> list[Path]:
        if not self._retrievers or not (depth := self._max_depth(path)):
            return []
        limit = self._sources.depth or _MAX_CHAIN_LENGTH
        guesses: Iterable[DraftNode] = islice(self._retrievers.guesses(path, depth), limit)
        if self._sources.depth is None:
            context = DraftContext(depth, self._costs, None, path[-1:] or [0], rivals)  # type: ignore[arg-type]
            guesses = size_tree(guesses, context)
        paths = {ROOT: path}
        for node, guess in enumerate(guesses):
            if guess.parent in paths and self._usable(guess.token):
                paths[node] = (*paths[guess.parent], guess.token)
        return list(paths.values())[1:]

    def beams(
        self,
        tree: TokenTree,
        beams: Sequence[Beam],
        read: Callable[[Path], Top],
        step: Stepper[Beam],
        count: int,
    ) -> Steps[list[Path]]:
        """Runs the search ahead: on the target's scores where it has them, and else on guesses."""
        length = len(beams[0].path)
        if self._round:
            stats, depth, before = self._round
            stats.learn(depth, length - before - 1)
        self._round = None
        width = self._request.options.num_beams or len(beams)
        if self._rests(beams[0].path, width) or not (choice := self._choose(tree, beams, width)):
            return []
        source, depth = choice
        stats, guesses = self._stats_of(source, width), list[Path]()
        started = time.perf_counter()
        model = self._model if source != _RETRIEVAL else None
        with (
            closing(tree.branch(model.runner if model else tree.runner)) as branch,
            suppress(NotFiniteError),
        ):
            for _ in range(depth):
                unknown = [beam.path for beam in beams if not tree.knows(beam.path)]
                tops = {b.path: read(b.path) for b in beams if tree.knows(b.path)}
                if model:
                    yield from branch.score(unknown)
                for path in unknown:
                    tops[path] = (
                        self._selector.top(*branch.row(path), path, count)
                        if model
                        else self._retrieved_top(path)
                    )
                if not (ahead := step(beams, [tops[beam.path] for beam in beams])):
                    break
                beams = ahead
                guesses += [beam.path for beam in beams if not tree.knows(beam.path)]
        if not model:
            guesses += self._lead(beams[0].path, depth, tree)
        spent = 0.0 if model else time.perf_counter() - started
        stats.note_work(len(guesses) / depth / width, spent / depth)
        self._round = stats, depth, length
        return guesses

    def _rests(self, best: Path, width: int) -> bool:
        """Times the last round, and says whether the next should go without drafts."""
        if self._cue is None or not self._costs.timed:
            return False
        payoff = self._target.tenant_state.of(Payoff, (self._sources.model, width))
        lap, self._lap, now = self._lap, None, time.perf_counter()
        if lap and (steps := len(best) - lap[1]) > 0:
            if lap[2]:
                payoff.time_plain((now - lap[0]) / steps)
            else:
                payoff.time_round(now - lap[0], steps, self._costs.seconds(width))
        elif payoff.resting:
            payoff.rest(1)
        # The first step has a single beam, and other requests would take part of a round's time.
        timed = bool(best) and self._requests() == 1
        idle = payoff.resting or (payoff.probing and timed)
        if idle and self._cue.shows(codes_of(best), len(best)):
            idle, self._explores = False, True
        if timed and (payoff.probing or not idle):
            self._lap = now, len(best), idle
        return idle

    def _choose(self, tree: TokenTree, beams: Sequence[Beam], width: int) -> tuple[str, int] | None:
        """The source and the depth that promise the quickest steps."""
        max_depth, model, retrievers = self._max_depth(beams[0].path), self._model, self._retrievers
        names = [_RETRIEVAL] * bool(retrievers) + [self._sources.model or ""] * bool(model)
        if not max_depth or not names:
            return None
        if retrievers:
            retrievers.tidy([beam.path for beam in beams])
        if fixed := self._sources.depth:
            return names[-1], min(fixed, max_depth)
        requests, rows = self._requests(), sum(not tree.knows(beam.path) for beam in beams)
        plain, bids = self._costs.seconds(requests * width), []
        if self._target.backend.pass_bytes < _SMALL_PASS_BYTES:
            plain /= _MIN_SMALL_GAIN
        for name in names:
            stats = self._stats_of(name, width)
            drafting = (
                model.costs.seconds(requests * width) if model and name != _RETRIEVAL else 0.0
            )
            seconds, depth = stats.plan(self._costs, drafting, rows, width, requests)
            # A model is not built on hope alone.
            hopes = self._explores if name == _RETRIEVAL else model and model.ready
            hope = stats.usage.optimism() if hopes else 1.0
            bids.append((seconds / hope, name, min(depth, max_depth)))
        chosen = None
        for seconds, name, depth in sorted(bids):
            asked = chosen is None and seconds < plain
            if asked and self._ready(name, beams[0].path, plain - seconds):
                chosen = name, depth
            elif asked and name == _RETRIEVAL:
                self._stats_of(name, width).learn(1, 0)
            self._stats_of(name, width).usage.count(chosen == (name, depth))
        return chosen

    def _ready(self, source: str, best: Path, saving: float) -> bool:
        if source == _RETRIEVAL:
            top = self._retrieved_top(best)
            return bool(top) and top[0][1] >= math.log(_CONFIDENT)
        assert self._model is not None
        if not self._model.ready:
            # Building is paid for once, and says nothing of later rounds.
            self._lap = None
            self._model.note_missed(saving)
        return self._model.ready

    def _stats_of(self, source: str, width: int) -> LookaheadStats:
        if (source, width) not in self._all:
            self._all[source, width] = LookaheadStats(_USUAL_RATES[source == _RETRIEVAL])
        return self._all[source, width]

    def _retrieved_top(self, path: Path) -> Top:
        assert self._retrievers
        guesses = islice(self._retrievers.guesses(path, 1), 2)
        return [
            (g.token, math.log(g.chance)) for g in guesses if g.chance and self._usable(g.token)
        ]

    def _lead(self, best: Path, depth: int, tree: TokenTree) -> list[Path]:
        """The best beam goes a round further, since its rows tell where new beams will branch."""
        paths = []
        for _ in range(min(depth, self._max_depth(best))):
            if not (top := self._retrieved_top(best)) or top[0][1] < math.log(_CONFIDENT):
                break
            paths.append(best := (*best, top[0][0]))
        return [path for path in paths if not tree.knows(path)]

    def _max_depth(self, path: Path) -> int:
        """The last token of an answer needs no row."""
        return max(0, self._request.max_new_tokens - len(path) - 1)

    def _usable(self, token: int) -> bool:
        return 0 <= token < self._target.backend.vocabulary_size
