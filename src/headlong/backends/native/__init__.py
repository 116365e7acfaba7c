"""The native back end: our own kernels on the CPU."""

import os
from dataclasses import dataclass

from headlong.backends.machine import usable_cores, usable_memory
from headlong.backends.native import _engine
from headlong.backends.native.assembler import Assembler
from headlong.backends.native.plan import PackedLayer, PackedProgram
from headlong.backends.native.runner import NativeRunner, PackedDecoder
from headlong.backends.native.variants import NativeVariants
from headlong.core import checks
from headlong.core.backend import Backend, Masking
from headlong.core.errors import unknown_name
from headlong.core.precision import Precision
from headlong.models.operations import Architecture

KERNELS_VARIABLE = "HEADLONG_KERNELS"


def start_engine(threads: int | None) -> _engine.Engine:
    runnable = _engine.kernel_sets()
    kernels = os.environ.get(KERNELS_VARIABLE) or runnable[0]
    if kernels not in runnable:
        raise unknown_name(f"{KERNELS_VARIABLE} for this processor:", kernels, runnable)
    count = usable_cores() if threads is None else threads
    return _engine.Engine(kernels, checks.integer("threads", count, 1, _engine.MAX_THREADS))


def build_backend(
    engine: _engine.Engine, architecture: Architecture, precision: Precision
) -> Backend:
    shape = architecture.kv_layers, architecture.heads.keys, architecture.heads.size
    assembler = Assembler(engine, precision)
    head = assembler.head(architecture.head)
    decoder = assembler.plan(architecture.decoder)
    encoder = assembler.plan(architecture.encoder) if architecture.encoder else None
    spare_bytes = max(0, usable_memory() - assembler.packed_bytes())
    return _Packed(
        engine, shape, encoder, decoder, head, precision, spare_bytes, architecture.masking
    ).backend()


@dataclass(frozen=True)
class _Packed:
    """A model without its cache. Nothing here changes when it runs."""

    engine: _engine.Engine
    cache_shape: tuple[int, int, int]
    encoder: PackedProgram | None
    decoder: PackedProgram
    head: PackedLayer
    precision: Precision
    spare_bytes: int
    masking: Masking | None

    def backend(self) -> Backend:
        cache, head = _engine.KVCache(self.engine, *self.cache_shape), self.head.matrix
        decoder = PackedDecoder(self.engine, cache, self.decoder, self.head)
        runner, encoder = decoder.runner(), None
        if self.encoder:
            matrices = [layer.matrix for layer in self.encoder.linear_layers()]
            encoder = NativeRunner(*self.encoder.program(cache), runner.head, matrices)
        return Backend(
            decoder=runner,
            encoder=encoder,
            vocabulary_size=head.rows,
            slot_bytes=cache.slot_bytes,
            slot_budget=self.spare_bytes // 2 // cache.slot_bytes,
            pass_bytes=runner.pass_bytes,
            row_products=runner.row_products,
            head_share=head.rows * head.inputs / runner.row_products,
            variants=NativeVariants(decoder, self.precision, self.backend),
            masking=self.masking,
        )
