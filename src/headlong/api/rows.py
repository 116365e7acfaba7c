"""Answers many prompts, each with options of its own. One that fails does not stop the rest."""

import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple, TypeAlias

from headlong.api.runner import RequestRunner, Task
from headlong.core.errors import HeadlongError
from headlong.core.result import Result

# A prompt and its options, or why a row has none.
Asked: TypeAlias = tuple[object, dict[str, object]] | HeadlongError


class Answered(NamedTuple):
    outcome: Result | HeadlongError
    warnings: list[str]


def answer_rows(
    runner: RequestRunner, rows: Iterable[Asked], batch_size: int
) -> Iterator[Answered]:
    notices: deque[list[str]] = deque()

    def prepare(row: Asked) -> Task | HeadlongError:
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                task = row if isinstance(row, HeadlongError) else runner.prepare(*row)
            except HeadlongError as error:
                task = error
        notices.append([str(warning.message) for warning in caught])
        return task

    with closing(runner.in_order(map(prepare, rows), batch_size)) as outcomes:
        for outcome in outcomes:
            yield Answered(outcome, notices.popleft())
