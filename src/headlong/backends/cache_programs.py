"""A model's caches, and what compiles programs on them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from headlong.backends.executor import (
    CacheOptions,
    CompiledProgram,
    DistantKeyMaker,
    Executor,
    KVStorage,
    Step,
)
from headlong.backends.long_rope import LongRopePrograms, long_rope_start
from headlong.backends.recurrent.programs import RecurrentPrograms, sequence_bytes
from headlong.core.batch import Floats
from headlong.core.errors import NotNativeError
from headlong.core.precision import CachePrecision, Precision
from headlong.models.operations import Attend, KVShape, Linear, StateShape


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
    # The window of each layer that frees older keys.
    windows: Mapping[int, int] = field(default_factory=dict)
    distant: DistantKeyMaker | None = None


def cache_programs(
    executor: Executor,
    steps: Sequence[Step],
    layers: Sequence[KVShape],
    states: Sequence[StateShape],
    precision: Precision,
    cache_precision: CachePrecision = "full",
    slides: bool = False,
) -> CachePrograms:
    """`steps` are the decoder's. It `slides` if no other program of the model reads its layers."""
    make = partial(executor.kv_cache, layers, precision, states)
    # Attention may round its operands only where the linear layers round theirs.
    rounded = any(isinstance(s.operation, Linear) and not s.matrix.exact for s in steps)
    options = CacheOptions(cache_precision, rounded=rounded)
    # These two run earlier rows again, which need their own windows.
    if long_rope_start(steps) is not None:
        if states:
            raise NotNativeError("The native engine lacks LongRoPE beside recurrent layers.")
        both = LongRopePrograms(executor, cache := make(options), make(options), steps)
        return CachePrograms(cache, both.compile, both.read_kv, copies=2)
    if states:
        recurrent = RecurrentPrograms(executor, cache := make(options), steps).compile
        return CachePrograms(cache, recurrent, cache.read, sequence_bytes=sequence_bytes(states))
    windows = _windows(steps) if slides else {}
    cache = make(replace(options, sliding=list(windows)))
    return CachePrograms(
        cache,
        partial(executor.compile, cache=cache),
        cache.read,
        direct=True,
        windows=windows,
        distant=executor.distant_keys(cache),
    )


def _windows(steps: Sequence[Step]) -> dict[int, int]:
    attends = [step.operation for step in steps if isinstance(step.operation, Attend)]
    whole = {one.kv_layer for one in attends if not one.window}
    narrow_first = sorted(attends, key=lambda one: one.window or 0)
    return {one.kv_layer: one.window or 0 for one in narrow_first if one.kv_layer not in whole}
