"""A model's memory, from an assembly that reads no weights and compiles nothing."""

from dataclasses import dataclass
from typing import Any, cast

from headlong.backends.assembly import assemble
from headlong.backends.base import Backend
from headlong.backends.executor import Executor, PackedMatrix
from headlong.backends.packing import BITS_PER_WEIGHT, PlanningPacker
from headlong.core.precision import CachePrecision, Precision
from headlong.models import operations as op


@dataclass(frozen=True)
class PlannedModel:
    # It has its sizes and its variants, and cannot run.
    backend: Backend
    weight_bytes: int
    # As it is first built, in 4 bits.
    screen_bytes: int
    free_bytes: int
    usable_bytes: int


class _IdleExecutor:
    """Caches take no memory until they are written, so those are the real executor's."""

    def __init__(self, executor: Executor, weight_bytes: int) -> None:
        self._executor, self._weight_bytes, self.screen_bytes = executor, weight_bytes, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def available_memory(self) -> int:
        return max(0, self._executor.available_memory() - self._weight_bytes)

    def compile(self, *_: object, **__: object) -> None:
        return None

    def lm_head(self, matrix: PackedMatrix, _: op.Projection, screened: bool = False) -> None:
        if screened:
            self.screen_bytes = int(matrix.rows * matrix.inputs * BITS_PER_WEIGHT["int4"] / 8)


def plan(
    executor: Executor,
    architecture: op.Architecture,
    precision: Precision,
    cache_precision: CachePrecision,
) -> PlannedModel:
    weight_bytes = PlanningPacker.planned_bytes(architecture, precision)
    idle = _IdleExecutor(executor, weight_bytes)
    backend = assemble(
        cast("Executor", idle), architecture, precision, cache_precision, PlanningPacker
    )
    return PlannedModel(
        backend,
        weight_bytes,
        idle.screen_bytes,
        executor.available_memory(),
        executor.usable_memory(),
    )
