"""Answers a search's questions about paths, from the rows of earlier passes where it can.

A row's scores do not depend on what else was in its pass. So rows that were sent on a guess can
save a search passes, and can never change what it finds.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol, TypeAlias, TypeVar

from headlong.core.batch import Steps
from headlong.core.errors import NotFiniteError
from headlong.core.result import Stats
from headlong.core.trace import Phase, Trace
from headlong.kvcache.sequence import CachedSequence
from headlong.kvcache.token_tree import Path, TokenTree
from headlong.sampling.selector import TokenSelector, Top
from headlong.search.guides.base import Guidance
from headlong.search.proposer import HasPath, SearchProposer, Stepper

Beam = TypeVar("Beam", bound=HasPath)
Reader: TypeAlias = Callable[[Path], Top]


class SearchOutput(Protocol):
    """The answer, as far as a search touches it."""

    @property
    def stats(self) -> Stats: ...

    @property
    def trace(self) -> Trace: ...

    def settle(self, path: Path) -> None:
        """Every answer that can still be found starts so."""

    def count_pass(self) -> None: ...


class PathScorer:
    def __init__(
        self,
        tree: TokenTree,
        guidance: Guidance,
        proposer: SearchProposer,
        witness: SearchOutput | None,
    ) -> None:
        self.context = context = guidance.context
        self.request = context.request
        self.tree, self.selector = tree, TokenSelector(context.request, guidance)
        self._guidance, self._proposer, self._witness = guidance, proposer, witness
        self._ends, self._stops = (
            set(context.request.options.eos_token_id),
            context.request.options.stop,
        )
        self._tops: dict[Path, Top] = {}
        # The guesses that have been sent, and not asked for yet.
        self._guessed: set[Path] = set()

    def beside(self, tree: TokenTree) -> "PathScorer":
        """For a second model, without guides or drafts."""
        return PathScorer(tree, Guidance((), self.context), SearchProposer.idle(self.context), None)

    def stopped(self, path: Path) -> bool:
        """Whether it has come to its own end."""
        if not path:
            return False
        return path[-1] in self._ends or bool(self._stops and self.context.services.stops(path))

    def ended(self, path: Path) -> bool:
        return len(path) >= self.request.max_new_tokens or self.stopped(path)

    def knows(self, path: Path) -> bool:
        if path in self._guessed and self._witness:
            self._guessed.remove(path)
            self._witness.stats.accepted += 1
        return self.tree.knows(path)

    def top(self, path: Path, count: int, also: Sequence[int] = ()) -> Top:
        """For a known path: see Chooser.top. A search always asks with the same arguments."""
        if path not in self._tops:
            self._tops[path] = self.selector.top(*self.tree.row(path), path, count, also)
        return self._tops[path]

    def score(self, paths: Sequence[Path]) -> Steps[None]:
        """Makes these known, without guesses."""
        yield from self._pass([path for path in paths if not self.knows(path)], ())

    def score_chains(self, paths: Sequence[Path]) -> Steps[None]:
        """Makes these known, and guesses that each will go on by itself."""
        if needed := [path for path in paths if not self.knows(path)]:
            yield from self._open()
            yield from self._pass(needed, self._proposer.chains(needed))

    def score_beams(
        self, beams: Sequence[Beam], read: Reader, step: Stepper[Beam], count: int
    ) -> Steps[None]:
        """Makes these known, and guesses by running the search ahead on `count` tokens a beam."""
        if needed := [beam.path for beam in beams if not self.knows(beam.path)]:
            yield from self._open()
            guesses = yield from self._proposer.beams(self.tree, beams, read, step, count)
            yield from self._pass(needed, [*needed, *guesses])
            self._proposer.observe(self.tree.row(needed[0])[0], needed)
            # Later, the back end would have to compute their logits again. Guides may be dearer.
            with suppress(NotFiniteError):
                for path in () if self._guidance else (*needed, *guesses):
                    read(path)

    def sequence(self) -> Steps[CachedSequence]:
        """For a search that makes its own rows: all of the input but the prompt's last token."""
        yield from self._open()
        return self.tree.sequence.branch()

    def count_pass(self) -> None:
        self._lap(Phase.MODEL)
        if self._witness:
            self._witness.count_pass()

    def keep(self, paths: Sequence[Path], settled: Path = ()) -> None:
        """Only these and their continuations will be asked for. See also Witness.settle."""
        self.tree.keep(paths)
        self._guidance.keep(paths)
        self._proposer.keep(paths)
        shortest = min(map(len, paths), default=0)
        self._tops = {path: top for path, top in self._tops.items() if len(path) >= shortest}
        self._guessed = {path for path in self._guessed if len(path) >= shortest}
        if self._witness:
            self._witness.settle(settled)

    def _open(self) -> Steps[None]:
        self._lap(Phase.CHECKING)
        yield from self.tree.open()
        self._lap(Phase.READING)

    def _pass(self, needed: Sequence[Path], rows: Sequence[Path]) -> Steps[None]:
        """`rows`, if given, has the needed paths among its guesses, in the order of their use."""
        if not needed:
            return
        self._lap(Phase.DRAFTING if rows else Phase.CHECKING)
        rows = [path for path in dict.fromkeys(rows or needed) if not self.tree.knows(path)]
        yield from self._guidance.prepare(rows)
        yield from self.tree.score(rows)
        self.count_pass()
        if self._witness:
            guessed = set(rows).difference(needed)
            self._guessed |= guessed
            self._witness.stats.drafted += len(guessed)

    def _lap(self, phase: Phase) -> None:
        if self._witness:
            self._witness.trace.lap(phase)
