"""The one training loop, for every kind of drafter."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import torch
from accelerate import Accelerator

from headlong.core.errors import HeadlongError
from headlong.models.design_files import TargetName
from headlong.training.budget import Budget
from headlong.training.checkpoints import Progress, restore_checkpoint, save_checkpoint
from headlong.training.dataset import Dataset
from headlong.training.evaluation import evaluate
from headlong.training.folder import RunFolder
from headlong.training.kind import Kind
from headlong.training.student import Student

_WARMUP_STEPS = 40
_BETAS = (0.9, 0.98)
# Evaluating takes no more than one part in so many of the time, and so does saving.
_EVALUATION_PARTS, _SAVING_PARTS = 40, 100
_REPORT_SECONDS = 30.0
_LOSS_MEMORY = 50
_MAX_BAD_STEPS = 20


@dataclass
class _PeriodicTask:
    """Is due when the work since the last time has taken `parts` times as long as it does."""

    work: Callable[[], None]
    parts: int
    due: float = 0.0
    seconds: float = 0.0

    def run(self) -> None:
        started = time.monotonic()
        self.work()
        self.seconds = time.monotonic() - started
        self.due = time.monotonic() + max(_REPORT_SECONDS, self.parts * self.seconds)


@dataclass
class Loop:
    kind: Kind
    student: Student
    dataset: Dataset
    target: TargetName
    folder: RunFolder
    budget: Budget
    accelerator: Accelerator
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self.progress = Progress()
        # A weight's steps are in proportion to its first size: those of T5 differ a thousandfold.
        self._sizes = [_size(weight) for weight in self.student.trained.values()]
        groups = [{"params": [weight]} for weight in self.student.trained.values()]
        self._optimizer = torch.optim.Adam(groups, betas=_BETAS, eps=1e-12, fused=True)
        self._evaluating = _PeriodicTask(self._evaluate, _EVALUATION_PARTS)
        self._saving = _PeriodicTask(self._save, _SAVING_PARTS)
        self._tasks = [self._evaluating, self._saving, _PeriodicTask(self._report, 0)]
        self._bad_steps = 0

    def run(self) -> Progress:
        accelerator, train = self.accelerator, self.dataset.train
        resumed = self.folder.checkpoint.is_file()
        if resumed:
            self.progress = restore_checkpoint(self.folder, self.student, self._optimizer)
            self.budget.add(self.progress.seconds)
            self.say(f"Resuming at step {self.progress.steps}.")
        model, optimizer = accelerator.prepare(self.student, self._optimizer)
        if not resumed:
            self.progress.started = self.budget.spent
        stride, own = accelerator.num_processes, accelerator.process_index
        for groups in train.shuffled(self.progress.steps * stride + own, stride):
            self._do([task for task in self._tasks if task.due <= time.monotonic()])
            done, stopped = self._agreed()
            if stopped or done >= 1:
                break
            batch = train.batch(groups, accelerator.device)
            torch.manual_seed(self.progress.steps * stride + own)
            self._set_rates(done)
            loss = model(lambda student, b=batch, d=done: self.kind.compute_loss(student, b, d))
            accelerator.backward(loss)
            if self._is_finite(accelerator.clip_grad_norm_(model.parameters(), 1.0)):
                optimizer.step()
                self._count(float(loss.detach()))
            optimizer.zero_grad()
        self.budget.signal = stopped
        if not stopped and not self.progress.steps:
            raise HeadlongError(
                "The time was up before the first step. The answers are kept: repeat the command "
                "with more --minutes."
            )
        self._do([self._saving] if stopped else [self._evaluating, self._saving])
        return self.progress

    def _do(self, tasks: list[_PeriodicTask]) -> None:
        for task in tasks if self.accelerator.is_main_process else ():
            task.run()

    def _share_done(self) -> float:
        budget, started = self.budget, self.progress.started
        # The last evaluation and the last saving must fit too, on a machine whose speed varies.
        end = budget.seconds - 2 * (self._evaluating.seconds + self._saving.seconds)
        by_time = (budget.spent - started) / (end - started) if end > started else 1.0
        return (
            by_time if budget.steps is None or by_time >= 1 else self.progress.steps / budget.steps
        )

    def _agreed(self) -> tuple[float, int]:
        """All processes must take the same steps, whatever their own clocks and signals say."""
        own = torch.tensor(
            [[self._share_done(), self.budget.signal]], device=self.accelerator.device
        )
        done, signal = self.accelerator.gather(own).amax(0).tolist()
        return min(done, 1.0), int(signal)

    def _set_rates(self, done: float) -> None:
        rate = self.kind.rate * min((self.progress.steps + 1) / _WARMUP_STEPS, 1.0) * (1 - done)
        for group, size in zip(self._optimizer.param_groups, self._sizes, strict=True):
            group["lr"] = rate * size

    def _is_finite(self, gradient_norm: torch.Tensor) -> bool:
        self._bad_steps = 0 if gradient_norm.isfinite() else self._bad_steps + 1
        if self._bad_steps > _MAX_BAD_STEPS:
            raise HeadlongError(
                "Training has diverged. Repeat the command with smaller steps, by the kind's "
                f"option rate={self.kind.rate / 4:g}."
            )
        return not self._bad_steps

    def _count(self, loss: float) -> None:
        progress = self.progress
        progress.steps += 1
        progress.loss += (loss - progress.loss) / min(progress.steps, _LOSS_MEMORY)

    def _report(self) -> None:
        if steps := self.progress.steps:
            epochs = steps * self.accelerator.num_processes / self.dataset.train.batches_an_epoch
            self.say(f"Step {steps}, epoch {epochs:.2f}: loss {self.progress.loss:.3f}")

    def _evaluate(self) -> None:
        progress = self.progress
        metrics = evaluate(self.kind, self.student, self.dataset.held_out, self.accelerator.device)
        progress.untrained = progress.untrained or metrics
        best = progress.steps > 0 and (progress.best is None or metrics.beat(progress.best))
        self.say(f"Step {progress.steps}: {metrics} on held-out answers{', the best' * best}")
        if not best:
            return
        progress.best = metrics
        record = {
            "options": asdict(self.kind),
            "answers": len(self.dataset.train.examples),
            "steps": progress.steps,
            "minutes": round(self.budget.spent / 60, 2),
            "held_out": metrics._asdict(),
            "untrained": progress.untrained._asdict(),
        }
        self.folder.save_drafter(*self.student.files(self.target, record))
        # Or a resumed run might take a worse checkpoint for the best.
        self._saving.run()

    def _save(self) -> None:
        self.progress.seconds = self.budget.spent
        save_checkpoint(self.folder, self.student, self._optimizer, self.progress)


def _size(weight: torch.Tensor) -> float:
    return float(weight.detach().square().mean().sqrt()) or 1.0
