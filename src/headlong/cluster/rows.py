"""Answers a run's rows with Ray Data, in their order."""

import logging
import pickle
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import ray
import ray.data

from headlong.api.model import runner_of
from headlong.api.rows import Answered, Asked, answer_rows
from headlong.cluster.connection import WorkerResources
from headlong.core.errors import HeadlongError, HeadlongWarning, first_line

# A worker gets this many batches at a time. Its batch drains at the end of each such chunk.
_CHUNK_BATCHES = 4
# The cluster holds at most this much of the input. Then the workers start anew.
_WINDOW_CHUNKS_EACH, _WINDOW_BYTES = 512, 2**26
# A row that kills every worker must not do so for ever.
_TRIES = 4


class Worker:
    def __init__(self, workers: WorkerResources, options: dict[str, Any], batch_size: int) -> None:
        self._batch_size = batch_size
        self._failure: HeadlongError | None = None
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                self._runner = runner_of(workers.load())
                self._runner.builder.options(options)
            except HeadlongError as error:
                self._failure = error
        self._notices = [str(notice.message) for notice in caught]

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        asked = pickle.loads(row["chunk"])
        answers = self._failure or list(answer_rows(self._runner, asked, self._batch_size))
        return {"chunk": pickle.dumps((self._notices, answers))}


def answer_on_ray(
    workers: WorkerResources,
    options: dict[str, Any],
    asked: Iterable[Asked],
    batch_size: int,
    total: int,
) -> Iterator[Answered]:
    context: Any = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    size = max(1, min(_CHUNK_BATCHES * batch_size, -(-total // workers.size)))
    rows = iter(asked)
    chunks = map(pickle.dumps, iter(lambda: list(islice(rows, size)), []))
    shown: set[str] = set()
    while window := _window(chunks, _WINDOW_CHUNKS_EACH * workers.size):
        for notices, answers in _run(window, workers, options, batch_size):
            for notice in sorted(set(notices) - shown):
                warnings.warn(notice, HeadlongWarning, stacklevel=1)
            shown.update(notices)
            if isinstance(answers, HeadlongError):
                raise answers
            yield from answers


def _run(
    window: list[bytes], workers: WorkerResources, options: dict[str, Any], batch_size: int
) -> Iterator[Any]:
    dataset = ray.data.from_items(
        [{"chunk": chunk} for chunk in window], override_num_blocks=len(window)
    ).map(
        Worker,
        fn_constructor_args=(workers, options, batch_size),
        compute=ray.data.ActorPoolStrategy(size=min(workers.size, len(window))),
        num_cpus=workers.cpus,
        num_gpus=workers.gpus,
        max_restarts=-1,
        max_task_retries=_TRIES - 1,
    )
    try:
        for batch in dataset.iter_batches(
            batch_size=None, prefetch_batches=0, batch_format="pyarrow"
        ):
            yield from (pickle.loads(chunk.as_py()) for chunk in batch["chunk"])
    except ray.exceptions.RayError as error:
        raise HeadlongError(
            f"The Ray cluster failed: {first_line(error)} Repeat the command to resume."
        ) from None


def _window(chunks: Iterator[bytes], most: int) -> list[bytes]:
    window, size = [], 0
    for chunk in islice(chunks, most):
        window.append(chunk)
        if (size := size + len(chunk)) >= _WINDOW_BYTES:
            break
    return window
