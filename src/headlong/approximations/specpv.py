"""Verification against a part of the cache, which a full pass repairs and chooses anew."""

from dataclasses import dataclass, replace
from typing import cast

from headlong.approximations.base import ApproximatePasses, Approximation, StartPasses, distant_keys
from headlong.core import _native
from headlong.core.batch import SequenceRows
from headlong.core.method import count_option
from headlong.core.request import Request
from headlong.kvcache.sequence import PREFILL_ROWS, CachedSequence
from headlong.speculative.target import Target

_BLOCK: int = _native.SUMMARY_KEYS


@dataclass(frozen=True)
class SpecPV(Approximation):
    name = "specpv"
    summary = (
        "Verifies against a partial cache: the first blocks of 16 tokens, the latest, and each "
        "head's best-scoring others. At fixed intervals a pass without a draft reads the new "
        "tokens again with the full cache, and chooses the blocks anew. It takes back no token."
    )
    paper = (
        "Tan et al. (2025), SpecPV: Improving Self-Speculative Decoding for Long-Context "
        "Generation via Partial Verification"
    )

    blocks: int = count_option(256, 1, 2**16, "The blocks that each head chooses.")
    sink: int = count_option(2, 0, 2**10, "The first blocks.")
    recent: int = count_option(8, 0, 2**10, "The latest blocks.")
    refresh: int = count_option(20, 1, PREFILL_ROWS, "The tokens from one full pass to the next.")

    def prepare(self, request: Request, target: Target) -> StartPasses:
        maker = distant_keys(self.name, target.backend, frees_slots=False)
        blocks = self.blocks + self.sink
        return lambda sequence: _Partial(sequence, maker.selection(blocks, self.sink, False), self)


class _Partial(ApproximatePasses):
    def __init__(
        self, sequence: CachedSequence, selection: _native.BlockSelection, specpv: SpecPV
    ) -> None:
        super().__init__(sequence)
        self.selection, self._specpv = selection, specpv
        # The tokens that have seen the whole cache, or None until a pass is to see less.
        self._exact: int | None = None
        self._refreshing = False

    def advance(self, answered: int) -> int:
        specpv, length = self._specpv, len(self.sequence.tokens)
        since = (answered - 1) % specpv.refresh
        self._refreshing = False
        if not since:
            exact = length if self._exact is None else self._exact
            older = min(exact, length - specpv.recent * _BLOCK)
            if older // _BLOCK > specpv.blocks + specpv.sink:
                self._exact, self._refreshing = exact, True
                self.selection.cover(self.sequence.held[0], older)
        self.selection.set_mode(chooses=self._refreshing, sparse=not self._refreshing)
        return 0 if self._refreshing else specpv.refresh - 1 - since

    def altered(self, rows: SequenceRows) -> SequenceRows:
        if self._exact is None:
            return rows
        rows.table = cast("_native.SlotTable", rows.table).with_distant(self.selection)
        if not self._refreshing:
            return rows
        again = range(self._exact, len(self.sequence.tokens))
        return replace(
            rows,
            tokens=[*self.sequence.tokens[again.start :], *rows.tokens],
            positions=[*again, *rows.positions],
            slots=[*self.sequence.held[0][again.start :], *rows.slots],
            prefixes=[*(at + 1 for at in again), *rows.prefixes],
            extras=[*[()] * len(again), *rows.extras],
        )

    def end(self) -> None:
        if self._refreshing:
            self._exact = len(self.sequence.tokens)
