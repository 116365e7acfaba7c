"""Proposers for the drafters that read the target's hidden states, such as EAGLE-3 and DFlash."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from headlong.core import _native
from headlong.core.batch import SequenceRows, Steps
from headlong.core.draft import NO_DRAFT, Draft, Origin
from headlong.core.errors import HeadlongError
from headlong.core.request import Request
from headlong.kvcache.aux_states import AuxStates, DrafterKV
from headlong.kvcache.sequence import PREFILL_ROWS, CachedSequence
from headlong.models.drafters.design import BLOCK, CONTEXT, STEP, TokenClusters
from headlong.speculative.drafter import DraftContext
from headlong.speculative.proposer import Verification
from headlong.speculative.target import Target
from headlong.speculative.trained.base import NetworkProposer, TrainedOptions
from headlong.speculative.trained.block_paths import BlockPaths
from headlong.speculative.trained.candidates import clustered
from headlong.speculative.trained.lattice import probability_acceptance
from headlong.speculative.trained.loaded import LoadedFeatureDrafter

# Of a longer prompt, or after a longer rest, it reads only the end. That bounds the memory of the
# hidden states, and the time to read them.
_MAX_UNREAD = 2048


class _FeatureProposer(NetworkProposer):
    """Its KV for a token lies in that token's slot. Its table skips those that it has not read."""

    def __init__(
        self,
        trained: LoadedFeatureDrafter,
        request: Request,
        target: Target,
        options: TrainedOptions,
    ) -> None:
        super().__init__(trained, request, target, options)
        self._trained, self._aux, self._table = trained, AuxStates(), _native.SlotTable([])

    def attach(self, sequence: CachedSequence) -> None:
        trained, slots = self._trained, sequence.held[0]
        if (aux := sequence.states.of(AuxStates)).layers is not None:
            raise HeadlongError("A request can have only one drafter that reads hidden states.")
        if not sequence.serves_feature_drafters:
            raise HeadlongError(
                "This approximation cannot go with a drafter that reads hidden states. Choose "
                "another draft."
            )
        self._aux, sequence.slides = aux, not trained.reads_all_keys
        most = min(trained.window or _MAX_UNREAD, _MAX_UNREAD) if trained.aux_layers else 1
        self._aux.collect(trained.aux_layers, most)
        runs = self._aux.cached.get(trained.key, DrafterKV()).runs
        self._table = _native.SlotTable([s for run in runs for s in slots[run.start : run.stop]])

    def _can_draft(self, context: DraftContext) -> bool:
        return bool(self._aux.unread) and context.depth > 0 and not context.prefill_rows

    def _context_rows(self, context: DraftContext) -> Iterator[SequenceRows]:
        """For the unread states, each with the token after it. The caller must run them all."""
        sequence, aux, key = context.sequence, self._aux, self._trained.key
        (slots, source), end = sequence.held, len(sequence.tokens)
        while aux.unread:
            first, count = end - len(aux.unread), min(len(aux.unread), PREFILL_ROWS)
            new, before = slots[first : first + count], len(self._table)
            rows = SequenceRows(
                self._networks[CONTEXT].runner,
                [*sequence.tokens[first + 1 : first + count + 1], *context.uncached][:count],
                # A block's causal layers need each position to be its entry of the table.
                range(before, before + count)
                if self._trained.block_size
                else range(first, first + count),
                new,
                table := self._table.extended(new),
                range(before + 1, before + count + 1),
                [()] * count,
                source or slots,
                vectors=np.array([aux.unread.popleft() for _ in range(count)]),
            )
            yield rows
            self._table, runs = table, list(aux.cached.get(key, DrafterKV()).runs)
            start = runs.pop().start if runs and runs[-1].stop == first else first
            runs.append(range(start, first + count))
            aux.cached[key] = DrafterKV(tuple(runs), reads_next=not self._trained.block_size)


class AutoregressiveProposer(_FeatureProposer):
    def __init__(
        self,
        trained: LoadedFeatureDrafter,
        request: Request,
        target: Target,
        options: TrainedOptions,
    ) -> None:
        super().__init__(trained, request, target, options)
        self._trees = self._growing(CONTEXT, STEP)
        self._trees.has_cache = bool(trained.aux_layers)
        if isinstance(trained.rescoring, TokenClusters):
            self._trees.rescored = partial(clustered, trained.rescoring)

    def propose(self, context: DraftContext) -> Steps[Draft]:
        self._trees.forget()
        if not self._can_draft(context):
            return NO_DRAFT
        ahead = replace(context, depth=min(context.depth, self._options.length))
        with closing(context.sequence.branch()) as branch:
            for rows in (
                self._context_rows(context) if self._trees.has_cache else [self._root(context)]
            ):
                if self._aux.unread:
                    yield rows
                    continue
                rows.outputs = 1
                yield from self._trees.grow(ahead, branch, rows, self._answer, self._tpot(context))
        return self._draft_of(self._trees, context)

    def _root(self, context: DraftContext) -> SequenceRows:
        """For a drafter that only attends to the target's KV, and writes to no slot."""
        table = context.sequence.held[0]
        lengths, runner = [len(table)], self._networks[CONTEXT].runner
        rows = SequenceRows(runner, context.uncached, lengths, table[-1:], table, lengths, [()])
        rows.vectors = self._aux.unread.pop()[None]
        return rows

    def update(self, tokens: Sequence[int], verification: Verification | None) -> None:
        self._answer += tokens
        self._trees.follow(tokens)


class BlockProposer(_FeatureProposer):
    _paths: BlockPaths | None = None

    def propose(self, context: DraftContext) -> Steps[Draft]:
        self._paths, self.work = None, []
        if not self._can_draft(context):
            return NO_DRAFT
        trained, options, size = self._trained, self._options, self._trained.block_size
        # A backlog says nothing of what a round takes.
        read = min(len(self._aux.unread), size)
        for rows in self._context_rows(context):
            yield rows
        with closing(context.sequence.branch()) as branch:
            table = self._table.extended(slots := branch.take_pending(size))
            scores = yield SequenceRows(
                self._networks[BLOCK].runner,
                [*context.uncached, *[trained.mask_token] * (size - 1)],
                range(len(table) - size, len(table)),
                slots,
                table,
                [len(table)] * size,
                [()] * size,
                rows.source,
                outputs=trained.span,
            )
        self.work = [
            (self._networks[CONTEXT].costs, read),
            (self._networks[BLOCK].costs, trained.span),
        ]
        acceptance = self._kept.of(probability_acceptance, self._sampled)
        self._paths = paths = BlockPaths(
            trained, scores, self._selector, acceptance, self._answer.copy(), context.uncached[-1]
        )
        depth = min(context.depth, options.length, trained.span)
        if options.chain:
            return Draft.chain(
                list(islice(paths.chain(options.min_confidence), depth)), Origin.MODEL
            )
        return self._sized(paths.tree(depth), context)

    def update(self, tokens: Sequence[int], verification: Verification | None) -> None:
        self._answer += tokens
        if self._paths:
            self._paths.follow(tokens)
