"""The cheaper forms of a native decoder."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np

from headlong.backends.native.attending import AttendingRunner, AttendingScores
from headlong.backends.native.layerwise import LayerwiseRunner
from headlong.backends.native.quantized import NativeQuantizedCopy
from headlong.backends.native.runner import NativeRunner, NativeScores, PackedDecoder
from headlong.core.backend import Backend
from headlong.core.batch import Floats, Scores
from headlong.core.memo import Memo
from headlong.core.precision import Precision
from headlong.models.operations import Embed

_BITS: dict[Precision, int] = {"int8": 8, "int4": 4}
# A stack without some blocks shares the weights, but has buffers of its own.
_KEPT_STACKS = 16


class NativeVariants:
    def __init__(
        self, decoder: PackedDecoder, precision: Precision, twin: Callable[[], Backend]
    ) -> None:
        self.block_layers = [block.layer for block in decoder.plan.blocks]
        self.twin = twin
        self.decoder = decoder
        narrower = [bits for bits in _BITS.values() if bits < _BITS.get(precision, 16)]
        self._copies = {bits: NativeQuantizedCopy(decoder, bits) for bits in narrower}
        self._shortened = Memo[NativeRunner](_KEPT_STACKS)

    @cached_property
    def layerwise(self) -> LayerwiseRunner:
        return LayerwiseRunner(self.decoder)

    @cached_property
    def attending(self) -> AttendingRunner:
        return AttendingRunner(self.decoder)

    def attention(self, scores: Scores) -> Floats:
        return cast("AttendingScores", scores).attention

    def skipping(self, blocks: frozenset[int]) -> NativeRunner:
        whole = self.decoder
        return self._shortened.get(
            blocks, lambda: replace(whole, plan=whole.plan.without(blocks)).runner()
        )

    def first_layers(self, count: int) -> NativeRunner:
        whole = self.decoder
        return self._shortened.get(
            count, lambda: replace(whole, plan=whole.plan.first_layers(count)).runner()
        )

    def hidden_state(self, scores: Scores, row: int) -> Floats:
        return cast("NativeScores", scores).state(row).copy()

    def embeddings(self, tokens: Sequence[int]) -> Floats:
        step = next(s for s in self.decoder.plan.steps if isinstance(s.operation, Embed))
        assert step.layer is not None
        assert isinstance(step.operation, Embed)
        return step.layer.matrix.read(tokens) * np.float32(step.operation.scale)

    def quantized(self, bits: int) -> NativeQuantizedCopy | None:
        return self._copies.get(bits)
