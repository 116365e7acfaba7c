"""A model's caches, and what compiles programs on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from headlong.backends.executor import CompiledProgram, Executor, KVStorage, Step
from headlong.backends.long_rope import LongRopePrograms, long_rope_start
from headlong.backends.recurrent.programs import RecurrentPrograms, sequence_bytes
from headlong.core.batch import Floats
from headlong.core.errors import NotNativeError
from headlong.core.precision import Precision
from headlong.models.operations import KVShape, StateShape


@dataclass(frozen=True)
class CachePrograms:
    storage: KVStorage
    compile: Callable[[Sequence[Step]], CompiledProgram]
    read: Callable[[int, Sequence[int]], Floats]
    # Whether a program is the executor's own, which can then run it in its draft loop.
    direct: bool = False
    # A slot may take memory in so many caches, and a running sequence needs so many bytes more.
    copies: int = 1
    sequence_bytes: int = 0


def cache_programs(
    executor: Executor,
    steps: Sequence[Step],
    layers: Sequence[KVShape],
    states: Sequence[StateShape],
    precision: Precision,
) -> CachePrograms:
    """`steps` are the decoder's."""
    cache = executor.kv_cache(layers, precision, states)
    if long_rope_start(steps) is not None:
        if states:
            raise NotNativeError("The native engine lacks LongRoPE beside recurrent layers.")
        both = LongRopePrograms(executor, cache, executor.kv_cache(layers, precision), steps)
        return CachePrograms(cache, both.compile, both.read_kv, copies=2)
    if states:
        recurrent = RecurrentPrograms(executor, cache, steps).compile
        return CachePrograms(cache, recurrent, cache.read, sequence_bytes=sequence_bytes(states))
    return CachePrograms(cache, partial(executor.compile, cache=cache), cache.read, direct=True)
