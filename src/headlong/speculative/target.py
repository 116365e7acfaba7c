"""The model that is drafted for, as drafters see it from one request to the next."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from headlong.core.backend import Backend
from headlong.core.batch import ModelRunner
from headlong.core.costs import CostCurve

Lesson = TypeVar("Lesson")


class TenantState:
    """One object of each kind, made when it is first asked for."""

    def __init__(self) -> None:
        self._lessons: dict[Callable[[], Any], Any] = {}
        # Marks its entries in the caches of prefixes, which it may share with others.
        self.salt = object()

    def put(self, lesson: object) -> None:
        self._lessons[type(lesson)] = lesson

    def of(self, kind: Callable[[], Lesson]) -> Lesson:
        if kind not in self._lessons:
            self._lessons.setdefault(kind, kind())
        lesson: Lesson = self._lessons[kind]
        return lesson


@dataclass(frozen=True)
class Target:
    backend: Backend
    # What the user gave the model, such as second models and a corpus. It outlives `experience`.
    supplies: TenantState = field(default_factory=TenantState)
    # What the drafters have learned from earlier requests.
    tenant_state: TenantState = field(default_factory=TenantState)
    # The scheduler times the passes of every stack that has a curve here.
    curves: dict[ModelRunner, CostCurve] = field(default_factory=dict)
