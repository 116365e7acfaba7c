"""The time of single passes after a prefix, from laying out the rows to having the best tokens."""

import random
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import closing

from headlong.core.batch import ModelRunner
from headlong.core.draft import ROOT, Draft, Origin
from headlong.engine.scheduler import Scheduler


def random_tree(tokens: Sequence[int], rng: random.Random) -> Draft:
    """About half of its nodes start a branch."""
    parents = [rng.choice([node - 1, rng.randint(ROOT, node - 1)]) for node in range(len(tokens))]
    return Draft(tokens, parents, [Origin.INPUT] * len(tokens)).depth_first()


def time_drafts(
    scheduler: Scheduler,
    prefix: Sequence[int],
    passes: Mapping[str, tuple[ModelRunner, Draft]],
    turns: int,
) -> dict[str, float]:
    """Median seconds, with the passes taking turns. An encoder reads the prefix too."""
    backend = scheduler.backend
    timings: dict[str, list[float]] = {name: [] for name in passes}
    with closing(scheduler.new_sequence()) as sequence:
        if backend.encoder:
            backend.encoder.run([sequence.encoder_rows(backend.encoder, prefix)])
        backend.decoder.run([sequence.rows(prefix)])[0].best(0)
        sequence.accept()
        for name, (runner, draft) in list(passes.items()) * turns:
            with closing(sequence.branch(runner)) as branch:
                started = time.perf_counter()
                (scores,) = runner.run([branch.rows(prefix[:1], draft)])
                for row in range(len(draft) + 1):
                    scores.best(row)
                timings[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds) for name, seconds in timings.items()}
