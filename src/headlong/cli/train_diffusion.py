"""`headlong train` with the kinds diffusion and filter."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from headlong.cli.flags import load_runner
from headlong.cli.terminal import report
from headlong.core.errors import HeadlongError
from headlong.core.method import parse_choice
from headlong.files import filters
from headlong.models import diffusion
from headlong.training.budget import Budget
from headlong.training.diffusion.corpus import build_corpus
from headlong.training.diffusion.filtering import fit_filter
from headlong.training.diffusion.fitting import fit
from headlong.training.diffusion.kinds import KINDS, Diffusion, Filter
from headlong.training.folder import RunFolder
from headlong.training.run import start_accelerator
from headlong.training.teacher import answering_device

_WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class DiffusionJob:
    model: str
    output: Path
    budget: Budget
    device: str
    overwrite: bool
    keep_state: bool
    loading: dict[str, Any]
    options: dict[str, Any]


def train_for_diffusion(spec: str, job: DiffusionJob, rows: Sequence[tuple[object, str]]) -> None:
    if not rows:
        raise HeadlongError("None of the rows can be used.")
    kind = parse_choice(spec, KINDS, "kind")
    if isinstance(kind, Diffusion):
        _train_model(kind, job, rows)
    elif isinstance(kind, Filter):
        _train_filter(kind, job, [prompt for prompt, _ in rows])


def _train_model(kind: Diffusion, job: DiffusionJob, rows: Sequence[tuple[object, str]]) -> None:
    for name in (job.options.keys() | job.loading.keys()) - {"raw", "threads"}:
        raise HeadlongError(f"Training a diffusion model generates no text, so leave out {name}.")
    folder = RunFolder(job.output, diffusion.FORMAT, _WEIGHTS)
    folder.check(job.overwrite)
    corpus = build_corpus(job.model, rows, bool(job.options.get("raw")))
    accelerator = start_accelerator(job.device, job.loading.get("threads"), job.budget)
    if accelerator.num_processes > 1:
        raise HeadlongError("A diffusion model trains in one process.")
    settings = job.budget, accelerator.device, job.overwrite, job.keep_state
    if (loss := fit(kind, job.model, corpus, folder, *settings, report)) is None:
        report("Stopped. Repeat the command to resume.")
        raise typer.Exit(128 + job.budget.signal)
    report(f"Its loss on held-out rows is {loss:.3f}. Load it as {job.output}")


def _train_filter(kind: Filter, job: DiffusionJob, prompts: Sequence[object]) -> None:
    folder = RunFolder(job.output, filters.FORMAT, _WEIGHTS)
    folder.check(job.overwrite)
    runner = load_runner(job.model, job.loading | {"device": answering_device(job.device)})
    right = fit_filter(kind, runner, prompts, job.options, folder, job.budget, report)
    report(
        f"It is right about {right:.1%} of the proposals that it learned from. Use it with "
        f"--unmask learn2pd:filter={job.output}"
    )
