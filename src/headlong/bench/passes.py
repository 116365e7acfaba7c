"""The cost of a pass, by its number of rows."""

import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from headlong.core.draft import ROOT, Draft, DraftShape, Origin
from headlong.engine.scheduler import Scheduler

ROW_COUNTS = (1, 2, 4, 6, 8, 12, 16, 32, 64)


def time_passes(
    scheduler: Scheduler, row_counts: Sequence[int] = ROW_COUNTS, turns: int = 5
) -> dict[int, float]:
    """Median seconds, with the counts taking turns. The scheduler must be idle."""
    backend = scheduler.backend
    if backend.drafts is DraftShape.NONE:
        row_counts = [1]
    timings: dict[int, list[float]] = {count: [] for count in row_counts}
    for count in list(row_counts) * turns:
        with closing(scheduler.new_sequence()) as sequence:
            if backend.encoder:
                backend.encoder.run([sequence.encoder_rows(backend.encoder, [0])])
            tokens = [node % backend.vocabulary_size for node in range(count - 1)]
            draft = Draft.chain(tokens, Origin.INPUT)
            if backend.drafts is DraftShape.TREE:
                # Siblings, so that they fit even a model with few position embeddings.
                draft = replace(draft, parents=[ROOT] * len(tokens))
            rows = sequence.rows([0], draft)
            started = time.perf_counter()
            (scores,) = backend.decoder.run([rows])
            for row in range(count):
                scores.best(row)
            timings[count].append(time.perf_counter() - started)
    return {count: statistics.median(times) for count, times in timings.items()}
