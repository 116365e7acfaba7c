"""What the drop-in's two loops share: running jobs, and logits as tensors."""

from collections.abc import Sequence

import torch

from headlong.backends.torch.scores import TorchScores
from headlong.core.batch import Scores
from headlong.engine.scheduler import Job, Scheduler


def run_jobs(scheduler: Scheduler, jobs: Sequence[Job]) -> None:
    try:
        for job in jobs:
            scheduler.submit(job)
        scheduler.run_until(lambda: all(job.done for job in jobs))
    finally:
        for job in jobs:
            job.cancelled = True
    for job in jobs:
        if job.error is not None:
            raise job.error


def logits_of(scores: Scores, row: int) -> torch.Tensor:
    if isinstance(scores, TorchScores):
        return scores.on_device(row)
    return torch.from_numpy(scores.logits(row))
