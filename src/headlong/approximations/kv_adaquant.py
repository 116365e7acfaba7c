"""Keys in more bits than values."""

from dataclasses import dataclass

from headlong.approximations.base import Approximation, CompressingPasses, StartPasses, distant_keys
from headlong.core import _native
from headlong.core.method import choice_option, count_option
from headlong.core.request import Request
from headlong.kvcache.sequence import CachedSequence
from headlong.speculative.target import Target


@dataclass(frozen=True)
class KVAdaQuant(Approximation):
    name = "kv-adaquant"
    summary = (
        "After the prefill, holds keys in more bits than values. Each group of 64 numbers has a "
        "scale and a zero point. The newest tokens stay exact until their buffer fills, and each "
        "token is quantized once."
    )
    paper = "Hariri et al. (2025), Quantize What Counts: More for Keys, Less for Values"

    keys: str = choice_option(("4", "2", "8"), "The bits of a key's numbers: 2, 4 or 8.")
    values: str = choice_option(("2", "4", "8"), "The bits of a value's numbers: 2, 4 or 8.")
    buffer: int = count_option(32, 1, 4096, "The tokens that are quantized together.")

    def prepare(self, request: Request, target: Target) -> StartPasses:
        maker, bits = distant_keys(self.name, target.backend), (int(self.keys), int(self.values))
        return lambda sequence: _Quantizing(sequence, maker.compressed(*bits, ()), self.buffer)


class _Quantizing(CompressingPasses):
    def __init__(self, sequence: CachedSequence, store: _native.CompressedKV, buffer: int) -> None:
        super().__init__(sequence, store)
        self._buffer = buffer

    def advance(self, answered: int) -> int:
        exact = (answered - 1) % self._buffer
        if not exact:
            self.sequence.move_out(self.store, 0, len(self.sequence.tokens) - self.store.replaced)
        return self._buffer - 1 - exact
