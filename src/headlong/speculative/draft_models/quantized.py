"""A quantized copy of the target's decoder, whose head scores a shortlist of the vocabulary."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from headlong.backends.quantized import QuantizedDecoder, QuantizedRunner
from headlong.core.batch import ModelRunner, Scores, Steps
from headlong.core.draft import Draft, DraftSampling
from headlong.core.request import Request
from headlong.speculative.draft_models.base import RoundStart, SelfDraftModel
from headlong.speculative.draft_models.shortlist import Shortlist, within_vocabulary
from headlong.speculative.draft_models.sparse import SparseAttention
from headlong.speculative.drafter import DraftContext
from headlong.speculative.target import Target

# A row of the copy takes this share of the time of the target's, until it is timed.
_ROW_SHARE = 0.65
# Quantizing a weight takes about as long as this many passes take to read it.
_BUILDING_PASSES = 16
# A stream stalls for no longer than this many passes at a time.
_STALL_PASSES = 4
# A mixture's copy holds all experts and gains little, so building it at once would leave a short
# run slower than plain decoding. It gets this share of the time.
_MIXTURE_BUILDING_SHARE = 0.02
# A wrong guess wastes the rest of its draft, and brings the next pass of the target forward.
_MISS_PASSES = 1.2
# After a longer one, the first row's logits would have to be computed again.
_MAX_LEARNED_DRAFT_LENGTH = 64
_HEAD_BYTES_A_WEIGHT = 4.5 / 8


@dataclass
class _CopyStats:
    shortlist: Shortlist
    shortlisted: QuantizedRunner | None = None
    # The tokens that `shortlisted` scores.
    listed: Sequence[int] | None = None
    # What the copy would have saved so far, in passes: the first ones are slower than the rest.
    missed_passes: float = 0.0
    # The time that building may still take, where that is rationed.
    allowance: float = 0.0


class QuantizedModel(SelfDraftModel):
    def __init__(self, copy: QuantizedDecoder, request: Request, target: Target) -> None:
        backend = target.backend
        # The passes of one row that would read all of the weights.
        self._whole = backend.experts.reading(math.inf) if backend.experts else 1.0
        read = copy.bytes + copy.source.keys * copy.source.key_bytes
        share = read / (self._whole * backend.pass_bytes)
        self._sparse = SparseAttention(backend)
        super().__init__(target, copy, share, _ROW_SHARE, backend.experts, self._sparse.max_keys)
        self._copy = copy
        by_copy = target.tenant_state.of(dict[QuantizedDecoder, _CopyStats])
        if copy not in by_copy:
            by_copy[copy] = _CopyStats(Shortlist(target.backend.vocabulary_size))
        self._learned = by_copy[copy]
        self._drafted = self._learning = self._sampled = False
        self._included_in: Sequence[int] | None = None
        texts = [request.input, *request.predictions, request.options.eos_token_id]
        if request.timestamps:
            texts.append(range(request.timestamps.first, backend.vocabulary_size))
        self._given = within_vocabulary(texts, target.backend.vocabulary_size)

    @property
    def ready(self) -> bool:
        return self._copy.runner is not None

    @property
    def grows_trees(self) -> bool:
        return self._copy.runner is not None and self._copy.runner.grows_trees

    def note_missed(self, seconds: float) -> None:
        """As in ski rental: it is built once doing without has cost as much as building."""
        learned, one_pass = self._learned, self._target_costs.seconds(1)
        learned.missed_passes += seconds / one_pass
        if learned.missed_passes < _BUILDING_PASSES * self._whole:
            return
        if self._target.backend.experts:
            learned.allowance += _MIXTURE_BUILDING_SHARE * one_pass
        else:
            learned.allowance = _STALL_PASSES * one_pass
        if learned.allowance <= 0:
            return
        if not self._copy.has_room():
            learned.missed_passes = learned.allowance = 0.0
            return
        started = time.perf_counter()
        while not self.ready and time.perf_counter() - started < learned.allowance:
            self._copy.build_some()
        learned.allowance -= (spent := time.perf_counter() - started)
        self._target_costs.excuse(spent)

    def resume(self, context: DraftContext, answer: Sequence[int]) -> Steps[RoundStart | None]:
        self._sampled = context.sampling is not DraftSampling.ANY
        if start := (yield from super().resume(context, answer)):
            started = time.perf_counter()
            self._sparse.restrict(start.sequence)
            self._target_costs.excuse(time.perf_counter() - started)
        return start

    @property
    def runner(self) -> ModelRunner:
        started = time.perf_counter()
        while (whole := self._copy.runner) is None:
            self._copy.build_some()
        # A sampled draft shapes the answer, which must not depend on what earlier requests taught.
        runner = (None if self._sampled else self._shortlisted()) or whole
        self._target_costs.excuse(time.perf_counter() - started)
        self._drafted = True
        return self._time(runner)

    def _shortlisted(self) -> QuantizedRunner | None:
        learned, backend = self._learned, self._target.backend
        shortlist = learned.shortlist
        head_bytes = backend.row_products * backend.head_share * _HEAD_BYTES_A_WEIGHT
        shortlist.refresh(_MISS_PASSES * backend.pass_bytes / head_bytes)
        if shortlist.tokens is not self._included_in:
            shortlist.include(self._given)
            self._included_in = shortlist.tokens
        if not shortlist.tokens:
            return None
        if learned.shortlisted is None:
            learned.shortlisted = self._copy.shortlisted(shortlist.tokens)
        elif shortlist.tokens is not learned.listed:
            learned.shortlisted.restrict(shortlist.tokens)
        learned.listed = shortlist.tokens
        return learned.shortlisted

    def observe(self, draft: Draft, scores: Scores) -> None:
        # While the copy is idle, its shortlist is not worth the time.
        self._learning, self._drafted = self._drafted, False
        if self._learning and len(draft) < _MAX_LEARNED_DRAFT_LENGTH:
            self._learned.shortlist.learn(scores)

    def advance(self, tokens: Sequence[int]) -> None:
        if self._learning:
            self._learned.shortlist.note_written(tokens, self._given)
